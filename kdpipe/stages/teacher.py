"""The stages that adapt a teacher, store what it says, and score it. kdpipe.teachers plans where it comes from."""

from dataclasses import field

from kdpipe.errors import InputError, some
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
    views: int
    augmentation: Augmentation
    model: ModelFacts = field(metadata=UNHASHED)


class TuningSettings(FinetuneSettings, LoopSettings):
    """For more than the head."""


class OnTeacher(Record):
    data: Built[LabelledFacts]
    teacher: Built[NetworkFacts]
    unlabeled: Built[DataFacts] | None = None


class TargetsSettings(Record):
    views: int
    augmentation: Augmentation | Nothing
    columns: list[int]
    origin: str
    check: bool
    model: ModelFacts = field(metadata=UNHASHED)


class ScoreSettings(Record):
    columns: list[int]
    model: ModelFacts = field(metadata=UNHASHED)
    may_have_seen_test: bool = False


class ScoreFacts(Noted):
    may_have_seen_test: bool = False


FINETUNE = StageKind("finetune:finetune", ("finetune",), FinetuneSettings, OnTeacher, NetworkFacts, parallel=True)
TUNING = StageKind(
    FINETUNE.task, FINETUNE.names, TuningSettings, OnTeacher, NetworkFacts, FINETUNE.revision, parallel=True
)
TARGETS = StageKind("teacher:targets", ("targets",), TargetsSettings, OnTeacher, TargetsFacts, parallel=True)
TEACHER_TEST = StageKind("teacher:score", ("teacher_test",), ScoreSettings, OnTeacher, ScoreFacts, parallel=True)


class Tutor(Record):
    """A network as the student meets it."""

    network: Stage[NetworkFacts]
    model: ModelFacts
    targets: Stage[TargetsFacts]
    views: int
    columns: list[int]


def plan(setup: Setup) -> Steps[list[tuple[Tutor, Stage[ScoreFacts]]]]:
    spec, data, planned = setup.spec, setup.data.main, []
    for position, asked in enumerate(setup.objective.teachers):
        model, source = setup.models.teachers[position].facts, source_of(asked)
        member = Member(numbered("teacher", position), asked, model, setup.data.of_teachers[position])
        columns = source.columns(member, classes := data.facts.classes)
        adapts = columns is None or bool(spec.finetune)
        if adapts and (spec.finetune is False or not asked.has_layers):
            raise InputError(
                f"The teacher's {model.blueprint.classes} outputs are not the data's {len(classes)} classes "
                f"({some(classes, 5)}). {source.advice}."
            )
        network, known_views = (yield from source.plan(setup, member, columns)), 0
        if adapts:
            network, known_views = yield from _plan_finetune(setup, numbered("finetune", position), member, network)
        # A teacher that the user did not choose is no mistake of theirs: the student falls back on the labels.
        origin = "adapted" if adapts else asked.origin
        check = asked.check and bool(asked.model)
        columns = None if adapts else columns
        tutor = yield from plan_targets(
            setup, numbered("targets", position), network, model, origin, check, columns, known_views
        )
        settings = ScoreSettings(
            tutor.columns, model, source.may_know_users_images(member) and "test" in data.facts.cut
        )
        yield (
            test := plan_test(setup.planning, position, settings, OnTeacher(data, network), data.facts.images["test"])
        )
        planned.append((tutor, test))
    return planned


def _pass_flops(setup: Setup, images: int) -> int:
    """Of all teachers, for one view of each image. Without a teacher from the spec, students teach."""
    return images * sum(model.facts.flops for model in setup.models.teachers or [setup.models.student])


def _affordable_views(setup: Setup, images: int) -> int:
    return teaching.affordable_views(setup.spec, setup.hardware, _pass_flops(setup, images), setup.augmentation)


def _plan_finetune(
    setup: Setup, name: str, member: Member, network: Stage[NetworkFacts]
) -> Steps[tuple[Stage[NetworkFacts], int]]:
    """Also returns how many views' features it leaves for the targets stage."""
    model, images, inputs = member.model, setup.data.labelled, OnTeacher(setup.data.main, network)
    layers = teaching.finetune_layers(setup.spec, member.asked, model)
    views = teaching.finetune_views(layers, _affordable_views(setup, images))
    settings = FinetuneSettings(layers=layers, views=views, augmentation=setup.augmentation, model=model)
    if layers != "head":
        schedule, workload = setup.schedules.finetune(member.asked, model, images, layers), setup.models.workload(model)
        tuning = TuningSettings(**vars(settings), schedule=schedule, backdrops=setup.rare_detail, workload=workload)
        words = f"{layers} layers, {{}}"
        return (yield from plan_training(setup.planning, TUNING, name, tuning, inputs, images=images, words=words)), 0
    seconds = (views * images + setup.data.main.facts.images["val"]) * model.seconds
    disk = 4 * (model.parameters + views * images * model.width)
    yield (stage := setup.planning.stage(FINETUNE, settings, inputs, name, seconds, disk))
    yield Remarks(recipe={name: f"a new head, fitted on {views} views"})
    return stage, views


def plan_targets(
    setup: Setup,
    name: str,
    network: Stage[NetworkFacts],
    model: ModelFacts,
    origin: str = "trained",
    check: bool = False,
    columns: list[int] | None = None,
    known_views: int = 0,
) -> Steps[Tutor]:
    """Without `columns`, the network's outputs are the data's classes."""
    data, images, views = setup.data, setup.data.teachable, 0
    if "outputs" in setup.objective.needs and not setup.objective.is_live:
        views = teaching.stored_views(
            setup.spec, _affordable_views(setup, images), _pass_flops(setup, images), known_views
        )
    columns = columns or list(range(len(data.main.facts.classes)))
    settings = TargetsSettings(views, setup.augmentation if views else Nothing(), columns, origin, check, model)
    inputs = OnTeacher(data.main, network, data.unlabeled if views else None)
    seconds = (views * images - min(known_views, views) * data.labelled) * model.seconds
    yield (targets := setup.planning.stage(TARGETS, settings, inputs, name, seconds, 4 * views * images * model.width))
    yield Remarks(recipe={"targets": f"{views} stored views of each image" if views else "no stored views"})
    return Tutor(network, model, targets, views, columns)


def plan_test(
    planning: Planning, position: int, settings: ScoreSettings, inputs: OnTeacher, images: int
) -> Stage[ScoreFacts]:
    return planning.stage(
        TEACHER_TEST, settings, inputs, numbered("teacher_test", position), images * settings.model.seconds
    )
