"""How long and how fast each network is trained."""

from dataclasses import replace

from kdpipe.facts.models import Hardware, ModelFacts
from kdpipe.facts.training import Schedule
from kdpipe.files import Json
from kdpipe.recipe.data import TINY_SIDE
from kdpipe.recipe.effort import EFFORTS, speed
from kdpipe.record import Record
from kdpipe.specs.model import Spec, Teacher, Training

LARGE_FLOPS = 1e9
ROUNDS_AN_EPOCH = 120
_INIT_SHARE = 0.15
_WARM_START_LR_SCALE, _GROWN_LR_SCALE = 0.25, 2
_FOLDED_STRETCH = 1.2  # few images would gain from more epochs, but each is paid for again by the folds
_LEAST_WORK = 0.01  # of an effort's budget: a few seconds
_PRETRAINED_LR, _LAST_STAGE_LR = 5e-4, 7.5e-4
_BALANCE = 0.3  # full balance costs a student far more accuracy than it gains in recall
_LEAST_LEAD = 3.0  # the best of many epochs is lucky too, and a rare class without a hit shows no error
_GENERATOR_FLOPS, _DATA_FREE_SHARE = 1e7, 2.5


class Learner(Record):
    """What a schedule depends on, of the network that follows it."""

    flops: int
    convolutional: bool
    pretrained: bool

    @classmethod
    def of(cls, model: ModelFacts, pretrained: bool) -> "Learner":
        return cls(model.flops, model.convolutional, pretrained)


def generator_scale(size: list[int], options: Json) -> float:
    """The generator's cost, as a multiple of that of 16 channels at 32 px."""
    return float(size[0] * size[1] * (options["generator_width"] / (16 * 32)) ** 2)


def data_free_cost(teacher: float, student: float, options: Json) -> float:
    """Of a round, for each image of a batch, given that of a forward pass. A backward pass costs two."""
    if "replays" not in options:
        return 3 * (teacher + student)
    return float(1.5 * (teacher + student) + options["replays"] * (teacher + 3 * student))


