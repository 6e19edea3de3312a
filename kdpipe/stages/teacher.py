"""The stages that adapt a teacher, store what it says, and score it. kdpipe.teachers plans where it comes from."""

from dataclasses import field, replace

from kdpipe.data.labels import positions_among
from kdpipe.errors import InputError, did_you_mean, some
from kdpipe.facts.data import Augmentation, DataFacts, LabelledFacts, Noted
from kdpipe.facts.models import ModelFacts
from kdpipe.facts.training import LoopSettings, NetworkFacts, TargetsFacts
from kdpipe.pipeline.stage import Stage, StageKind, numbered
from kdpipe.planning.context import Planning, Remarks, Setup, Steps
from kdpipe.planning.training import plan_training
from kdpipe.recipe import teaching
from kdpipe.record import UNHASHED, Built, Nothing, Record
from kdpipe.teachers import Member, source_of


class FinetuneSettings(Record, kw_only=True):
    layers: str
    model: ModelFacts = field(metadata=UNHASHED)


class TuningSettings(FinetuneSettings, LoopSettings, kw_only=True):
    """For more than the head."""

    views: int
    """How many are stored of what the frozen layers give."""


class NamesSettings(Record):
    prompts: list[list[str]]
    """For each class."""
    model: ModelFacts = field(metadata=UNHASHED)


class OnTeacher(Record):
    data: Built[LabelledFacts]
    teacher: Built[NetworkFacts]
    unlabeled: Built[DataFacts] | None = None


class TargetsSettings(Record):
    views: int
    """A single view is the whole frame."""
    augmentation: Augmentation | Nothing
    columns: list[int]
    origin: str
    check: bool
    model: ModelFacts = field(metadata=UNHASHED)


class ScoreSettings(Record):
    columns: list[int]
    model: ModelFacts = field(metadata=UNHASHED)
    may_have_seen_test: bool = False
    images: int | None = None
    """How many of the test images, if not all."""


class ScoreFacts(Noted):
    may_have_seen_test: bool = False


FINETUNE = StageKind(
    "finetune:finetune", ("finetune",), FinetuneSettings, OnTeacher, NetworkFacts, revision=3, parallel=True
)
TUNING = StageKind(
    FINETUNE.task, FINETUNE.names, TuningSettings, OnTeacher, NetworkFacts, FINETUNE.revision, parallel=True
)
FROM_NAMES = StageKind("names:adapt", FINETUNE.names, NamesSettings, OnTeacher, NetworkFacts, parallel=True)
TARGETS = StageKind(
    "teacher:targets", ("targets",), TargetsSettings, OnTeacher, TargetsFacts, revision=3, parallel=True
)
TEACHER_TEST = StageKind("teacher:score", ("teacher_test",), ScoreSettings, OnTeacher, ScoreFacts, parallel=True)


class Tutor(Record):
    """A network as the student meets it."""

    network: Stage[NetworkFacts]
    model: ModelFacts
    targets: Stage[TargetsFacts]
    views: int
    columns: list[int]


class Teachers(Record):
    tutors: list[Tutor]
    tests: list[Stage[ScoreFacts]]
    """Empty where the test images have no labels."""


def plan(setup: Setup) -> Steps[Teachers]:
    spec, data, planned = setup.spec, setup.data.main, Teachers([], [])
    members = [
        Member(
            numbered("teacher", position),
            asked,
            setup.models.teachers[position].facts,
            setup.data.of_teachers[position],
        )
        for position, asked in enumerate(setup.objective.teachers)
    ]
    matched = [_columns(setup, member) for member in members]
    # An ensemble's members must agree on the number of views.
    have_new_heads = all(
        columns is None and teaching.finetune_layers(spec, member.asked, member.model) == "head"
        for member, columns in zip(members, matched, strict=True)
    )
    for position, (member, columns) in enumerate(zip(members, matched, strict=True)):
        asked, model, source = member.asked, member.model, source_of(member.asked)
        network = yield from source.plan(setup, member, source.columns(member, data.facts.classes))
        if columns and asked.origin == "weights" and not (member.outputs or data.facts.has_enough_labels):
            order = f"The teacher's outputs are taken to be {some(data.facts.classes)}, in order."
            yield Remarks([f"{order} If not, name them in teacher.classes."])
        if columns is None:
            network = yield from _plan_finetune(setup, numbered("finetune", position), member, network)
        # A teacher that the user did not choose is no mistake of theirs.
        origin, check = (
            asked.origin if columns else "adapted",
            asked.check and bool(asked.model) and not spec.leaves_teacher_open,
        )
        name = numbered("targets", position)
        tutor = yield from plan_targets(setup, name, network, model, origin, check, columns, have_new_heads)
        planned.tutors.append(tutor)
        if data.facts.has_test_labels:
            may_have_seen_test = source.may_know_users_images(member, columns) and "test" in data.facts.cut
            settings = ScoreSettings(tutor.columns, model, may_have_seen_test, teaching.test_sample(spec, data.facts))
            images = 0 if "test" in data.facts.crossed else settings.images or data.facts.images["test"]
            yield (test := plan_test(setup.planning, position, settings, OnTeacher(data, network), images))
            planned.tests.append(test)
    return planned


