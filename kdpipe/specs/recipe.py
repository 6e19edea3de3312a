"""The defaults: what a spec leaves open is decided here, from the data's size and the hardware."""

from dataclasses import dataclass, field

from kdpipe.files import Json
from kdpipe.specs.catalog import is_published, model_kind
from kdpipe.specs.model import Spec, Teacher, Training

TINY_SIDE = 64
"""Images up to this size are shifted rather than cropped, and are enlarged for pretrained networks."""
PHOTO_SIDE = 224
FEW_CLASSES = 12

_CONVNEXT = "timm:convnext_tiny.fb_in22k"
_MOBILENET_V3 = "timm:mobilenetv3_large_100.ra_in1k"
_MOBILENET_V4 = "timm:mobilenetv4_conv_small.e2400_r224_in1k"
_EFFICIENTNET = "timm:efficientnet_lite0.ra_in1k"


@dataclass(frozen=True)
class Effort:
    teacher: str
    student: str
    side: int
    teacher_flops: float
    student_flops: float
    """Forward work to spend on stored views, and on training one student."""
    most_views: int
    most_epochs: int
    lr: float = 5e-4
    """For a pretrained student."""
    teaching: Json = field(default_factory=lambda: {"features": 20.0})
    """kd's settings with a pretrained teacher."""
    layers: str = "head"
    """What is adapted of the default teacher."""


EFFORTS = {
    "fast": Effort(_CONVNEXT, _MOBILENET_V4, 160, 2.5e13, 2e12, 3, 15),
    "default": Effort(_CONVNEXT, _MOBILENET_V4, 224, 8e13, 1e13, 6, 30),
    "best": Effort(
        _CONVNEXT, _MOBILENET_V3, 224, 1.5e14, 2.8e13, 12, 60, 1e-3, {"features": 8.0, "alpha": 0.5}, "last"
    ),
}
_LARGE_FLOPS = 1e9
_GENERATOR_FLOPS, _DATA_FREE_SHARE = 1e7, 10
_SPEEDS = {"cuda": 8.0, "mps": 3.0, "cpu bfloat16": 1.0, "cpu": 0.4}

# Architectures for an automatic student, with their published ImageNet top-1, and about what each size costs of it.
_CANDIDATES = {
    _EFFICIENTNET: 75.5,
    _MOBILENET_V4: 73.8,
    "timm:mobilenetv3_small_100.lamb_in1k": 67.7,
}
_SIDE_COSTS = {224: 0, 160: 4, 128: 8, 96: 15, 64: 28}
_LAST_RESORTS = ("cifar_resnet20", "cifar_resnet8", "lenet5")


def is_unbalanced(counts: list[int]) -> bool:
    return any(counts) and max(counts) >= 4 * min(filter(None, counts))


def generator_scale(size: list[int], options: Json) -> float:
    """The generator's cost, as a multiple of that of 16 channels at 32 px."""
    return float(size[0] * size[1] * (options["generator_width"] / (16 * 32)) ** 2)


