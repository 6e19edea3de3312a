"""Quick stages that settle, before any training, whatever needs torch or a stopwatch."""

import time
from dataclasses import asdict

import numpy as np
import torch

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN
from kdpipe.device.predict import Classifier, hardware
from kdpipe.errors import InputError
from kdpipe.export import bundle, onnx_file, quantizer
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Teaching
from kdpipe.methods.labels import Labels
from kdpipe.models import layers
from kdpipe.models.build import build
from kdpipe.models.describe import settle
from kdpipe.models.network import Blueprint, Network
from kdpipe.training import evidence
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine, detect
from kdpipe.training.optimizer import Schedule


def machine(job: Job) -> Json:
    return detect()


def models(job: Job) -> Json:
    settings, networks = job.settings, {}
    facts: Json = {}
    for role in ("student", "teacher"):
        if settings[role]:
            networks[role], about = settle(role, settings[role], job)
            facts[role] = about | {"blueprint": asdict(networks[role].blueprint)}
    pairs = []
    if init := settings["init"]:
        names = init["teacher_layers"], init["student_layers"]
        pairs = layers.pair(networks["teacher"], networks["student"], init["method"], *names)
    _trial_export(networks["student"], settings)
    for role, network in networks.items():
        facts[role]["seconds"] = _seconds_an_image(network, Machine.of(job).for_cost(facts[role]["flops"]))
    return facts | {"pairs": [[asdict(layer) for layer in pair] for pair in pairs]}


def _interface(settings: Json) -> onnx_file.Interface:
    return onnx_file.Interface([str(n) for n in range(settings["classes"])], **settings["interface"])


def _trial_export(student: Network, settings: Json) -> bytes:
    interface = _interface(settings)
    frames = np.random.default_rng(0).integers(0, 256, (3, *student.size, interface.channels), np.uint8)
    try:
        content = onnx_file.export(student, interface)
        onnx_file.check_parity(content, student, frames)
    except onnx_file.ExportError as error:
        raise InputError(f"The student cannot become an ONNX file: {error}") from error
    return content


def _seconds_an_image(network: Network, machine: Machine) -> float:
    """A forward pass, for the plan's estimates."""
    images = machine.place(network).example(int(np.clip(200_000 // np.prod(network.size), 2, 64)))
    times = []
    for _ in range(3):
        started = time.perf_counter()
        with torch.no_grad(), machine.autocast():
            network(images.contiguous(memory_format=torch.channels_last)).cpu()
        times.append(time.perf_counter() - started)
    return min(times) / len(images)


def budget(job: Job) -> Json:
    """Exports and times each candidate student, untrained. The files stay, to be timed on a device too."""
    wishes = job.settings["candidates"]

    def measure(number: int, wish: Json) -> Json:
        network, _ = settle("student", wish, job)
        files = {"float": onnx_file.export(network, _interface(job.settings))}
        if job.settings["other_precision"] == "fp16":
            files["fp16"] = onnx_file.to_fp16(files["float"])
        elif job.settings["other_precision"]:
            model = Classifier(files["float"])
            simple, feeds = quantizer.simplified(files["float"], job.scratch), [model.feed(model.synthetic_frames(1))]
            files["int8"] = quantizer.for_delivery(simple, feeds, quantizer.Recipe(), job.scratch)
        measured = {}
        for precision, content in files.items():
            (job.out / f"candidate-{number:02}-{precision}.onnx").write_bytes(content)
            measured[precision] = {"size_mb": len(content) / 1e6, **Classifier(content, threads=1).latency(0.3)}
        return {"model": wish["model"], "size": wish["size"], "files": measured}

    candidates = []
    for number, wish in enumerate(wishes):
        job.progress("timing candidates", number, len(wishes))
        candidates.append(job.once(f"candidate-{number}", lambda: measure(number, wish)))  # noqa: B023
    bundle.copy_script(job.out)
    return {"hardware": hardware(), "candidates": candidates}


def augment(job: Job) -> Json:
    settings, train = job.settings, Images(job.inputs["data"], "train")
    machine, schedule = Machine.of(job).for_cost(settings["flops"]), Schedule(**settings["schedule"])
    network = build(Blueprint(**settings["blueprint"]), job, settings["pretrained"])
    if settings["pretrained"]:
        layers.freeze_stem(network)
    feed = Feed(train, PLAIN, schedule.batch_size, 0, machine.device, rows=train.sample(settings["images"]))
    Trainer(Labels(network, Teaching(), {"smoothing": 0.0}), feed, schedule, machine, job).run()
    return evidence.weigh(network, Images(job.inputs["data"], "val"))