def _columns(setup: Setup, member: Member) -> list[int] | None:
    """Which of its outputs stands for each class; None if it is to be adapted."""
    source, classes = source_of(member.asked), setup.data.main.facts.classes
    if not setup.spec.finetune and (columns := source.columns(member, classes)):
        return columns
    if not (setup.data.main.facts.has_enough_labels or _learns_from_names(setup, member)):
        raise InputError(_why_it_cannot_teach(setup, member))
    if setup.spec.finetune is False or not member.asked.has_layers:
        raise InputError(
            f"The teacher's {member.model.blueprint.classes} outputs are not the data's {len(classes)} classes "
            f"({some(classes, 5)}). {source.advice}."
        )
    return None


def _learns_from_names(setup: Setup, member: Member) -> bool:
    has_new_head = teaching.finetune_layers(setup.spec, member.asked, member.model) == "head"
    return bool(setup.spec.data.classes and member.model.reads_text and has_new_head)


def _why_it_cannot_teach(setup: Setup, member: Member) -> str:
    classes, advice = setup.data.main.facts.classes, "Leave out teacher.model, and the classes' names will teach."
    if setup.spec.finetune:
        return "finetune: there are too few labels to tune the teacher."
    if member.outputs:
        lacked = [name for name, at in zip(classes, positions_among(member.outputs, classes), strict=True) if at < 0]
        if not lacked:
            return "Two of the classes are synonyms for one of the teacher's. Keep one of them."
        lacks = f"The teacher lacks these classes: {some(lacked)}.{did_you_mean(lacked[0], member.outputs)}"
        return f"{lacks} There are too few labels to adapt it. {advice}"
    if member.asked.origin == "weights":
        count = member.model.blueprint.classes
        return f"The teacher's {count} outputs are not the {len(classes)} classes. Name them all in teacher.classes."
    return f"This teacher cannot read the classes' names, and there are too few labels to adapt it. {advice}"


def _pass_flops(setup: Setup, images: int) -> int:
    """Of all teachers, for one view of each image. Without a teacher from the spec, students teach."""
    return images * sum(model.facts.flops for model in setup.models.teachers or [setup.models.student])


def _affordable_views(setup: Setup, images: int) -> int:
    return teaching.affordable_views(setup.spec, setup.hardware, _pass_flops(setup, images), setup.augmentation)


def _plan_finetune(setup: Setup, name: str, member: Member, network: Stage[NetworkFacts]) -> Steps[Stage[NetworkFacts]]:
    model, images, inputs = member.model, setup.data.labelled, OnTeacher(setup.data.main, network)
    if _learns_from_names(setup, member):
        named = NamesSettings(teaching.prompts(setup.spec.data.classes or {}), model)
        inputs, seconds = replace(inputs, unlabeled=setup.data.unlabeled), setup.data.teachable * model.seconds
        yield (stage := setup.planning.stage(FROM_NAMES, named, inputs, name, seconds, 4 * model.parameters))
        yield Remarks(recipe={name: f"a new head from the classes' names{' and the labels' * bool(images)}"})
        return stage
    settings = FinetuneSettings(layers=teaching.finetune_layers(setup.spec, member.asked, model), model=model)
    if settings.layers != "head":
        tuning = TuningSettings(
            **vars(settings),
            views=teaching.finetune_views(settings.layers, _affordable_views(setup, images)),
            schedule=setup.schedules.finetune(member.asked, model, images, settings.layers),
            augmentation=setup.augmentation,
            backdrops=setup.scarce_flaws,
            workload=setup.models.workload(model),
        )
        words = f"{settings.layers} layers, {{}}"
        return (yield from plan_training(setup.planning, TUNING, name, tuning, inputs, images=images, words=words))
    data = setup.data.main.facts
    seconds = (images + data.images["val"] * ("val" not in data.crossed)) * model.seconds
    yield (
        stage := setup.planning.stage(
            FINETUNE, settings, inputs, name, seconds, 4 * (model.parameters + images * model.width)
        )
    )
    yield Remarks(recipe={name: "a new head, fitted on whole frames"})
    return stage


def plan_targets(
    setup: Setup,
    name: str,
    network: Stage[NetworkFacts],
    model: ModelFacts,
    origin: str = "trained",
    check: bool = False,
    columns: list[int] | None = None,
    has_new_head: bool = False,
) -> Steps[Tutor]:
    """Without `columns`, the network's outputs are the data's classes."""
    data, images, views = setup.data, setup.data.teachable, 0
    if "outputs" in setup.objective.needs and not setup.objective.is_live:
        affordable, flops = _affordable_views(setup, images), _pass_flops(setup, images)
        views = teaching.stored_views(setup.spec, affordable, flops, has_new_head)
    columns = columns or list(range(len(data.main.facts.classes)))
    settings = TargetsSettings(views, setup.augmentation if views > 1 else Nothing(), columns, origin, check, model)
    inputs = OnTeacher(data.main, network, data.unlabeled if views else None)
    seen = (images if network.kind is FROM_NAMES else data.labelled) if has_new_head and views == 1 else 0
    seconds = (views * images - seen) * model.seconds
    yield (targets := setup.planning.stage(TARGETS, settings, inputs, name, seconds, 4 * views * images * model.width))
    words = {0: "no stored views", 1: "one pass over each whole frame"}.get(
        views, f"{views} stored views of each image"
    )
    yield Remarks(recipe={"targets": words})
    return Tutor(network, model, targets, views, columns)


def plan_test(
    planning: Planning, position: int, settings: ScoreSettings, inputs: OnTeacher, images: int
) -> Stage[ScoreFacts]:
    return planning.stage(
        TEACHER_TEST, settings, inputs, numbered("teacher_test", position), images * settings.model.seconds
    )
