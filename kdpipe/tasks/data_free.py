"""Stages of a run without training images."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from kdpipe.data.feed import Rounds
from kdpipe.data.images import INDEX, Images
from kdpipe.data.listing import SPLITS
from kdpipe.errors import some
from kdpipe.facts.data import LabelledFacts
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Array, Job
from kdpipe.methods.base import Teaching
from kdpipe.methods.generative import Generative
from kdpipe.models.build import load, seed_everything
from kdpipe.models.network import Network
from kdpipe.stages.data_free import (
    DATA_FREE,
    GENERATED,
    DataFreeInputs,
    DataFreeSettings,
    GeneratedInputs,
    GeneratedSettings,
)
from kdpipe.tasks import implements
from kdpipe.tasks.fitting import fresh, method_class, publish
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine


@implements(DATA_FREE)
def train(job: Job[DataFreeSettings, DataFreeInputs]) -> NetworkFacts:
    settings = job.settings
    workload = job.settings.workload
    schedule = job.settings.schedule
    (choice,) = job.settings.methods
    machine = Machine.of(job).for_cost(workload.teachers[0].flops)
    teacher = machine.place(load(job.inputs.teacher, job)).requires_grad_(False)
    options = choice.options | {"batch_size": schedule.batch_size, "rounds": schedule.epochs * settings.rounds}
    method = method_class(choice, job)(fresh(job, settings, schedule.seed), Teaching(network=teacher), options)
    assert isinstance(method, Generative)
    rounds = Rounds(settings.rounds, schedule.batch_size, machine.device)
    facts = Trainer(method, rounds, schedule, machine, job, workload.has_user_code).run()

    # New images, which the student has not learnt from, as a file would take them.
    seed_everything(0, machine.device.type)
    method.generator.train()
    pixels, labels = [], []
    with torch.no_grad():
        for done in range(0, settings.samples, schedule.batch_size):
            job.progress("generating images", done, settings.samples)
            images = method.generate(schedule.batch_size).round().clamp(0, 255)
            labels.append(teacher(images).argmax(1).cpu())
            pixels.append(method.for_student(images).round().byte().permute(0, 2, 3, 1).cpu())
    np.savez(job.out / "samples.npz", pixels=torch.cat(pixels), labels=torch.cat(labels))
    notes = ["The student started from a part of the teacher's weights."] if method.inherited else []
    publish(job, method.network)
    return replace(facts, distilled=True, notes=notes)


@implements(GENERATED)
def generated(job: Job[GeneratedSettings, GeneratedInputs]) -> LabelledFacts:
    """A data stage for the export: generated images with the teacher's labels, and any real test images."""
    classes, counts = job.settings.classes, dict(job.settings.counts)
    test = Images(job.inputs.frames.folder, "test") if job.inputs.frames else None
    made = sum(counts.values()) - (counts["test"] if test else 0)
    with np.load(job.inputs.distill.folder / "samples.npz") as samples:
        pixels, labels = samples["pixels"][:made], samples["labels"][:made]
    if test and job.inputs.data:
        numbers = np.array([classes.index(name) for name in job.inputs.data.facts.classes])
        labels, counts["test"] = np.concatenate([labels, numbers[test.labels]]), len(test)

    def block(start: int, stop: int) -> Array:
        real = [test.pixels(slice(max(0, start - made), stop - made))] if test and stop > made else []
        return np.concatenate([pixels[start:stop], *real])

    record = np.dtype([("pixels", "u1", pixels.shape[1:])])
    job.rows(
        job.out / "images.npy",
        [len(labels)],
        record,
        lambda start, stop: np.frombuffer(block(start, stop).tobytes(), record),
        label="storing images",
        chunk=256,
    )
    splits = np.repeat(np.arange(len(SPLITS)), [counts[name] for name in SPLITS])
    np.save(job.out / "index.npy", np.rec.fromarrays([np.arange(len(labels)), labels, splits], dtype=INDEX))
    np.savez(
        job.out / "filters.npz",
        teacher=_filters(load(job.inputs.teacher, job)),
        student=_filters(load(job.inputs.distill, job)),
    )
    by_class = {
        name: np.bincount(labels[splits == n], minlength=len(classes)).tolist() for n, name in enumerate(SPLITS)
    }
    notes = missed_classes(labels[:made], classes)
    return LabelledFacts(classes=classes, counts=by_class, images=counts, accuracy_known=bool(test), notes=notes)


def missed_classes(labels: Array, classes: list[str]) -> list[str]:
    """A note, if clearly more classes are absent than an even generator would leave out."""
    absent = [classes[number] for number in np.setdiff1d(range(len(classes)), labels)]
    if len(absent) <= 2 * len(classes) * np.exp(-len(labels) / len(classes)):
        return []
    return [
        f"The generator makes no images of {len(absent)} classes, so agreement says nothing of them: {some(absent)}."
    ]


def _filters(network: Network) -> Array:
    """The first layer's weights as pictures, each stretched over the full range."""
    weight = next((m.weight for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear)), torch.zeros(1, 1))
    weight, shape = weight.detach(), (network.blueprint.channels, *network.size)
    if weight.ndim == 2:
        weight = weight.view(-1, *shape) if weight.shape[1] == np.prod(shape) else weight[:, None, None]
    weight = weight if weight.shape[1] in (1, 3) else weight[:, :1]
    scaled = weight / weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12)
    return np.asarray((127.5 * (1 + scaled)).byte().permute(0, 2, 3, 1))
