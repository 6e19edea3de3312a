"""Quick stages that settle, before any training, what only torch can tell of the machine and the spec."""

import contextlib
import copy
import itertools
import json
import time
from dataclasses import asdict

import numpy as np
import torch

from kdpipe.data.batch import Batch
from kdpipe.data.views import Views
from kdpipe.errors import InputError
from kdpipe.export import onnx_file
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Method, Teaching
from kdpipe.methods.rocket import shared_and_later
from kdpipe.models import halves, layers, reads, user_file
from kdpipe.models.describe import settle
from kdpipe.models.layers import Layer
from kdpipe.models.network import Network
from kdpipe.models.taps import Outputs
from kdpipe.specs.user_code import Read
from kdpipe.tasks.fitting import method_class
from kdpipe.training.machine import Machine, detect

_USERS_NEEDS = ("nothing", "outputs", "live outputs", "maps")


def machine(job: Job) -> Json:
    return detect()


def method(job: Job) -> Json:
    """What a user's method says of itself."""
    name = job.settings["method"]
    watch = reads.watching(user_file.locate(name, job))
    with watch as read, user_file.opened(name, job.settings["imports"], job) as found:
        if not (isinstance(found, type) and issubclass(found, Method) and found.losses is not Method.losses):
            raise TypeError("it must be a subclass of kdpipe.methods.Method that defines losses")
        if found.needs not in _USERS_NEEDS:
            raise ValueError(f"needs must be one of {_USERS_NEEDS}")
        settings = json.loads(json.dumps(found.settings))
        facts = {"needs": found.needs, "settings": settings, "own_updates": found.updates is not Method.updates}
    return facts | {"reads": [(name, read)]}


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
                wish |= {"mean": its.mean, "std": its.std, "bgr": its.bgr}
        networks[role], about = settle(role, wish, job)
        facts[role] = about | {"blueprint": networks[role].blueprint.to_json()}
    student = networks["student"]
    paired = {
        block: layers.pair(networks["teacher"], student, block, wish) for block, wish in settings["pairing"].items()
    }
    read = [(settings[role]["model"], facts[role].pop("reads")) for role in networks]
    width = sum(facts[role]["width"] for role in networks if role.startswith("teacher")) or facts["student"]["width"]
    for part in settings.get("user_methods", []):
        read.append((part["method"], _trial_step(job, part, student, width, paired.get("distill", []))))
    if settings["cuts"]:
        halves.cut(student, shared_and_later(student)[0].name)
    channels = {"channels": networks.get("teacher", student).blueprint.channels}
    _trial_export(student, onnx_file.Interface.unnamed(student.blueprint.classes, channels | settings["interface"]))
    for role, network in networks.items():
        facts[role]["seconds"] = _seconds_an_image(network, Machine.of(job).for_cost(facts[role]["flops"]))
    pairs = {block: [list(map(asdict, pair)) for pair in found] for block, found in paired.items()}
    return facts | {"pairs": pairs, "reads": read}


def _trial_step(job: Job, part: Json, student: Network, width: int, pairs: list[tuple[Layer, Layer]]) -> list[Read]:
    """The files that a user's method opens when it is built and takes a step, with a teacher of noise."""
    rows, classes = np.arange(4), student.blueprint.classes
    pixels = np.zeros((len(rows), *student.size, student.blueprint.channels), np.uint8)
    batch = Batch(rows, 0 * rows, Views(pixels), rows % classes, torch.device("cpu"))
    maps = [torch.rand(len(rows), *layer.shape) for layer, _ in pairs]
    answer = Outputs(torch.rand(len(rows), classes), torch.rand(len(rows), width), maps)
    # If it fails, training will say so, with real inputs.
    with reads.watching(user_file.locate(part["method"], job)) as read, contextlib.suppress(Exception):
        teacher = Teaching(lambda _: answer, width, pairs)
        trial = method_class(part, job)(copy.deepcopy(student), teacher, part["options"]).train()
        for update, progress in itertools.product(trial.updates(), (0.0, 1.0)):
            update.losses(batch, torch.tensor(progress))
    return read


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
