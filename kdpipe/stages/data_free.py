"""The stages of a run that has a teacher and no training images."""

import math
from dataclasses import field, replace

from kdpipe.errors import InputError, some
from kdpipe.facts.data import DataFacts, LabelledFacts
from kdpipe.facts.training import MethodChoice, NetworkFacts, Schedule, Workload
from kdpipe.pipeline.stage import StageKind
from kdpipe.planning.context import Objective, Planning, Remarks, Steps
from kdpipe.recipe.schedules import ROUNDS_AN_EPOCH, Schedules, data_free_cost, generator_scale
from kdpipe.record import UNHASHED, Built, Record
from kdpipe.specs.model import Spec
from kdpipe.stages import data, resolve
from kdpipe.stages.delivery import Trained
from kdpipe.stages.student import Start
from kdpipe.stages.teacher import OnTeacher, ScoreSettings, plan_test
from kdpipe.teachers.weights import from_file

_GENERATOR_SECONDS = 3e-4
_POOL_AND_GENERATOR_BYTES, _CHECKPOINT_BYTES = 300_000_000, 40
_COUNTS = {"train": 1024, "val": 512, "test": 1024}


class DataFreeSettings(Start):
    methods: list[MethodChoice]
    schedule: Schedule
    rounds: int
    samples: int
    workload: Workload = field(metadata=UNHASHED)


class DataFreeInputs(Record):
    teacher: Built[NetworkFacts]


class GeneratedSettings(Record):
    classes: list[str]
    counts: dict[str, int]


class GeneratedInputs(DataFreeInputs):
    distill: Built[NetworkFacts]
    data: Built[DataFacts] | None
    frames: Built[Record] | None


DATA_FREE = StageKind("data_free:train", ("distill",), DataFreeSettings, DataFreeInputs, NetworkFacts, revision=2)
GENERATED = StageKind("data_free:generated", ("generated",), GeneratedSettings, GeneratedInputs, LabelledFacts)


def plan(planning: Planning, objective: Objective) -> Steps[Trained]:
    spec, path = planning.spec, planning.spec.data.test or planning.spec.data.path
    _check(spec)
    tested = (yield from data.plan_test_only(planning, path)) if path else None
    hardware = yield from resolve.plan_hardware(planning)
    models = yield from resolve.plan_without_data(planning, objective)
    teacher, student, tests = models.teachers[0].facts, models.student.facts, []
    classes = yield from _classes(spec, teacher.blueprint.classes, tested.facts if tested else None)
    channels, size = teacher.blueprint.channels, student.blueprint.size
    frames = (yield from data.plan_frames(planning, tested, size, channels)) if tested else None
    yield (network := from_file(planning, "teacher", spec.teachers[0], teacher, None, None))

    (method,), pretrained = objective.methods, models.student.pretrained
    schedule = Schedules(spec, hardware).data_free(teacher, models.student.learner, method.options)
    if method.options.get("inherit"):
        method = replace(
            method, options=method.options | {"inherit": not pretrained, "convolutional": student.convolutional}
        )
    samples, workload = sum(_COUNTS.values()), models.workload(student, [teacher])
    settings = DataFreeSettings(
        [method], schedule, ROUNDS_AN_EPOCH, samples, workload, blueprint=student.blueprint, pretrained=pretrained
    )
    an_image = _GENERATOR_SECONDS * generator_scale(teacher.blueprint.size, method.options)
    an_image += 1.3 * data_free_cost(teacher.seconds, student.seconds, method.options)
    seconds = schedule.epochs * ROUNDS_AN_EPOCH * schedule.batch_size * an_image
    frame_bytes = math.prod(size) * channels
    disk = _POOL_AND_GENERATOR_BYTES + _CHECKPOINT_BYTES * student.parameters + samples * frame_bytes
    yield (distill := planning.stage(DATA_FREE, settings, DataFreeInputs(network), seconds=seconds, disk=disk))

    real, inputs = tested.facts.images["test"] if tested else 0, GeneratedInputs(network, distill, tested, frames)
    disk = (samples + real) * frame_bytes
    yield (generated := planning.stage(GENERATED, GeneratedSettings(classes, _COUNTS), inputs, seconds=2, disk=disk))
    notes = ["Without training images there is no baseline, and the probabilities are not calibrated."]
    if tested:
        tests = [
            plan_test(
                planning, 0, ScoreSettings(list(range(len(classes))), teacher), OnTeacher(generated, network), real
            )
        ]
        yield tests[0]
        if size != teacher.blueprint.size:
            notes.insert(0, "The teacher is scored on test images of the student's size, which may understate it.")
    words = f"{objective.words}, {schedule.epochs} epochs of {ROUNDS_AN_EPOCH} rounds, batch {schedule.batch_size}"
    yield Remarks(notes, {"distill": words}, {"train": 0, "val": 0, "test": real})
    interface = planning.interface(channels, tested.facts if tested else None)
    return Trained(models, distill, generated, generated, real, interface, [network], tests)


def _check(spec: Spec) -> None:
    if not spec.teachers[0].weights:
        raise InputError(f"{spec.method} needs a trained teacher: give teacher.model and teacher.weights.")
    needing_images: dict[str, object] = {
        "init": spec.init,
        "finetune": spec.finetune,
        "data.unlabeled": spec.data.unlabeled,
        "data.classes": spec.data.classes,
    }
    needing_images |= {"data.val": spec.data.val, 'student.model "auto"': spec.student.model == "auto"}
    if refused := [setting for setting, value in needing_images.items() if value]:
        raise InputError(f"{spec.method} opens no training image, so it cannot use {', '.join(refused)}.")
    if not (spec.data.path or spec.data.test) and (spec.gates.min_accuracy, spec.gates.min_recall) != (None, None):
        raise InputError("gates: accuracy is unknown without test images. Give data.test, or remove that gate.")


def _classes(spec: Spec, count: int, test: DataFacts | None) -> Steps[list[str]]:
    named, tested, numbers = spec.teachers[0].classes, test.classes if test else [], list(map(str, range(count)))
    classes = named or (tested if len(tested) == count else numbers)
    if unknown := [name for name in tested if name not in classes]:
        raise InputError(
            f"The teacher's {count} outputs do not include these classes of the test images: {some(unknown)}. "
            "Name its outputs in teacher.classes, as the data spells them."
        )
    if not named and classes != numbers:
        yield Remarks(
            [f"The teacher's outputs are taken to be {some(classes)}, in order. If not, set teacher.classes."]
        )
    if test:
        data.check_recall_gates(spec, dict.fromkeys(classes, 0) | dict(zip(tested, test.counts["test"], strict=True)))
    return classes
