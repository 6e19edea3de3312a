"""The stages that settle what only torch can tell of the machine and of the networks."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kdpipe.errors import InputError
from kdpipe.facts.data import DataFacts
from kdpipe.facts.delivery import Interface
from kdpipe.facts.models import Hardware, Layer, ModelFacts, ModelRequest, Pairing
from kdpipe.facts.training import MethodChoice
from kdpipe.pipeline.stage import StageKind, numbered
from kdpipe.planning.context import Datasets, Model, Models, Objective, Planning, Remarks, Steps
from kdpipe.recipe import models as recipe
from kdpipe.recipe import relatives
from kdpipe.recipe.budget import candidates
from kdpipe.recipe.data import PHOTO_SIDE, TINY_SIDE
from kdpipe.recipe.teaching import HINTS, starts_from_hints
from kdpipe.record import Nothing
from kdpipe.specs.catalog import is_published, model_kind
from kdpipe.specs.methods import MethodEntry
from kdpipe.specs.model import Paired, Teacher
from kdpipe.specs.user_code import digests
from kdpipe.stages import budget
from kdpipe.stages.trials import TrialFacts, TrialSettings, plan_trial, stage_names


class ResolveSettings(TrialSettings):
    teachers: list[ModelRequest]
    students: list[ModelRequest]
    """The student, and then its companions."""
    pairings: list[Pairing]
    user_methods: list[MethodChoice]
    cuts_student: bool
    interface: Interface
    """For a trial export. Without channels, it takes the teacher's."""


class ResolveFacts(TrialFacts):
    teachers: list[ModelFacts]
    students: list[ModelFacts]
    pairs: dict[str, list[list[Layer]]]


class TeacherSettings(TrialSettings):
    request: ModelRequest


class TeacherFacts(TrialFacts):
    model: ModelFacts


HARDWARE = StageKind("resolve:machine", ("hardware",), Nothing, Nothing, Hardware, quick=True)
RESOLVE = StageKind("resolve:models", ("resolve",), ResolveSettings, Nothing, ResolveFacts, revision=3, quick=True)
RESOLVE_TEACHER = StageKind(
    "resolve:teacher", ("resolve_teacher", "classes"), TeacherSettings, Nothing, TeacherFacts, revision=2, quick=True
)


def plan_hardware(planning: Planning) -> Steps[Hardware]:
    yield (stage := planning.stage(HARDWARE, Nothing(), Nothing()))
    return stage.facts


def plan(planning: Planning, objective: Objective, datasets: Datasets) -> Steps[Models]:
    spec, data, entry = planning.spec, datasets.main.facts, planning.spec.entry
    teachers = [
        _teacher(planning, asked, recipe.teacher_size(spec, asked, source.facts), source.facts)
        for asked, source in zip(objective.teachers, datasets.of_teachers, strict=True)
    ]
    name, interface = recipe.student_model(spec), planning.interface(data.shape[2], data)
    if name == "auto":
        tried = [_request(planning, model, size, data) for model, size in candidates(spec, data)]
        chosen = yield from budget.plan(planning, tried, interface)
        name, size = chosen.model, chosen.size
    else:
        size = recipe.student_size(spec, name, data)
    student = _student(planning, name, size, data)
    names = [name, *entry.companions(objective.methods[0].options, name, spec.student.model)]
    if name != spec.student.model in names:
        yield Remarks([f"{spec.method} delivers a {name}, so student.model serves as its trainer."])
    students = [replace(student, like_teacher=True, size=None) if spec.init and spec.init.grows else student] + [
        _student(planning, each, recipe.student_size(spec, each, data) if entry.sizes_apart else size, data)
        for each in names[1:]
    ]
    pairings = (
        [_pairing("init", spec.init, spec.init.method, spec.init.entry)] if spec.init and not spec.init.grows else []
    )
    if starts_from_hints(spec):
        pairings.append(replace(_pairing("init", HINTS, HINTS.method, HINTS.entry), optional=True))
    if "maps" in objective.needs:
        pairings.append(_pairing("distill", spec.distill, spec.method.rpartition(":")[2], entry))
    return (yield from _resolve(planning, objective, teachers, students, names, pairings, interface))


def plan_second_teacher(planning: Planning, asked: Teacher, data: DataFacts) -> Steps[Model]:
    assert asked.model and asked.image_size
    settings = TeacherSettings(_teacher(planning, asked, asked.image_size, data))
    facts = yield from plan_trial(planning, RESOLVE_TEACHER, settings, stage_names("resolve_teacher"))
    model = Model(asked.model, facts.model, pretrained=True)
    yield Remarks(recipe={numbered("teacher", 1): model.in_words(asked.origin)})
    return model


def plan_classes(planning: Planning) -> Steps[list[str] | None]:
    """Where they do not follow from the labels. A teacher's outputs that have no names are numbered."""
    spec, asked = planning.spec, planning.spec.teachers[0]
    if not spec.labels_are_optional:
        return None
    if named := spec.data.classes or asked.classes:
        return list(named)
    model, facts = recipe.teacher_model(asked), None
    if asked.origin == "weights" or asked.source == "hub":
        size = [PHOTO_SIDE] * 2 if model_kind(model).is_for_photos else recipe.teacher_size_without_data(model)
        request = replace(_teacher(planning, asked, size, None), channels=3, usual_mean=[0.0], usual_std=[1.0])
        facts = (
            yield from plan_trial(planning, RESOLVE_TEACHER, TeacherSettings(request), stage_names("classes"))
        ).model
    if not facts or not (facts.labels or asked.origin == "weights"):
        raise InputError(
            "data.unlabeled: without data.path, nothing says what the classes are, since this teacher has none of its "
            "own. Name them in data.classes."
        )
    return facts.labels or list(map(str, range(facts.blueprint.classes)))