def data_free_cost(teacher: float, student: float, options: Json) -> float:
    """Of a round, for each image of a batch, given that of a forward pass. A backward pass costs two."""
    if "replays" not in options:
        return 3 * (teacher + student)
    return float(1.5 * (teacher + student) + options["replays"] * (teacher + 3 * student))


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    data: Json
    hardware: Json

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.spec.effort]

    @property
    def speed(self) -> float:
        kind = self.hardware["device"]
        return _SPEEDS["cpu bfloat16" if kind == "cpu" and self.hardware["bfloat16"] else kind]

    def _usual_size(self, model: str, data: Json) -> list[int]:
        native = data["sizes"]["median"]
        tiny = max(native) <= TINY_SIDE
        if is_published(model) or model_kind(model) == "onnx":
            if tiny:
                return [self.effort.side // 64 * 32] * 2
            return [self.effort.side - (32 if self.speed < 1 else 0)] * 2
        if tiny:
            return list(native)
        return [32 if model.startswith(("lenet", "mlp", "projection")) else 64] * 2

    def student_size(self, model: str) -> list[int]:
        return self.spec.data.image_size or self._usual_size(model, self.data)

    def teacher_size(self, asked: Teacher, model: str, data: Json) -> list[int]:
        """`data` is what the teacher learns from."""
        published = is_published(model) and asked.origin != "trained"
        if asked.origin == "weights" and model.startswith(("cifar_resnet", "lenet")):
            return [32, 32] if asked.data or max(data["sizes"]["median"]) > 32 else data["sizes"]["median"]
        if self.spec.data.image_size and not published and model_kind(model) != "onnx":
            return self.spec.data.image_size
        if asked.origin == "weights" and model_kind(model) == "source":
            return list(data["shape"][:2])
        return self._usual_size(model, data)

    def candidates(self) -> list[Json]:
        """For an automatic student, the most promising first."""
        given, tiny = self.spec.data.image_size, max(self.data["sizes"]["median"]) <= TINY_SIDE
        sides = {0: 0} if given else {side: cost for side, cost in _SIDE_COSTS.items() if side <= 96 or not tiny}
        ranked = sorted(
            (cost - top1, model, side) for model, top1 in _CANDIDATES.items() for side, cost in sides.items()
        )
        small = given or (self.data["sizes"]["median"] if tiny else [32, 32])
        return [{"model": model, "size": given or [side, side]} for _, model, side in ranked] + [
            {"model": model, "size": small} for model in _LAST_RESORTS
        ]

    def schedule(
        self, asked: Training, about: Json, images: int, pretrained: bool, seed: int, share: float = 1
    ) -> Json:
        """`share` scales the default length."""
        effort, flops = self.effort, about["flops"]
        batch_size = asked.batch_size or (32 if pretrained else 128 if images >= 10_000 else 64)
        if not asked.batch_size:
            batch_size = max(2, min(batch_size, images // 4) // (2 if flops > 4e9 else 1))
        # Networks that start from nothing need far longer; tiny ones are bound by overhead, not arithmetic.
        work = effort.student_flops * self.speed * share * (1 if pretrained else 4)
        most = effort.most_epochs * (1 if pretrained else 2) * share
        epochs = round(min(most, max(2 * share, work / (max(flops, 3e7) * images))))
        epochs = asked.epochs or max(1, epochs)
        optimizer = asked.optimizer or "muon"
        # From nothing, a short run must take long strides.
        stride = min(0.025, max(0.008, round(0.8 / (epochs * images / batch_size) ** 0.5, 3)))
        stride = 0.002 if not about["convolutional"] else stride if images >= 10_000 else 0.008
        rates = {"muon": (effort.lr, stride), "adamw": (5e-4, min(stride, 4e-3)), "sgd": (0.01, 0.1)}[optimizer]
        decay = 5e-4 if optimizer == "sgd" else 0.01 if pretrained else 0.05
        return {
            "epochs": epochs,
            "batch_size": batch_size,
            "optimizer": optimizer,
            "lr": asked.lr or rates[0 if pretrained else 1],
            "weight_decay": decay if asked.weight_decay is None else asked.weight_decay,
            "seed": seed,
        }

    def finetune_schedule(self, teacher: Teacher, about: Json, images: int, layers: str) -> Json:
        asked, flops = self.spec.finetune or Training(), about["flops"]
        if layers == "last":
            usual = {
                "epochs": min(3, -(-10_000 // images)),
                "batch_size": max(2, min(64, images // 8)),
                "optimizer": "adamw",
            }
            asked = asked.model_copy(update={key: getattr(asked, key) or value for key, value in usual.items()})
        schedule = self.schedule(asked, about, images, True, teacher.seed, share=0.5)
        # A large general model is easily spoilt; a small one has far to go.
        return schedule | {
            "lr": asked.lr or (0.01 if schedule["optimizer"] == "sgd" else 5e-4) * (0.2 if flops > _LARGE_FLOPS else 4)
        }

    def views(self, flops: int, images: int, augmentation: Json) -> int:
        """How many views of each image the teacher can afford to see, and how many differ."""
        affordable = round(self.effort.teacher_flops * self.speed / (flops * images))
        varied = augmentation["crop"] or augmentation["colour"]
        distinct = 2 ** (augmentation["horizontal"] + augmentation["vertical"])
        most = self.effort.most_views * (2 if affordable >= 4 * self.effort.most_views else 1)
        return int(min(max(2, affordable), most if varied else distinct))

    def finetune_layers(self, teacher: Teacher, about: Json) -> str:
        asked = self.spec.finetune
        if asked and asked.layers:
            return asked.layers
        trains = asked and any(getattr(asked, name) is not None for name in Training.model_fields)
        # Features learnt on a large, general set carry over as they are; those of a small network do not.
        general = teacher.origin == "pretrained" or about["flops"] > _LARGE_FLOPS
        if general and about["has_head"] and not trains:
            return "head" if teacher.model else self.effort.layers
        return "all"

    def data_free_schedule(self, teacher: Json, student: Json, options: Json, rounds: int, pretrained: bool) -> Json:
        """An epoch is `rounds` steps of the generator."""
        asked = self.spec.distill
        batch_size = asked.batch_size or (64 if max(teacher["blueprint"]["size"]) <= TINY_SIDE else 32)
        flops = data_free_cost(teacher["flops"], student["flops"], options) / 3
        flops += _GENERATOR_FLOPS * generator_scale(teacher["blueprint"]["size"], options)
        affordable = _DATA_FREE_SHARE * self.effort.student_flops * self.speed / (flops * rounds * batch_size)
        epochs = asked.epochs or round(min(2 * self.effort.most_epochs, max(2, affordable)))
        settled = asked.model_copy(update={"epochs": epochs, "batch_size": batch_size})
        return self.schedule(settled, student, rounds * batch_size, pretrained, self.spec.seed)


def method_defaults(spec: Spec, given: Json) -> Json:
    """Where a setting's default follows from the teacher, or from another setting."""
    defaults: Json = {}
    if all(teacher.origin == "pretrained" for teacher in spec.teachers):
        defaults |= EFFORTS[spec.effort].teaching | {"labels_overrule": True}
    if given.get("standardise") or given.get("anneal"):
        defaults["temperature"] = 2.0 if given.get("standardise") else 3.0
    if layers := spec.distill.teacher_layers or spec.distill.student_layers:
        defaults["pairs"] = len(layers)
    return defaults
