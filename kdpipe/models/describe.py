"""Settles a model's blueprint before any training, and measures what running it costs."""

import contextlib
import itertools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from kdpipe.errors import InputError, some
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.models import checkpoint, outputs, published, reads, user_file, weights
from kdpipe.models.build import build
from kdpipe.models.network import Blueprint, Network
from kdpipe.models.onnx_model import OnnxModel, side_files
from kdpipe.specs.catalog import is_published, model_kind
from kdpipe.specs.user_code import Read, digests

_MODEL_ERRORS = (RuntimeError, AssertionError, ValueError, TypeError, AttributeError, NameError)


class _UnsuitedInputError(InputError):
    """Says less than any other error, since it may only mean that the wrong input was tried."""


@dataclass
class _Findings:
    licence: str | None = None
    labels: list[str] | None = None
    prepared: bool = False
    """Whether the weights file says how its input is prepared."""
    rivals: list[Json] = field(default_factory=list)
    """Changes to the blueprint that may be right instead, for validation images to decide."""
    reads: list[Read] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def settle(role: str, wish: Json, job: Job) -> tuple[Network, Json]:
    """The untrained network that `wish` asks for, and facts about it."""
    kind, found = model_kind(wish["model"]), _Findings()
    with contextlib.ExitStack() as watch:
        if kind == "source":
            found.reads = watch.enter_context(reads.watching(user_file.locate(wish["model"], job)))
        network = _first_working(role, wish, job, found)
        cost = _cost(network)
        if kind == "source":  # it may open further files when it trains
            with contextlib.suppress(Exception), torch.no_grad():
                network.train()(network.example(2))
    network.blueprint = replace(network.blueprint, reads=digests(found.reads))
    return network.eval(), vars(found) | cost


def _first_working(role: str, wish: Json, job: Job, found: _Findings) -> Network:
    kind, blueprint = model_kind(wish["model"]), _asked_for(role, wish, job, found)
    channels = [blueprint.channels, 4 - blueprint.channels]
    if kind == "onnx":
        blueprint = _from_onnx(blueprint, wish, job, found)
        channels = [blueprint.channels]
    saved = checkpoint.read(job.file(wish["weights"])) if wish["weights"] else None
    errors = []
    # Neither a user's code nor their weights say whether they take grey or colour, or bear channels last.
    for count, channels_last in itertools.product(channels, (True, False) if kind == "source" else (True,)):
        try:
            tried = replace(blueprint, channels=count, channels_last=channels_last)
            return _working(role, tried, wish, saved, job, found)
        except InputError as error:
            errors.append(error)
    raise min(errors, key=lambda error: isinstance(error, _UnsuitedInputError))


def _asked_for(role: str, wish: Json, job: Job, found: _Findings) -> Blueprint:
    """From the spec, then the weights file, then the model's library, then the data."""
    fields: Json = {"size": wish["usual_size"], "mean": wish["data_mean"], "std": wish["data_std"]}
    fields["channels"], library = wish["channels"], None
    if is_published(wish["model"]):
        library = published.describe(wish["model"], bool(wish["pretrained"] or wish["weights"]))
        if wish["pretrained"] and library.licence is None:
            raise InputError(f"{role}: {wish['model']} has no pretrained weights. Set {role}.pretrained to false.")
        found.licence = library.licence if wish["pretrained"] else None
        fields |= {"mean": library.mean, "std": library.std, "channels": 3}
        fields |= {"size": library.size} if wish["weights"] else {}
        fields["single_head"] = bool(wish["pretrained"]) and library.two_heads
    if wish["weights"] or model_kind(wish["model"]) == "onnx":
        found.licence = "unknown, since they were given as a file"
    if wish["weights"] and (preparation := weights.read_preparation(job.file(wish["weights"]))):
        fields |= preparation
        found.prepared = True
    fields |= {key: wish[key] for key in ("size", "mean", "std", "bgr") if wish.get(key) is not None}
    if not fields["mean"]:
        raise InputError(
            f"{role}: without images, nothing shows how its input is normalised. Give {role}.mean and {role}.std, "
            "on a scale of 0 to 1. For pixels that are only divided by 255, they are 0 and 1."
        )
    if library and library.transforms_input:
        plain = {"mean": fields["mean"], "std": fields["std"]}
        transformed = dict(zip(plain, published.with_transform_input(**plain), strict=True))
        fields |= plain if found.prepared else transformed
        # Weights have it on if they descend from the published ones, which the file does not say.
        found.rivals = [plain, transformed] if wish["weights"] else []
    return Blueprint(wish["model"], wish["classes"], imports=wish["imports"], **fields)