class Schedules(Record):
    """In each method, `images` counts the training images."""

    spec: Spec
    hardware: Hardware
    rare_detail: bool = False
    scarce_flaws: bool = False
    freezes_lower: bool = False
    cross_validates: bool = False

    def _epochs(self, learner: Learner, images: int, share: float) -> int:
        effort, speed_here = EFFORTS[self.spec.effort], speed(self.hardware)
        # Tiny networks are bound by overhead, not arithmetic.
        work = effort.student_flops * (max(1, speed_here) if learner.pretrained else speed_here)
        affordable = work / (max(learner.flops, 3e7) * images)
        # A network that starts from nothing gains from every epoch that there is time for.
        useful = 2.0 * effort.most_epochs
        if learner.pretrained:
            # It needs more steps for more images, but far from in proportion. A rare detail takes long to find.
            stretch = _FOLDED_STRETCH if self.cross_validates else (1000 / images) ** 0.25
            useful = effort.epochs * stretch * max(1, speed_here) ** (1 / 3) * (1 + self.rare_detail)
            useful = min(max(useful, _LEAST_WORK * affordable), effort.most_epochs)
        return max(1, round(share * max(2, min(useful, affordable))))

    def plain(self, asked: Training, learner: Learner, images: int, seed: int, share: float = 1) -> Schedule:
        """`share` scales the default length."""
        pretrained = learner.pretrained
        usual_batch = 32 if pretrained else 128 if images >= 10_000 else 64
        batch_size = asked.batch_size or max(2, min(usual_batch, images // 4) // (2 if learner.flops > 4e9 else 1))
        epochs = asked.epochs or self._epochs(learner, images, share)
        optimizer = asked.optimizer or "muon"
        # From nothing, a short run needs a high rate.
        fresh_lr = min(0.025, max(0.008, round(0.8 / (epochs * images / batch_size) ** 0.5, 3)))
        fresh_lr = 0.002 if not learner.convolutional else fresh_lr if images >= 10_000 else 0.008
        rates = {"muon": (_PRETRAINED_LR, fresh_lr), "adamw": (_PRETRAINED_LR, min(fresh_lr, 4e-3)), "sgd": (0.01, 0.1)}
        decay = 5e-4 if optimizer == "sgd" else 0.01 if pretrained else 0.05
        decay = decay if asked.weight_decay is None else asked.weight_decay
        return Schedule(
            epochs, batch_size, optimizer, asked.lr or rates[optimizer][0 if pretrained else 1], decay, seed
        )

    def probe(self, learner: Learner, images: int) -> tuple[Schedule, int]:
        """A few seconds of training, and on how many images."""
        enough = 800 if learner.pretrained else 2000
        used = min(enough, images)
        asked = Training(epochs=min(8, round(2 * enough / used)), batch_size=max(2, min(32, used // 4)))
        return self.plain(asked, learner, used, seed=0), used

    def finetune(self, teacher: Teacher, model: ModelFacts, images: int, layers: str) -> Schedule:
        asked = self.spec.finetune or Training()
        if layers == "last":
            asked = asked.model_copy(
                update={
                    "epochs": asked.epochs or min(3, -(-10_000 // images)),
                    "batch_size": asked.batch_size or max(2, min(64, images // 8)),
                    "optimizer": asked.optimizer or "adamw",
                }
            )
        schedule = self.plain(asked, Learner.of(model, True), images, teacher.seed, share=0.5)
        # A large general model is easily spoilt; a small one has far to go.
        lr = (0.01 if schedule.optimizer == "sgd" else 5e-4) * (0.2 if model.flops > LARGE_FLOPS else 4)
        return replace(schedule, lr=asked.lr or lr)

    def stage_one(self, asked: Training, learner: Learner, images: int) -> Schedule:
        if self.spec.distill.epochs and not self.spec.init:  # the recipe's own must not outlast what the spec asks for
            asked = asked.model_copy(update={"epochs": max(1, round(_INIT_SHARE * self.spec.distill.epochs))})
        return self.plain(asked, learner, images, self.spec.seed, _INIT_SHARE)

    def distill(self, learner: Learner, images: int, warm_start: bool = False, generation: int = 0) -> Schedule:
        """With `warm_start`, the student has learnt the task already."""
        asked = self.spec.distill
        schedule = self.plain(asked, learner, images, self.spec.seed + (generation << 20))
        if warm_start and not asked.lr:
            # Trained kernels are large, and Muon's steps do not grow with them: at a low rate, new layers stay idle.
            is_bold = self.spec.init and schedule.optimizer == "muon" and learner.convolutional
            schedule = replace(schedule, lr=schedule.lr * (_GROWN_LR_SCALE if is_bold else _WARM_START_LR_SCALE))
        return self._for_student(schedule)

    def baseline(self, learner: Learner, images: int, warm_start: bool) -> Schedule:
        """The student's own, but for a rate that was chosen to fine-tune, which would hold a new network back."""
        asked = self.spec.distill.model_copy(update={"lr": None}) if warm_start else self.spec.distill
        return self._for_student(self.plain(asked, learner, images, self.spec.seed))

    def _for_student(self, schedule: Schedule) -> Schedule:
        balance = 1.0 if self.scarce_flaws else _BALANCE
        schedule = replace(schedule, lr=_LAST_STAGE_LR) if self.freezes_lower else schedule
        return replace(schedule, average=self.spec.distill.weight_average, balance=balance, least_lead=_LEAST_LEAD)

    def companion_lr_scale(self, student: Learner, companion: Learner, images: int) -> float:
        schedule = self.distill(student, images)
        asked = self.spec.distill.model_copy(update={"epochs": schedule.epochs})
        return round(self.plain(asked, companion, images, 0).lr / schedule.lr, 3)

    def data_free(self, teacher: ModelFacts, student: Learner, options: Json) -> Schedule:
        asked, effort, size = self.spec.distill, EFFORTS[self.spec.effort], teacher.blueprint.size
        batch_size = asked.batch_size or (64 if max(size) <= TINY_SIDE else 32)
        flops = data_free_cost(teacher.flops, student.flops, options) / 3
        flops += _GENERATOR_FLOPS * generator_scale(size, options)
        work, images = _DATA_FREE_SHARE * effort.student_flops * speed(self.hardware), ROUNDS_AN_EPOCH * batch_size
        epochs = asked.epochs or round(min(2 * effort.most_epochs, max(2, work / (flops * images))))
        settled = asked.model_copy(update={"epochs": epochs, "batch_size": batch_size})
        return replace(self.plain(settled, student, images, self.spec.seed), average=asked.weight_average)
