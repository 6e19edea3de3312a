"""The init, distill and baseline stages."""

from dataclasses import field, replace

from kdpipe.errors import InputError
from kdpipe.facts.data import DataFacts
from kdpipe.facts.models import Blueprint, Layer
from kdpipe.facts.training import LoopSettings, MethodChoice, NetworkFacts, Schedule, TargetsFacts
from kdpipe.pipeline.stage import Stage, StageKind
from kdpipe.planning.context import Remarks, Setup, Steps
from kdpipe.planning.training import plan_training
from kdpipe.recipe.delivery import searches_int8
from kdpipe.recipe.teaching import HINTS, may_fall_back
from kdpipe.record import UNHASHED, Built, Nothing, Record
from kdpipe.specs.methods import METHODS, ON_LABELS, SETTINGS, Need
from kdpipe.specs.model import Init
from kdpipe.stages.delivery import Trained
from kdpipe.stages.teacher import OnTeacher, ScoreFacts, ScoreSettings, Teachers, Tutor, plan_targets, plan_test


class Start(Record, kw_only=True):
    blueprint: Blueprint
    pretrained: bool


class Companion(Start, kw_only=True):
    lr_scale: float


class StudentSettings(Start, LoopSettings, kw_only=True):
    methods: list[MethodChoice]
    companions: list[Companion] = field(default_factory=list)
    delivered_size: list[int] | None = None
    """Where it is not the training size."""
    freezes_lower: bool = False
    """Whether more of a pretrained student is frozen than its stem."""


class TaughtSettings(StudentSettings, kw_only=True):
    needs: list[Need]
    pairs: list[list[Layer]]


class DistillSettings(TaughtSettings, kw_only=True):
    views: int
    """0 for a live teacher."""
    view_average: float
    fallback: StudentSettings | None = None
    """The baseline's, for the case that the teacher misses a rare class."""


class StudentInputs(Record):
    data: Built[DataFacts]
    frames: Built[Record] | None = None
    init: Built[NetworkFacts] | None = None
    unlabeled: Built[DataFacts] | None = None
    teacher: list[Built[NetworkFacts]] = field(default_factory=list)
    targets: list[Built[TargetsFacts]] = field(default_factory=list)
    fallback: Built[NetworkFacts] | None = field(default=None, metadata=UNHASHED)
    """The baseline, if there is one: falling back would only train it again."""


class Trainee(Record):
    student: Built[NetworkFacts]


class Rivals(Trainee):
    baseline: Built[NetworkFacts]
    data: Built[DataFacts]
    frames: Built[Record]


class GrowSettings(Start, kw_only=True):
    method: str
    columns: list[int]
    seed: int


INIT = StageKind("student:initialise", ("init",), TaughtSettings, StudentInputs, NetworkFacts, parallel=True)
GROW = StageKind("student:grow", ("init",), GrowSettings, OnTeacher, NetworkFacts)
TRAIN = StageKind(
    "student:train",
    ("distill", "baseline", "teacher"),
    StudentSettings,
    StudentInputs,
    NetworkFacts,
    revision=3,
    parallel=True,
)
SAME = StageKind("select:same", ("baseline",), Nothing, Trainee, NetworkFacts)
SELECT = StageKind("select:better", ("select",), Nothing, Rivals, NetworkFacts)


