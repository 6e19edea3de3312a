"""A teacher's outputs as a method sees them: from stored views or live, from one teacher or an ensemble."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.data.views import upload
from kdpipe.job import Job
from kdpipe.methods.base import Teaching
from kdpipe.models.build import load
from kdpipe.models.taps import Outputs, Tap
from kdpipe.stages.student import DistillSettings, StudentInputs, TaughtSettings
from kdpipe.tasks.fitting import training_images
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.machine import Machine
from kdpipe.training.targets import StoredViews, head_file

Answer = Callable[[Batch], Outputs]


def teaching(
    job: Job,
    settings: TaughtSettings,
    inputs: StudentInputs,
    machine: Machine,
    before_relu: bool = False,
    fold: int | None = None,
) -> Teaching:
    """With `fold`, the teachers' heads were fitted without its images."""
    models = settings.workload.teachers
    answers = [_member(job, settings, inputs, position, machine, before_relu, fold) for position in range(len(models))]

    def answer(batch: Batch) -> Outputs:
        with torch.no_grad(), torch.autocast(machine.device.type, enabled=False):
            first, *others = each = [member(batch) for member in answers]
            if not others:
                return first
            return Outputs(torch.stack([o.logits for o in each]).mean(0), torch.cat([o.features for o in each], 1))

    width = sum(model.width for model in models) if all(model.has_head for model in models) else 0
    teacher = Teaching(answer, width, [(pair[0], pair[1]) for pair in settings.pairs], before_relu)
    if "network" in settings.needs:
        teacher.network, teacher.columns = load(inputs.teacher[0], job), inputs.targets[0].facts.columns
    return teacher


def _member(
    job: Job,
    settings: TaughtSettings,
    inputs: StudentInputs,
    position: int,
    machine: Machine,
    before_relu: bool,
    fold: int | None,
) -> Answer:
    folder = inputs.targets[position].folder if inputs.targets else None
    if folder:
        with np.load(head_file(folder, fold)) as head:
            weight, bias, centre = (upload(head[name], machine.device) for name in ("weight", "bias", "centre"))
            # Side by side, the features of one member would otherwise drown another's.
            spread = float(head["spread"]) if len(inputs.targets) > 1 else 1.0

    def outputs(features: Tensor, read: Tensor, maps: list[Tensor]) -> Outputs:
        return Outputs(torch.addmm(bias, read, weight.T), (features - centre) / spread, maps)

    if folder and isinstance(settings, DistillSettings) and settings.views:
        views, average = StoredViews(folder), settings.view_average

        def stored(batch: Batch) -> Outputs:
            seen = batch.fetch(views.seen)
            return outputs(seen, seen.lerp(batch.fetch(views.mean), average) if average else seen, [])

        return stored
    images, model = training_images(inputs), settings.workload.teachers[position]
    frozen = FrozenTeacher(
        load(inputs.teacher[position], job), model, machine, images, len(images) * settings.schedule.epochs, job
    )
    if not settings.pairs:
        run = frozen.fastest
        return lambda batch: outputs(features := run(batch.images(frozen.network.size)), features, [])
    with frozen.precision():
        tap = Tap(frozen.in_torch, [pair[0] for pair in settings.pairs], before_relu)

    def tapped(batch: Batch) -> Outputs:
        with frozen.precision():
            seen = tap(batch.images(frozen.network.size), only_maps=not folder)  # stage one needs no more
        return outputs(seen.logits, seen.logits, seen.maps) if folder else seen

    return tapped
