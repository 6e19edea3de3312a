"""Stages that write, quantise and time the ONNX files."""

from collections.abc import Callable

import numpy as np
import psutil
import torch

from kdpipe.data.images import Images
from kdpipe.device import predict
from kdpipe.errors import KdpipeError
from kdpipe.export import onnx_file
from kdpipe.export.int8 import Search
from kdpipe.export.packing import packed
from kdpipe.export.scoring import file_logits
from kdpipe.files import Json
from kdpipe.job import Array, Job
from kdpipe.models.build import load
from kdpipe.models.folding import folded
from kdpipe.models.network import Network
from kdpipe.models.onnx_model import OnnxModel
from kdpipe.report import metrics
from kdpipe.training.inference import eager, store_outputs
from kdpipe.training.machine import Machine


def export(job: Job) -> Json:
    Machine.of(job)
    network, val = load(job, "student"), Images(job.inputs["frames"], "val")
    logits = store_outputs(job, job.scratch / "torch.npy", eager(network), network, val, "calibrating")
    temperature = metrics.fit_temperature(logits, val.labels) if job.settings["calibrated"] else 1.0
    interface = onnx_file.Interface(job.facts("data")["classes"], **job.settings["interface"])
    try:
        # A sum of branches would no longer have low-precision weights.
        content = onnx_file.export(network, interface, temperature, fold=not job.settings["packed"])
        content = packed(content) if job.settings["packed"] else content
        gap = onnx_file.check_parity(content, network, val.pixels(np.resize(val.sample(16), 16)))
    except onnx_file.ExportError as error:
        raise KdpipeError(f"The student cannot become an ONNX file: {error}") from error
    files = {"float": _keep(job, "float", content)}
    if job.settings["fp16"]:
        files["fp16"] = _keep(job, "fp16", onnx_file.to_fp16(content))
    return {
        "files": files,
        "temperature": temperature,
        "parity_gap": gap,
        "model": network.blueprint.model,
        "packed": job.settings["packed"],
    }


def _keep(job: Job, precision: str, content: bytes) -> Json:
    """Saves a finished file, and scores it."""
    (job.out / f"{precision}.onnx").write_bytes(content)
    logits: dict[str, Array] = {}
    for split in ("val", "test"):
        frames, path = Images(job.inputs["frames"], split), job.out / f"{precision}-{split}.npy"
        logits[split] = file_logits(content, frames, path, job, f"scoring {precision}")
    if not all(np.isfinite(values).all() for values in logits.values()):
        raise KdpipeError(f"The {precision} file gives NaN or infinite outputs.")
    architecture = predict.Classifier(content).metadata["architecture"]
    return {
        "size_mb": len(content) / 1e6,
        "architecture": architecture,
        "val": metrics.quick_scores(logits["val"], Images(job.inputs["frames"], "val").labels),
        **metrics.scores(logits["test"], frames.labels),
    }


def quantize(job: Job) -> Json:
    Machine.of(job)
    content, facts = Search(job).run()
    if content is None and job.settings["required"]:
        raise KdpipeError(f"The student cannot be quantised: {facts['error']}")
    return facts | {"files": {"int8": _keep(job, "int8", content)} if content else {}}


def latency(job: Job) -> Json:
    quiet = any(_a_core_is_free() for _ in range(10))
    files = [path for name in ("export", "quantize") if name in job.inputs for path in job.inputs[name].glob("*.onnx")]
    facts = predict.benchmark(sorted(files)) | {"quiet": quiet}
    torch.set_num_threads(1)
    try:
        calls = [_one_call(load(job, name)) for name in job.inputs if name.startswith("teacher")]
    except onnx_file.ExportError as error:
        return facts | {"notes": [f"The teacher was not timed: {error}"]}
    return facts | ({"teacher": predict.time_calls(lambda: [call() for call in calls])} if calls else {})


def _one_call(teacher: Network) -> Callable[[], object]:
    image = teacher.example(1)
    if isinstance(teacher.body, OnnxModel):
        return lambda: teacher.body(image)
    with onnx_file.runtime_errors():
        session = predict.open_session(onnx_file.trace(folded(teacher), image, ["logits"], any_batch=False), 1)
    feed = {"image": image.numpy()}
    return lambda: session.run(None, feed)


def _a_core_is_free() -> bool:
    return bool(min(psutil.cpu_percent(0.15, percpu=True)) < 50)
