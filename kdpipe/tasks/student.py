"""Stages that train the student: stage one, distilling and the baseline."""

from dataclasses import fields, replace

import torch

from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Job
from kdpipe.methods.base import Method, Teaching
from kdpipe.models import growth, layers
from kdpipe.models.build import build, load
from kdpipe.models.network import Network
from kdpipe.recipe.teaching import is_useless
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
from kdpipe.tasks.fitting import fit, fresh, method_class, publish, training_images
from kdpipe.tasks.teaching import teaching
from kdpipe.training.machine import Machine

_COMPANION_SEEDS = 1 << 26


def assemble(job: Job[StudentSettings, StudentInputs], network: Network, machine: Machine) -> Method:
    """The main method, with its teacher, its companions and the added methods."""
    settings, seed, teacher = job.settings, job.settings.schedule.seed, Teaching()
    (kind, options), *added = chosen = [(method_class(each, job), each.options) for each in settings.methods]
    if isinstance(settings, TaughtSettings):
        teacher = teaching(job, settings, job.inputs, machine, any(each.wants_maps_before_relu for each, _ in chosen))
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
    notes = []
    if alone := _on_labels_alone(job):
        job = alone
        notes.append(
            "The default teacher cannot be shown to tell these classes apart, so the student learnt from the labels "
            "alone."
        )
    settings, inputs, machine = job.settings, job.inputs, Machine.of(job)
    network = load(inputs.init, job) if inputs.init else fresh(job, settings, settings.schedule.seed)
    if settings.pretrained:
        layers.freeze_stem(network)
    val = Images((inputs.frames or inputs.data).folder, "val")
    views = settings.views if isinstance(settings, DistillSettings) else 0
    facts = fit(job, settings, assemble(job, network, machine), machine, training_images(inputs), val, views)
    if peer := facts.val and facts.val.candidate:
        notes.append(f"Peer {peer} did better on validation images than the student, and is delivered in its place.")
    is_plain = all(METHODS.get(each.method, USER_METHOD).is_plain for each in settings.methods)
    return replace(facts, notes=notes, distilled=bool(inputs.init) or not is_plain)


def _on_labels_alone(job: Job[StudentSettings, StudentInputs]) -> Job[StudentSettings, StudentInputs] | None:
    """If the teacher is useless, the job without it and without the images that only it could teach on."""
    settings = job.settings
    if not (
        isinstance(settings, DistillSettings)
        and settings.fallback
        and is_useless(job.inputs.targets[0].facts, settings.fallback)
    ):
        return None
    plain = StudentSettings(**{each.name: getattr(settings, each.name) for each in fields(StudentSettings)})
    plain = replace(plain, methods=settings.fallback.methods, schedule=settings.fallback.schedule or settings.schedule)
    return replace(job, settings=plain, inputs=replace(job.inputs, unlabeled=None))
