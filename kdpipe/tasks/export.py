"""Stages that write and time the delivered files."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import torch

from kdpipe.data.images import Images
from kdpipe.device import predict
from kdpipe.errors import KdpipeError
from kdpipe.export import onnx_file, scoring
from kdpipe.export.deliverable import Deliverable
from kdpipe.export.formats import format_named
from kdpipe.export.tracing import ExportError, trace
from kdpipe.facts.delivery import LatencyFacts, Timing
from kdpipe.job import Job
from kdpipe.labels import label_kind
from kdpipe.models.build import load
from kdpipe.models.folding import folded
from kdpipe.models.network import Network
from kdpipe.models.onnx_model import OnnxModel
from kdpipe.stages.budget import TimingConditions
from kdpipe.stages.delivery import EXPORT, LATENCY, ExportFacts, ExportInputs, ExportSettings, LatencyInputs
from kdpipe.tasks import implements
from kdpipe.training.held_out import fair_logits, known_logits
from kdpipe.training.inference import eager, store_outputs
from kdpipe.training.machine import Machine

_SECONDS_A_FILE, _SECONDS_A_TEACHER = 2.0, 1.0
_LARGE_PARAMETERS = 20_000_000


@implements(EXPORT)
def export(job: Job[ExportSettings, ExportInputs]) -> ExportFacts:
    Machine.of(job)
    settings, network = job.settings, load(job.inputs.student, job)
    val, known = Images(job.inputs.frames.folder, "val"), known_logits(job.inputs.student)
    own = partial(store_outputs, job, job.scratch / "torch.npy", eager(network), network, val, "calibrating")
    logits = fair_logits(job.inputs.student, "val", own)
    temperature = (
        label_kind(network.blueprint.label_kind).fit_temperature(logits, val.labels) if settings.calibrated else 1.0
    )
    student = Deliverable(network, settings.interface, job.inputs.data.facts.classes, temperature, settings.packed)
    files, gap = {}, 0.0
    for name in settings.formats:
        form = format_named(name)
        try:
            content = form.write(student)
            gap = max(gap, scoring.check_parity(form, content, network, val.pixels(np.resize(val.sample(16), 16))))
        except ExportError as error:
            raise KdpipeError(f"The student cannot become a file for {form.runtime}: {error}") from error
        files[name] = scoring.keep(job, name, form, content, network.blueprint, job.inputs.frames.folder, known)
    return ExportFacts(files, temperature, gap, network.blueprint, settings.packed)


@implements(LATENCY)
def latency(job: Job[TimingConditions, LatencyInputs]) -> LatencyFacts:
    quiet, timings = any(_a_core_is_free() for _ in range(10)), {}
    for name, stage in job.inputs.stages.items():
        file, form = stage.facts.files[name], format_named(name if stage is job.inputs.export else "float")
        model = form.load((stage.folder / f"{name}{file.suffix}").read_bytes(), threads=1)
        timings[file.architecture] = Timing(**model.latency(_SECONDS_A_FILE))
    facts = LatencyFacts(predict.hardware(), timings, quiet=quiet)
    torch.set_num_threads(1)
    try:
        calls = [_one_call(load(teacher, job)) for teacher in job.inputs.teacher]
    except ExportError as error:
        return replace(facts, notes=[f"The teacher was not timed: {error}"])
    if not calls:
        return facts
    return replace(facts, teacher=_time_teacher(lambda: [call() for call in calls]))


def _time_teacher(call: Callable[[], object]) -> Timing:
    """A slow one is called only twice, since rounds of calls would take many seconds. That shows no 95th percentile."""
    seconds = min(timeit.repeat(call, number=1, repeat=2))
    if seconds > _SECONDS_A_TEACHER / 10:
        return Timing(1000 * seconds)
    return Timing(**predict.time_calls(call, _SECONDS_A_TEACHER))


def _one_call(teacher: Network) -> Callable[[], object]:
    image = teacher.example(1)
    if isinstance(teacher.body, OnnxModel):
        return lambda: teacher.body(image)
    # A large one would take many seconds to export, and spends its time in the same matrix products either way.
    if sum(parameter.numel() for parameter in teacher.parameters()) > _LARGE_PARAMETERS:
        return partial(eager(teacher.use_channels_last()), image.contiguous(memory_format=torch.channels_last))
    with onnx_file.runtime_errors():
        session = predict.open_session(trace(folded(teacher), image, ["logits"], any_batch=False), 1)
    feed = {"image": image.numpy()}
    return lambda: session.run(None, feed)


def _a_core_is_free() -> bool:
    return bool(min(psutil.cpu_percent(0.15, percpu=True)) < 50)
