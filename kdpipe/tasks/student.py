"""Stages that train the student: stage one, distilling and the baseline."""

from dataclasses import replace

import numpy as np
import torch

from kdpipe.data.folds import NO_FOLD
from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.facts.training import NetworkFacts
from kdpipe.files import write_json
from kdpipe.job import Job
from kdpipe.methods.base import Method, Teaching
from kdpipe.models import growth, layers
from kdpipe.models.build import build, load
from kdpipe.models.network import Network
from kdpipe.recipe.teaching import sees_every_class
from kdpipe.record import Built, to_json
from kdpipe.specs.methods import INIT_METHODS, METHODS, USER_METHOD
from kdpipe.stages.student import (
    GROW,
    INIT,
    TRAIN,
    DistillSettings,
    GrowSettings,
    StudentInputs,
    StudentSettings,
    TaughtSettings,
)
from kdpipe.stages.teacher import OnTeacher
from kdpipe.tasks import implements
from kdpipe.tasks.fitting import copy, fit, fresh, method_class, publish, training_images
from kdpipe.tasks.teaching import teaching
from kdpipe.training import held_out
from kdpipe.training.inference import logits_of
from kdpipe.training.machine import Machine

_COMPANION_SEEDS = 1 << 26
_FELL_BACK = (
    "The default teacher cannot be shown to tell these classes apart, so the student learnt from the labels alone."
)


def assemble(
    job: Job[StudentSettings, StudentInputs], network: Network, machine: Machine, fold: int | None = None
) -> Method:
    """The main method, with its teacher, its companions and the added methods."""
    settings, seed, teacher = job.settings, job.settings.schedule.seed, Teaching()
    (kind, options), *added = chosen = [(method_class(each, job), each.options) for each in settings.methods]
    if isinstance(settings, TaughtSettings):
        before_relu = any(each.wants_maps_before_relu for each, _ in chosen)
        teacher = teaching(job, settings, job.inputs, machine, before_relu, fold)
    companions = [fresh(job, start, seed + n * _COMPANION_SEEDS) for n, start in enumerate(settings.companions, 1)]
    for companion, start in zip(companions, settings.companions, strict=True):
        if start.pretrained:
            layers.freeze_stem(companion)
    torch.manual_seed(seed)  # for the methods' own modules, whatever was built before
    # Placed first, since a method may wrap layers that placing would have replaced by faster ones.
    method = kind(machine.place(network), teacher, options, companions)
    method.added.extend(each(network, teacher, each_options) for each, each_options in added)
    for each in method.added:
        method.lr_scales |= each.lr_scales
    method.lr_scales |= {each: start.lr_scale for each, start in zip(companions, settings.companions, strict=True)}
    return method


@implements(INIT)
def initialise(job: Job[TaughtSettings, StudentInputs]) -> NetworkFacts:
    """The teacher runs live, and only as deep as the paired layers: stage one stores nothing."""
    machine, network = Machine.of(job), fresh(job, job.settings, job.settings.schedule.seed)
    return fit(job, job.settings, assemble(job, network, machine), machine, training_images(job.inputs), val=None)


@implements(GROW)
def grow(job: Job[GrowSettings, OnTeacher]) -> NetworkFacts:
    settings, teacher, train = job.settings, load(job.inputs.teacher, job), training_images(job.inputs)
    blueprint = replace(teacher.blueprint, model=settings.blueprint.model, classes=settings.blueprint.classes)
    student = build(blueprint, job, seed=settings.seed)
    images = Views(train.pixels(train.sample(256))).render(teacher.size, torch.device("cpu"))
    growth.grow(teacher, student, settings.columns, INIT_METHODS[settings.method].copies_units, images)
    return publish(job, student)


@implements(TRAIN)
def train(job: Job[StudentSettings, StudentInputs]) -> NetworkFacts:
    settings, inputs, machine = job.settings, job.inputs, Machine.of(job)
    if isinstance(settings, DistillSettings) and settings.fallback and not sees_every_class(inputs.targets[0].facts):
        alone = replace(job, settings=settings.fallback, inputs=StudentInputs(inputs.data, inputs.frames))
        return replace(copy(inputs.fallback, job.out) if inputs.fallback else train(alone), notes=[_FELL_BACK])
    if inputs.data.facts.folds:
        _cross_validate(job, machine)
    facts, notes = _train(job, machine), []
    if peer := facts.val and facts.val.candidate:
        notes.append(f"Peer {peer} did better on validation images than the student, and is delivered in its place.")
    is_plain = all(METHODS.get(each.method, USER_METHOD).is_plain for each in settings.methods)
    return replace(facts, notes=notes, distilled=bool(inputs.init) or not is_plain, crossed=inputs.data.facts.crossed)


def _train(job: Job[StudentSettings, StudentInputs], machine: Machine, fold: int | None = None) -> NetworkFacts:
    """With `fold`, neither the student nor its teacher's head learns from those images."""
    settings, inputs, images = job.settings, job.inputs, training_images(job.inputs)
    network = load(inputs.init, job) if inputs.init else fresh(job, settings, settings.schedule.seed)
    if settings.freezes_lower:
        layers.freeze_lower(network)
    elif settings.pretrained:
        layers.freeze_stem(network)
    val = None if "val" in inputs.data.facts.crossed else Images((inputs.frames or inputs.data).folder, "val")
    views = settings.views if isinstance(settings, DistillSettings) else 0
    rows = np.arange(len(images)) if fold is None else np.flatnonzero(images.folds != fold)
    # A fold's student takes as many steps as the delivered one, or it would understate it.
    batch_size = max(2 * job.team.size, settings.schedule.batch_size * len(rows) // len(images))
    settings = replace(settings, schedule=replace(settings.schedule, batch_size=batch_size))
    # A whole frame's answer holds for every crop, so the student is not tied to a stored view.
    method, tied = assemble(job, network, machine, fold), views if views > 1 else 0
    return fit(job, settings, method, machine, images, val, tied, rows, settings.delivered_size)


def _cross_validate(job: Job[StudentSettings, StudentInputs], machine: Machine) -> None:
    """Stores each training image's logits from a student that was trained without its fold."""
    data = job.inputs.data.facts
    scored = Images((job.inputs.frames or job.inputs.data).folder, data.crossed[0])
    folds = Images(job.inputs.data.folder, "train").folds
    folds, logits = folds[folds != NO_FOLD], np.empty((len(scored), len(data.classes)), np.float32)
    for fold in range(data.folds):
        rows, part = np.flatnonzero(folds == fold), job.part(f"fold {fold + 1} of {data.folds}")
        if not job.team.share((part.out / "facts.json").exists):
            write_json(part.out / "facts.json", to_json(_train(part, machine, fold)))
        student = load(Built(job.team.share(part.out.resolve), NetworkFacts), job)
        logits[rows] = logits_of(machine.place(student), scored, rows)
    np.save(job.out / held_out.FILE, logits)
