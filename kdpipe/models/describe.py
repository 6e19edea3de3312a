"""Settles a model's blueprint before any training, and measures what running it costs."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from kdpipe.errors import InputError
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.models import published, weights
from kdpipe.models.build import build
from kdpipe.models.network import Blueprint, Network
from kdpipe.models.onnx_model import OnnxModel, are_probabilities
from kdpipe.specs.catalog import is_published, model_kind


class _UnsuitedInputError(InputError):
    """Says less than any other error, since it may only mean that the wrong input was tried."""


def settle(role: str, wish: Json, job: Job) -> tuple[Network, Json]:
    """The untrained network that `wish` asks for, and facts about it."""
    kind = model_kind(wish["model"])
    facts: Json = {"licence": None, "labels": None, "prepared": False}
    size, mean, std = wish["size"] or wish["usual_size"], wish["data_mean"], wish["data_std"]
    channels = [wish["channels"], 4 - wish["channels"]]
    if is_published(wish["model"]):
        about = published.describe(wish["model"])
        if wish["pretrained"] and about.licence is None:
            raise InputError(f"{role}: {wish['model']} has no pretrained weights. Set {role}.pretrained to false.")
        facts["licence"] = about.licence if wish["pretrained"] else None
        mean, std, channels = about.mean, about.std, [3, 1]
        if not wish["size"] and wish["weights"]:
            size = about.size
    if wish["weights"] and (saved := weights.read_preparation(job.file(wish["weights"]))):
        size, mean, std = wish["size"] or saved["size"], saved["mean"], saved["std"]
        facts["prepared"] = True
    if not (mean or wish["mean"]):
        raise InputError(
            f"{role}: without images, nothing shows how its input is normalised. Give {role}.mean and {role}.std, "
            "on a scale of 0 to 1. For pixels that are only divided by 255, they are 0 and 1."
        )
    blueprint = Blueprint(
        wish["model"], wish["classes"], channels[0], size, wish["mean"] or mean, wish["std"] or std, wish["imports"]
    )
    if kind == "onnx":
        blueprint, facts["labels"] = _from_onnx(blueprint, wish, job)
        channels = [blueprint.channels]
    errors = []
    # Neither a user's code nor their weights say whether they take grey or colour, or bear channels last.
    for count, channels_last in itertools.product(channels, (True, False) if kind == "source" else (True,)):
        try:
            network = _working(role, replace(blueprint, channels=count, channels_last=channels_last), wish, job)
        except InputError as error:
            errors.append(error)
        else:
            return network, facts | _cost(network)
    raise min(errors, key=lambda error: isinstance(error, _UnsuitedInputError))


def _from_onnx(blueprint: Blueprint, wish: Json, job: Job) -> tuple[Blueprint, list[str] | None]:
    model = build(blueprint, job).body
    assert isinstance(model, OnnxModel)
    size = [own or usual for own, usual in zip(model.size, blueprint.size, strict=True)]
    blueprint = replace(blueprint, channels=model.channels or 3, size=size)
    if (model.bytes or model.labels) and not wish["mean"]:  # it takes plain pixels
        blueprint = replace(blueprint, mean=[0.0], std=[1 / 255])
    outputs = model(torch.zeros(1, blueprint.channels, *size)).shape[1]
    return replace(blueprint, classes=blueprint.classes if wish["named"] else outputs), model.labels


def _working(role: str, blueprint: Blueprint, wish: Json, job: Job) -> Network:
    network = build(blueprint, job)
    if wish["weights"]:
        path = job.file(wish["weights"])
        state = weights.matched(weights.read_state(path), network.body)
        own = network.body.state_dict()
        other = [state[key] for key in own if key in state and state[key].shape != own[key].shape]
        if other and other[-1].ndim and not wish["named"]:  # perhaps only the number of classes differs
            network = build(replace(blueprint, classes=len(other[-1])), job)
        weights.load_strictly(network.body, state, str(path))
    expected = (2, network.blueprint.classes)
    try:
        with torch.no_grad():
            logits = network.use_channels_last().eval()(
                network.example(2).contiguous(memory_format=torch.channels_last)
            )
    except (RuntimeError, AssertionError, ValueError, TypeError, AttributeError, NameError) as error:
        height, width = blueprint.size
        raise _UnsuitedInputError(
            f"The {role} cannot take {height} x {width} images; try another image_size. ({error})"
        ) from None
    if not isinstance(logits, Tensor) or logits.shape != expected:
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The {role} must return logits of shape {list(expected)} for two images, not {found}.")
    if are_probabilities(logits):
        raise InputError(f"The {role} returns probabilities. Remove its final softmax, so that it returns logits.")
    return network


def _cost(network: Network) -> Json:
    with FlopCounterMode(display=False) as counter:
        network(network.example(1))
    by_operation = counter.get_flop_counts().get("Global", {})
    flops = counter.get_total_flops()
    if isinstance(network.body, OnnxModel):  # its operations are hidden, so assume a ResNet-50's for each pixel
        flops = 160_000 * network.size[0] * network.size[1]
    head = network.head()
    return {
        "flops": max(flops, 1),
        "convolutional": 2 * sum(n for op, n in by_operation.items() if "convolution" in str(op)) > flops,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "has_head": head is not None,
        "width": head.in_features if head else network.blueprint.classes,
    }
