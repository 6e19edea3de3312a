"""The stages that decode images."""

import math
from dataclasses import field, replace
from importlib.util import find_spec

from kdpipe.data import notes
from kdpipe.data.listing import VIDEO
from kdpipe.errors import InputError, did_you_mean, some
from kdpipe.facts.data import DataFacts, Noted, Source
from kdpipe.pipeline.stage import AnyStage, Stage, StageKind, numbered
from kdpipe.planning.context import Datasets, Objective, Planning, Remarks, Steps
from kdpipe.planning.sources import Content, Listed, Sources
from kdpipe.recipe.data import folds, largest_size, most_guessed
from kdpipe.record import UNHASHED, Built, Nothing, Record
from kdpipe.specs.model import Spec


class DataSettings(Content, kw_only=True):
    largest: list[int]
    fit: str
    aspect: float | None
    skip_unreadable: bool
    reads_heic: bool
    shares: dict[str, float]
    """Of the splits to be cut, where the data lacks them."""
    pixel_range: list[float] | None
    shape: list[int] | None = None
    test_only: bool = False
    label_kind: str = "single"
    classes: list[str] | None = None
    """Where they do not follow from the labels."""
    most_guessed: int | None = None
    """The largest split to cut from unlabelled images."""


class ClipsSettings(Record):
    clips: list[str]
    side: int
    skip_unreadable: bool
    source: Source = field(metadata=UNHASHED)


class FramesSettings(Record):
    shape: list[int]
    fit: str
    source: Source = field(metadata=UNHASHED)


class GuessedInputs(Record):
    data: Built[DataFacts]
    guesses: Built[Record]


class FoldsSettings(Record):
    count: int


class OnData(Record):
    data: Built[DataFacts]


CLIPS = StageKind("clips:sample", ("clips",), ClipsSettings, Nothing, Noted, quick=True)
DATA = StageKind("data:main", ("data",), DataSettings, Nothing, DataFacts, revision=3, quick=True)
EXTRA = StageKind("data:extra", ("unlabeled", "teacher_data"), DataSettings, OnData, DataFacts, revision=3, quick=True)
FOLDS = StageKind("data:in_folds", ("folds",), FoldsSettings, OnData, DataFacts, quick=True)
FRAMES = StageKind("data:frames", ("frames",), FramesSettings, OnData, Nothing)
GUESSED_FRAMES = StageKind("data:guessed_frames", FRAMES.names, FramesSettings, GuessedInputs, Nothing)


def _settings(spec: Spec, listed: Listed, *splits: str) -> DataSettings:
    data, (height, width) = spec.data, spec.data.image_size or (1, 1)
    return DataSettings(
        **vars(listed.content),
        largest=largest_size(spec),
        fit=data.fit,
        aspect=height / width if data.fit == "crop" else None,
        skip_unreadable=data.skip_unreadable,
        reads_heic=data.skip_unreadable and bool(find_spec("pillow_heif")),
        shares={split: data.val_fraction if split == "val" else data.test_fraction for split in splits},
        pixel_range=data.pixel_range,
    )


def _plan_main(planning: Planning, listed: Listed, settings: DataSettings) -> Steps[Stage[DataFacts]]:
    yield (data := planning.stage(DATA, settings, Nothing()))
    unlabeled = [notes.unlabeled(names)] if (names := listed.unlabeled_names + data.facts.unlabeled) else []
    yield Remarks(listed.notes + notes.problems(data.facts) + unlabeled, images=data.facts.images, listed=listed)
    return data


def _plan_clips(planning: Planning, listed: Listed) -> Steps[Listed]:
    """Gives the source with its video clips sampled."""
    spec, source = planning.spec, listed.content.source
    if not (clips := sorted({row[0] for row in source.rows if row[-1] == VIDEO})):
        return listed
    settings = ClipsSettings(clips, 2 * max(largest_size(spec)), spec.data.skip_unreadable, source)
    yield (stage := planning.stage(CLIPS, settings, Nothing()))
    content = replace(listed.content, clips=stage.key, source=replace(source, frames=str(stage.folder)))
    return replace(listed, content=content, notes=listed.notes + stage.facts.notes)