def plan_without_data(planning: Planning, objective: Objective) -> Steps[Models]:
    spec, asked, name = planning.spec, planning.spec.teachers[0], recipe.student_model(planning.spec)
    if model_kind(model := recipe.teacher_model(asked)).is_code and not asked.image_size:
        raise InputError("teacher: without images, nothing shows its input size. Give teacher.image_size.")
    teacher = _teacher(planning, asked, recipe.teacher_size_without_data(model), None)
    interface, trials = planning.interface(0, None), stage_names("resolve")

    def student(model: str) -> ModelRequest:
        return replace(_student(planning, model, spec.data.image_size, None), like_teacher=True, classes=None)

    if not spec.student.model and model_kind(model).is_code and max(asked.image_size or []) <= TINY_SIDE:
        # Only building the user's model shows what it costs.
        settings = ResolveSettings([teacher], [student(relatives.SMALLEST)], [], [], False, interface)
        name = relatives.cheaper((yield from plan_trial(planning, RESOLVE, settings, trials)).teachers[0])
    return (yield from _resolve(planning, objective, [teacher], [student(name)], [name], [], interface, trials))


def _resolve(
    planning: Planning,
    objective: Objective,
    teachers: list[ModelRequest],
    students: list[ModelRequest],
    student_names: list[str],
    pairings: list[Pairing],
    interface: Interface,
    trials: Iterator[str] | None = None,
) -> Steps[Models]:
    spec, user_methods = planning.spec, [method for method in objective.methods if method.imports]
    settings = ResolveSettings(teachers, students, pairings, user_methods, spec.entry.cuts_student, interface)
    facts = yield from plan_trial(planning, RESOLVE, settings, trials or stage_names("resolve"))
    names = [*(recipe.teacher_model(asked) for asked in objective.teachers), *student_names]
    models = [
        Model(_shown(name), found, request.pretrained)
        for name, found, request in zip(names, facts.teachers + facts.students, teachers + students, strict=True)
    ]
    student, *companions = models[len(teachers) :]
    origins: dict[str, str] = {numbered("teacher", n): asked.origin for n, asked in enumerate(objective.teachers)}
    for number, model in enumerate([student, *companions]):
        origins[f"companion_{number}" if number else "student"] = "pretrained" if model.pretrained else "from scratch"
    lines = {role: model.in_words(origin) for (role, origin), model in zip(origins.items(), models, strict=True)}
    yield Remarks([note for model in models for note in model.facts.notes], lines)
    if spec.data.image_size and (size := student.facts.blueprint.size) != spec.data.image_size:
        raise InputError(f"A grown student keeps its teacher's input size, {size}. Remove data.image_size.")
    reads = dict(facts.reads)
    methods = [replace(each, reads=digests(reads[each.method])) if each.imports else each for each in objective.methods]
    return Models(models[: len(teachers)], student, companions, facts.pairs, methods)


def _shown(model: str) -> str:
    """Without its path. A Hugging Face model's folder goes by its own name."""
    kind, path = model_kind(model), Path(model)
    return model if not kind.is_file else path.parent.name if kind.is_published else path.name


def _pairing(block: str, asked: Paired, method: str, entry: MethodEntry) -> Pairing:
    layers = asked.teacher_layers, asked.student_layers
    return Pairing(block, method, *layers, entry.pairs_middle, entry.least_pairs, spatial=block == "distill")


def _request(planning: Planning, model: str, size: list[int] | None, data: DataFacts | None) -> ModelRequest:
    keyed, imports = planning.files.model(model)
    request = ModelRequest(
        model=keyed,
        imports=imports,
        classes=2,
        channels=1,
        usual_size=size,
        size=size,
        last_seen=planning.files.published.get(model, {}),
    )
    if data and not is_published(model):
        request = replace(request, usual_mean=data.mean, usual_std=data.std)
    return (
        replace(request, classes=len(data.classes), channels=data.shape[2], label_kind=data.label_kind)
        if data
        else request
    )


def _student(planning: Planning, model: str, size: list[int] | None, data: DataFacts | None) -> ModelRequest:
    pretrained = is_published(model) and planning.spec.student.pretrained is not False
    return replace(_request(planning, model, size, data), pretrained=pretrained)


def _teacher(planning: Planning, asked: Teacher, usual_size: list[int], data: DataFacts | None) -> ModelRequest:
    request = _request(planning, recipe.teacher_model(asked), usual_size, data)
    return replace(
        request,
        classes=len(asked.classes) if asked.classes else request.classes,
        has_named_classes=bool(asked.classes),
        size=asked.image_size,
        mean=asked.mean,
        std=asked.std,
        bgr=asked.channel_order and asked.channel_order == "bgr",
        pretrained=asked.origin == "pretrained",
        weights=asked.weights and planning.files.digest(asked.weights),
        weights_key=asked.weights_key,
        output=asked.output,
    )
