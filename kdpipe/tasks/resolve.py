"""Quick stages that settle, before any training, whatever needs torch or a stopwatch."""

import json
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
from kdpipe.methods.base import Method, Teaching
from kdpipe.methods.labels import Labels
from kdpipe.methods.rocket import shared_and_later
from kdpipe.models import halves, layers, user_file
from kdpipe.models.build import build
from kdpipe.models.describe import settle
from kdpipe.models.network import Blueprint, Network
from kdpipe.training import evidence
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine, detect
from kdpipe.training.optimizer import Schedule

_USERS_NEEDS = ("nothing", "outputs", "live outputs", "maps")


def machine(job: Job) -> Json:
    return detect()


def method(job: Job) -> Json:
    """What a user's method says of itself."""
    with user_file.opened(job.settings["method"], job.settings["imports"], job) as found:
        if not (isinstance(found, type) and issubclass(found, Method) and found.losses is not Method.losses):
            raise TypeError("it must be a subclass of kdpipe.methods.Method that defines losses")
        if found.needs not in _USERS_NEEDS:
            raise ValueError(f"needs must be one of {_USERS_NEEDS}")
        settings = json.loads(json.dumps(found.settings))
        return {"needs": found.needs, "settings": settings, "own_updates": found.updates is not Method.updates}


def models(job: Job) -> Json:
    settings, networks = job.settings, dict[str, Network]()
    facts: Json = {}
    for role in settings["roles"]:
        wish = settings[role]
        if wish["like_teacher"]:
            its = networks["teacher"].blueprint
            wish = wish | {"size": wish["size"] or its.size, "classes": wish["classes"] or its.classes}
            wish |= {"channels": its.channels, "data_mean": its.mean, "data_std": its.std}
            if not wish["pretrained"]:  # it may take the teacher's weights
                wish |= {"mean": its.mean, "std": its.std}
        networks[role], about = settle(role, wish, job)
        facts[role] = about | {"blueprint": asdict(networks[role].blueprint)}
    student = networks["student"]
    pairs = {
        block: [list(map(asdict, pair)) for pair in layers.pair(networks["teacher"], student, block, wish)]
        for block, wish in settings["pairing"].items()
    }
    if settings["cuts"]:
        halves.cut(student, shared_and_later(student)[0].name)
    channels = {"channels": networks.get("teacher", student).blueprint.channels}
    _trial_export(student, {"classes": student.blueprint.classes, "interface": channels | settings["interface"]})
    for role, network in networks.items():
        facts[role]["seconds"] = _seconds_an_image(network, Machine.of(job).for_cost(facts[role]["flops"]))
    return facts | {"pairs": pairs}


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