def plan(planning: Planning, objective: Objective, classes: list[str] | None) -> Steps[Datasets]:
    """With `classes`, one stage holds the labelled and the unlabelled images."""
    spec, sources = planning.spec, Sources(planning.spec, planning.files)
    listed = (yield from _plan_clips(planning, sources.pooled())) if classes else sources.main(spec.data.path or "")
    settings = _settings(spec, listed, "val", "test")
    settings = replace(settings, classes=classes, most_guessed=most_guessed(spec)) if classes else settings
    data = yield from _plan_main(planning, listed, settings)

    def plan_extra(name: str, what: str, extra: Listed, settings: DataSettings) -> Steps[Stage[DataFacts]]:
        yield (
            stage := planning.stage(EXTRA, replace(settings, pixel_range=data.facts.pixel_range), OnData(data), name)
        )
        unused = extra.unlabeled_names + stage.facts.unlabeled
        said = (
            extra.notes
            + notes.problems(stage.facts)
            + [notes.left_out("images without a label", unused)] * bool(unused)
        )
        yield Remarks([f"{what}: {note}" for note in said])
        return stage

    unlabeled, of_teachers = None, [data] * len(objective.teachers)
    if classes:
        _check_teachable(spec, objective, data.facts)
        unlabeled = data if data.facts.pool and (objective.needs or spec.init) else None
        yield Remarks(images={"unlabeled": data.facts.pool} if unlabeled else {})
    elif (objective.needs or spec.init) and (spec.data.unlabeled or listed.unlabeled or data.facts.unlabeled):
        extra = yield from _plan_clips(planning, sources.unlabeled(listed, in_packs=bool(data.facts.unlabeled)))
        settings = replace(_settings(spec, extra), shape=data.facts.shape)
        unlabeled = yield from plan_extra("unlabeled", "Unlabelled images", extra, settings)
        yield Remarks(images={"unlabeled": unlabeled.facts.images["train"]})
    for position, teacher in enumerate(objective.teachers):
        if teacher.data:
            name, extra = numbered("teacher_data", position), sources.teacher_data(teacher.data)
            of_teachers[position] = yield from plan_extra(name, "teacher.data", extra, _settings(spec, extra, "val"))
    datasets = Datasets(data, unlabeled, of_teachers)
    if count := folds(spec, data.facts, datasets.teachable):
        datasets = yield from _plan_folds(planning, datasets, count)
    check_recall_gates(spec, dict(zip(data.facts.classes, datasets.main.facts.counts["test"], strict=True)))
    return datasets


def _check_teachable(spec: Spec, objective: Objective, data: DataFacts) -> None:
    if not data.has_test_labels and (spec.gates.min_accuracy, spec.gates.min_recall) != (None, None):
        raise InputError(
            "gates: accuracy is unknown without labelled test images. Give data.test, or remove that gate."
        )
    if data.has_enough_labels:
        return
    # Feature maps teach nothing to the student's head.
    reads_answers = objective.needs - {"maps"} or (objective.needs and any(each.imports for each in objective.methods))
    if not (reads_answers and objective.teachers) or (spec.init and spec.init.grows):
        name = spec.init.method if spec.init and spec.init.grows else spec.method
        raise InputError(f'{name} learns the classes from labels, and there are too few. Use "kd", or add it.')
    if any(each.origin == "trained" and not each.data for each in objective.teachers):
        raise InputError("There are too few labels to train a teacher. Give teacher.weights or teacher.data.")


def _plan_folds(planning: Planning, datasets: Datasets, count: int) -> Steps[Datasets]:
    yield (stage := planning.stage(FOLDS, FoldsSettings(count), OnData(datasets.main)))
    if not (facts := stage.facts).folds:
        return datasets
    words = f"all {facts.images['train']} images teach; {facts.folds} more students are each scored on a fold"
    yield Remarks(recipe={"folds": words}, images=facts.images | dict.fromkeys(facts.crossed, 0))
    return replace(datasets, main=stage, of_teachers=[stage] * len(datasets.of_teachers))


def plan_test_only(planning: Planning, path: str) -> Steps[Stage[DataFacts]]:
    listed = Sources(planning.spec, planning.files).test_only(path)
    return _plan_main(planning, listed, replace(_settings(planning.spec, listed), test_only=True))


def check_recall_gates(spec: Spec, tested: dict[str, int]) -> None:
    """`tested` counts each class's test images."""
    classes, asked = list(tested), spec.gates.min_recall
    names = list(asked) if isinstance(asked, dict) else [] if asked is None else classes
    if unknown := [name for name in names if name not in tested]:
        raise InputError(f'gates.min_recall: there is no class "{unknown[0]}".{did_you_mean(unknown[0], classes)}')
    if missing := [name for name in names if not tested[name]]:
        raise InputError(f"gates.min_recall cannot be checked: the test split has no images of {some(missing)}.")


def plan_frames(
    planning: Planning, data: Stage[DataFacts], size: list[int], channels: int, guesses: AnyStage | None = None
) -> Steps[AnyStage]:
    """The stage that has the held-out images as the device will prepare them. `guesses` has the labels they lack."""
    if (shape := [*size, channels]) == data.facts.shape and not guesses:
        return data
    decoded = data.needs.get("data", data)  # folds are dealt from a decoded stage
    assert isinstance(decoded.settings, DataSettings)
    settings = FramesSettings(shape, planning.spec.data.fit, decoded.settings.source)
    disk = (data.facts.images["val"] + data.facts.images["test"]) * math.prod(shape)
    if guesses:
        yield (frames := planning.stage(GUESSED_FRAMES, settings, GuessedInputs(data, guesses), disk=disk))
    else:
        yield (frames := planning.stage(FRAMES, settings, OnData(data), disk=disk))
    return frames