def plan(setup: Setup, teachers: Teachers) -> Steps[Trained]:
    spec, data, options = setup.spec, setup.data.main, setup.objective.methods[0].options
    tutors, tests, has_baseline = teachers.tutors, list(teachers.tests), spec.baseline and data.facts.has_enough_labels
    init = baseline = None
    if spec.entry.starts_from_baseline(options):
        if not data.facts.has_enough_labels:
            raise InputError(f"With these settings, {spec.method} starts from the baseline, which needs more labels.")
        if spec.init:
            raise InputError(
                f"With these settings, {spec.method} starts from the baseline, so it cannot also use init."
            )
        init = baseline = yield from _plan_baseline(setup, warm_start=True)
    elif spec.init or "init" in setup.models.pairs:
        init = yield from _plan_init(setup, spec.init or HINTS, tutors[0])
    if has_baseline and may_fall_back(spec, setup.rare_detail):
        baseline = yield from _plan_baseline(setup, warm_start=False)
    timed, earlier = [tutor.network for tutor in tutors], []
    if spec.entry.generations:
        *earlier, student = yield from _plan_generations(setup, init, tutors, tests, spec.entry.generations(options))
    else:
        student = yield from _plan_distill(setup, "distill", init, tutors, baseline=baseline)
    if has_baseline and not baseline:
        baseline = yield from _plan_baseline(setup, bool(spec.init and spec.init.grows), student)
    selected = None
    if baseline and spec.leaves_method_open:
        rivals, seconds = Rivals(student, baseline, data, setup.frames), setup.models.student.facts.seconds
        yield (
            selected := setup.planning.stage(SELECT, Nothing(), rivals, seconds=2 * data.facts.images["val"] * seconds)
        )
    return Trained(
        models=setup.models,
        student=student,
        data=data,
        frames=setup.frames,
        held_out=data.facts.images["val"] + data.facts.images["test"],
        interface=setup.planning.interface(data.facts.shape[2], data.facts),
        teachers=timed,
        teacher_tests=tests,
        baseline=baseline,
        generations=earlier,
        unlabeled=setup.data.unlabeled,
        augmentation=setup.augmentation,
        selected=selected,
        size=setup.delivered_size,
        searches_int8=searches_int8(spec, data.facts),
    )


def _settings(setup: Setup, methods: list[MethodChoice], schedule: Schedule, tutors: list[Tutor]) -> StudentSettings:
    student = setup.models.student
    return StudentSettings(
        blueprint=student.facts.blueprint,
        pretrained=student.pretrained,
        methods=methods,
        schedule=schedule,
        augmentation=setup.augmentation,
        backdrops=setup.scarce_flaws,
        delivered_size=setup.delivered_size,
        freezes_lower=setup.freezes_lower,
        workload=setup.models.workload(student.facts, [tutor.model for tutor in tutors]),
    )


def _on_labels(smoothing: float = SETTINGS["smoothing"].default) -> list[MethodChoice]:
    return [MethodChoice(ON_LABELS, {"smoothing": smoothing})]


def _in_words(pairs: list[list[Layer]]) -> str:
    return "; " + ", ".join(f"{teacher.name} to {student.name}" for teacher, student in pairs) if pairs else ""


def _plan_init(setup: Setup, asked: Init, tutor: Tutor) -> Steps[Stage[NetworkFacts]]:
    data, student = setup.data, setup.models.student
    if asked.grows:
        start = Start(blueprint=student.facts.blueprint, pretrained=student.pretrained)
        growth = GrowSettings(**vars(start), method=asked.method, columns=tutor.columns, seed=setup.spec.seed)
        yield (stage := setup.planning.stage(GROW, growth, OnTeacher(data.main, tutor.network), seconds=1))
        yield Remarks(recipe={"init": f"{asked.method}, from the teacher"})
        return stage
    schedule, pairs = setup.schedules.stage_one(asked, student.learner, data.teachable), setup.models.pairs["init"]
    plain = _settings(setup, [MethodChoice(asked.method, {})], schedule, [tutor])
    settings = TaughtSettings(**vars(plain), needs=["maps"], pairs=pairs)
    inputs = StudentInputs(data.main, unlabeled=data.unlabeled, teacher=[tutor.network])
    words = f"{asked.method}, {{}}{_in_words(pairs)}"
    return (
        yield from plan_training(
            setup.planning, INIT, "init", settings, inputs, images=data.teachable, words=words, live=True
        )
    )