def _from_onnx(blueprint: Blueprint, wish: Json, job: Job, found: _Findings) -> Blueprint:
    path = user_file.locate(blueprint.model, job)
    found.reads = [Read.of(file.absolute(), path) for file in side_files(path)]
    model = OnnxModel(path)
    size = [fixed or usual for fixed, usual in zip(model.size, blueprint.size, strict=True)]
    blueprint, found.labels = replace(blueprint, channels=model.channels or 3, size=size), model.labels
    if (model.bytes or model.labels) and not wish["mean"]:  # it takes plain pixels
        blueprint = replace(blueprint, mean=[0.0], std=[1 / 255])
    return blueprint


def _working(
    role: str, blueprint: Blueprint, wish: Json, saved: checkpoint.Checkpoint | None, job: Job, found: _Findings
) -> Network:
    notes = []
    try:
        network = build(blueprint, job)
        if saved:
            chosen, expected = weights.find(saved, network.body, wish.get("weights_key")), network.body.state_dict()
            state, notes = chosen.state, list(chosen.notes)
            other = [state[key] for key in expected if key in state and state[key].shape != expected[key].shape]
            if other and other[-1].ndim and not wish["named"]:  # perhaps only the number of classes differs
                network = build(replace(blueprint, classes=len(other[-1])), job)
            weights.load_strictly(network.body, chosen)
        with torch.no_grad():
            images = network.use_channels_last().eval().example(2).contiguous(memory_format=torch.channels_last)
            result = network.body(network.normalise(images))
    except _MODEL_ERRORS as error:
        height, width = blueprint.size
        raise _UnsuitedInputError(
            f"The {role} cannot take {height} x {width} images; try another image_size. ({error})"
        ) from None
    tensors, is_onnx = outputs.tensors_in(result), isinstance(network.body, OnnxModel)
    name, *others = _output_names(role, network, tensors, wish.get("output")) or [""]
    logits = tensors.get(name)
    classes = logits.shape[1] if logits is not None and is_onnx and not wish["named"] else network.blueprint.classes
    if logits is None or logits.shape != (2, classes):
        shape = type(result).__name__ if logits is None else list(logits.shape)
        raise InputError(f"The {role} must return logits of shape {[2, classes]} for two images, not {shape}.")
    if outputs.are_probabilities(logits) and not is_onnx:
        raise InputError(f"The {role} returns probabilities. Remove its final softmax, so that it returns logits.")
    if others and is_onnx:
        found.rivals += [{"output": other} for other in others if tensors[other].shape == logits.shape]
    elif others:
        advice = " If not, set teacher.output." if role.startswith("teacher") else ""
        notes.append(f'Of the {role}\'s outputs {some([name, *others])}, "{name}" is taken for the logits.{advice}')
    network.blueprint, found.notes = replace(network.blueprint, classes=classes, output=name), notes
    return network


def _output_names(role: str, network: Network, tensors: dict[str, Tensor], asked: str | int | None) -> list[str]:
    """Those that could be the logits, the likeliest first."""
    names = network.body.output_names if isinstance(network.body, OnnxModel) else list(tensors)
    if asked is not None and len(names) > 1:
        name = dict(enumerate(names)).get(asked, "") if isinstance(asked, int) else asked
        if name not in tensors:
            raise InputError(f'{role}.output: the model has no scores in "{asked}". Choose from {some(tensors)}.')
        return [name]
    names = outputs.likeliest(tensors, network.blueprint.classes)
    if len(names) < 2 or isinstance(network.body, OnnxModel):
        return names
    raw = [name for name in names if tensors[name].ndim == 2 and not outputs.are_probabilities(tensors[name])] or names
    return [name for name in raw if Network(network.body, replace(network.blueprint, output=name)).head_name()] or raw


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
