"""Quick stages that settle, before any training, what only torch can tell of the machine and the spec."""

import contextlib
import copy
import itertools
import json
import time
from dataclasses import replace

import numpy as np
import torch

from kdpipe.data.batch import Batch
from kdpipe.data.views import Views
from kdpipe.errors import InputError
from kdpipe.export.deliverable import Deliverable
from kdpipe.export.formats import format_named
from kdpipe.export.scoring import check_parity
from kdpipe.export.tracing import ExportError
from kdpipe.facts.delivery import Interface
from kdpipe.facts.models import Blueprint, Hardware, Layer, ModelFacts, ModelRequest
from kdpipe.facts.training import MethodChoice
from kdpipe.hardware import detect
from kdpipe.job import Job
from kdpipe.methods.base import Method, Teaching
from kdpipe.methods.rocket import shared_and_later
from kdpipe.models import halves, layers, reads, user_file
from kdpipe.models.describe import Settled, settle
from kdpipe.models.network import Network
from kdpipe.models.taps import Outputs
from kdpipe.pipeline.stage import numbered
from kdpipe.recipe.schedules import LARGE_FLOPS
from kdpipe.record import Nothing
from kdpipe.specs.methods import Need
from kdpipe.specs.user_code import Read
from kdpipe.stages.objective import METHOD, UserMethod, UserMethodFacts
from kdpipe.stages.resolve import (
    HARDWARE,
    RESOLVE,
    RESOLVE_TEACHER,
    ResolveFacts,
    ResolveSettings,
    TeacherFacts,
    TeacherSettings,
)
from kdpipe.tasks import implements
from kdpipe.tasks.fitting import method_class
from kdpipe.training.machine import Machine

_USERS_NEEDS: tuple[Need, ...] = ("nothing", "outputs", "live outputs", "maps")


@implements(HARDWARE)
def machine(job: Job[Nothing, Nothing]) -> Hardware:
    return detect()


@implements(METHOD)
def method(job: Job[UserMethod, Nothing]) -> UserMethodFacts:
    """What a user's method says of itself."""
    name = job.settings.method
    with (
        reads.watching(user_file.locate(name, job)) as read,
        user_file.opened(name, job.settings.imports, job) as found,
    ):
        if not (isinstance(found, type) and issubclass(found, Method) and found.losses is not Method.losses):
            raise TypeError("it must be a subclass of kdpipe.methods.Method that defines losses")
        if found.needs not in _USERS_NEEDS:
            raise ValueError(f"needs must be one of {_USERS_NEEDS}")
        settings = json.loads(json.dumps(found.settings))
    return UserMethodFacts(found.needs, settings, found.updates is not Method.updates, reads=[(name, read)])


@implements(RESOLVE)
def models(job: Job[ResolveSettings, Nothing]) -> ResolveFacts:
    settings = job.settings
    teachers = [settle(numbered("teacher", number), request, job) for number, request in enumerate(settings.teachers)]
    students = [
        settle(
            f"companion_{number}" if number else "student",
            _like(request, teachers[0].facts.blueprint) if request.like_teacher else request,
            job,
        )
        for number, request in enumerate(settings.students)
    ]
    student, everyone = students[0].network, teachers + students
    pairings = [each for each in settings.pairings if students[0].facts.convolutional or not each.optional]
    pairs = {each.block: layers.pair(teachers[0].network, student, each) for each in pairings}
    read = [(each.facts.blueprint.model, each.reads) for each in everyone]
    width = sum(each.facts.width for each in teachers or students[:1])
    read += [
        (each.method, _trial_step(job, each, student, width, pairs.get("distill", [])))
        for each in settings.user_methods
    ]
    if settings.cuts_student:
        halves.cut(student, shared_and_later(student)[0].name)
    channels = settings.interface.channels or everyone[0].facts.blueprint.channels
    _trial_export(student, replace(settings.interface, channels=channels))
    machine = Machine.of(job)
    facts = [_timed(each, machine) for each in everyone]
    return ResolveFacts(
        facts[: len(teachers)],
        facts[len(teachers) :],
        {block: [list(pair) for pair in found] for block, found in pairs.items()},
        reads=read,
        published={each.facts.blueprint.model: each.published for each in everyone if each.published},
    )


@implements(RESOLVE_TEACHER)
def teacher(job: Job[TeacherSettings, Nothing]) -> TeacherFacts:
    found = settle("teacher", job.settings.request, job)
    return TeacherFacts(
        _timed(found, Machine.of(job)), reads=[], published={job.settings.request.model: found.published}
    )


def _like(request: ModelRequest, teacher: Blueprint) -> ModelRequest:
    request = replace(request, size=request.size or teacher.size, classes=request.classes or teacher.classes)
    request = replace(request, channels=teacher.channels, usual_mean=teacher.mean, usual_std=teacher.std)
    # Unless it is pretrained, it may take the teacher's weights.
    return request if request.pretrained else replace(request, mean=teacher.mean, std=teacher.std, bgr=teacher.bgr)


def _trial_step(
    job: Job, choice: MethodChoice, student: Network, width: int, pairs: list[tuple[Layer, Layer]]
) -> list[Read]:
    """The files that a user's method opens when it is built and takes a step, with a teacher of noise."""
    rows, classes = np.arange(4), student.blueprint.classes
    pixels = np.zeros((len(rows), *student.size, student.blueprint.channels), np.uint8)
    batch = Batch(rows, 0 * rows, Views(pixels), rows % classes, torch.device("cpu"))
    maps = [torch.rand(len(rows), *layer.shape) for layer, _ in pairs]
    answer = Outputs(torch.rand(len(rows), classes), torch.rand(len(rows), width), maps)
    # If it fails, training will say so, with real inputs.
    with reads.watching(user_file.locate(choice.method, job)) as read, contextlib.suppress(Exception):
        teacher = Teaching(lambda _: answer, width, pairs)
        trial = method_class(choice, job)(copy.deepcopy(student), teacher, choice.options).train()
        for update, progress in itertools.product(trial.updates(), (0.0, 1.0)):
            update.losses(batch, torch.tensor(progress))
    return read


def _trial_export(student: Network, interface: Interface) -> None:
    frames = np.random.default_rng(0).integers(0, 256, (3, *student.size, interface.channels), np.uint8)
    try:
        form = format_named("float")
        check_parity(form, form.write(Deliverable.on_trial(student, interface)), student, frames)
    except ExportError as error:
        raise InputError(f"The student cannot become an ONNX file: {error}") from error


def _timed(model: Settled, machine: Machine) -> ModelFacts:
    """With the seconds of a forward pass, for the plan's estimates."""
    network, machine, times = model.network, machine.for_cost(model.facts.flops), []
    images = machine.place(network).example(int(np.clip(200_000 // np.prod(network.size), 2, 64)))
    for _ in range(2 if model.facts.flops > LARGE_FLOPS else 3):
        started = time.perf_counter()
        with torch.no_grad(), machine.autocast():
            network(images.contiguous(memory_format=torch.channels_last)).cpu()
        times.append(time.perf_counter() - started)
    return replace(model.facts, seconds=min(times) / len(images))