def _plan_distill(
    setup: Setup,
    name: str,
    init: Stage[NetworkFacts] | None,
    tutors: list[Tutor],
    generation: int = 0,
    baseline: Stage[NetworkFacts] | None = None,
) -> Steps[Stage[NetworkFacts]]:
    spec, data, needs, learner = setup.spec, setup.data, setup.objective.needs, setup.models.student.learner
    images = data.teachable if needs else data.labelled  # only a teacher can teach on unlabelled images
    warm_start = bool(init and init.kind is not INIT)
    schedule = setup.schedules.distill(learner, images, warm_start, generation)
    companions = [
        Companion(
            blueprint=each.facts.blueprint,
            pretrained=each.pretrained,
            lr_scale=setup.schedules.companion_lr_scale(learner, each.learner, images),
        )
        for each in setup.models.companions
    ]
    settings = replace(
        _settings(setup, list(map(_for_training, setup.models.methods)), schedule, tutors), companions=companions
    )
    inputs, pairs = StudentInputs(data.main, setup.frames, init), setup.models.pairs.get("distill", [])
    if needs:
        views = tutors[0].views
        fallback = _baseline_settings(setup, warm_start) if may_fall_back(spec, setup.rare_detail) else None
        average = spec.distill.view_average if views else 0
        settings = DistillSettings(
            **vars(settings), needs=sorted(needs), pairs=pairs, views=views, view_average=average, fallback=fallback
        )
        inputs = replace(
            inputs,
            unlabeled=data.unlabeled,
            targets=[tutor.targets for tutor in tutors],
            teacher=[tutor.network for tutor in tutors if not views or "network" in needs],
            fallback=baseline if fallback else None,
        )
    words, networks = f"{setup.objective.words}, {{}}{_in_words(pairs)}", 1 + len(companions)
    return plan_training(
        setup.planning,
        TRAIN,
        name,
        settings,
        inputs,
        images=images * max(1, data.main.facts.folds),
        words=words,
        networks=networks,
        live=bool(inputs.teacher),
    )


def _for_training(method: MethodChoice) -> MethodChoice:
    """Without the settings that shape the graph, so that one more generation trains only itself."""
    settings = METHODS[method.method].settings if method.method in METHODS else {}
    shaping = {key for key, setting in settings.items() if setting.shapes_graph}
    return replace(method, options={key: value for key, value in method.options.items() if key not in shaping})


def _plan_generations(
    setup: Setup, init: Stage[NetworkFacts] | None, tutors: list[Tutor], tests: list[Stage[ScoreFacts]], count: int
) -> Steps[list[Stage[NetworkFacts]]]:
    """Generation 0 is the teacher. If the spec names none, a student is trained as one, and scored in `tests`."""
    student, data, generations = setup.models.student, setup.data, []
    if not tutors:
        schedule = setup.schedules.plain(setup.spec.distill, student.learner, data.teachable, setup.spec.seed)
        first = yield from _plan_alone(setup, "teacher", _settings(setup, _on_labels(0.0), schedule, []))
        tutors = [(yield from plan_targets(setup, "targets", first, student.facts))]
        settings = ScoreSettings(tutors[0].columns, student.facts)
        tests.append(
            plan_test(setup.planning, 0, settings, OnTeacher(data.main, first), data.main.facts.images["test"])
        )
        yield tests[0]
    for number in range(1, count + 1):
        name = "distill" if number == count else f"distill_{number}"
        generations.append((yield from _plan_distill(setup, name, init if number == 1 else None, tutors, number)))
        if number < count:
            tutors = [(yield from plan_targets(setup, f"targets_{number}", generations[-1], student.facts))]
    return generations


def _plan_alone(setup: Setup, name: str, settings: StudentSettings) -> Steps[Stage[NetworkFacts]]:
    inputs, images = StudentInputs(setup.data.main, setup.frames), setup.data.labelled
    return plan_training(setup.planning, TRAIN, name, settings, inputs, images=images * max(1, inputs.data.facts.folds))


def _baseline_settings(setup: Setup, warm_start: bool) -> StudentSettings:
    """The student's own training, without a teacher."""
    methods = setup.objective.methods[:1] if setup.spec.entry.is_plain else _on_labels()
    schedule = setup.schedules.baseline(setup.models.student.learner, setup.data.labelled, warm_start)
    return _settings(setup, methods, schedule, [])


def _plan_baseline(
    setup: Setup, warm_start: bool, student: Stage[NetworkFacts] | None = None
) -> Steps[Stage[NetworkFacts]]:
    settings = _baseline_settings(setup, warm_start)
    if student and (student.settings, student.inputs) == (settings, StudentInputs(setup.data.main, setup.frames)):
        yield (stage := setup.planning.stage(SAME, Nothing(), Trainee(student)))
        yield Remarks(recipe={"baseline": "the student itself"})
        return stage
    return (yield from _plan_alone(setup, "baseline", settings))
