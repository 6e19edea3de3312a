"""Quick stages that settle, before any training, what only torch can tell of the machine and the spec."""

import json
import time
from dataclasses import asdict

import numpy as np
import torch

from kdpipe.errors import InputError
from kdpipe.export import onnx_file
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Method
from kdpipe.methods.rocket import shared_and_later
from kdpipe.models import halves, layers, user_file
from kdpipe.models.describe import settle
from kdpipe.models.network import Network
from kdpipe.training.machine import Machine, detect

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
    _trial_export(student, onnx_file.Interface.unnamed(student.blueprint.classes, channels | settings["interface"]))
    for role, network in networks.items():
        facts[role]["seconds"] = _seconds_an_image(network, Machine.of(job).for_cost(facts[role]["flops"]))
    return facts | {"pairs": pairs}


def _trial_export(student: Network, interface: onnx_file.Interface) -> None:
    frames = np.random.default_rng(0).integers(0, 256, (3, *student.size, interface.channels), np.uint8)
    try:
        content = onnx_file.export(student, interface)
        onnx_file.check_parity(content, student, frames)
    except onnx_file.ExportError as error:
        raise InputError(f"The student cannot become an ONNX file: {error}") from error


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
