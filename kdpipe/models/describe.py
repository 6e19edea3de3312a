"""Settles a model's blueprint before any training, and measures what running it costs."""

import contextlib
import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from kdpipe.errors import InputError, is_out_of_memory, some
from kdpipe.facts.models import Blueprint, ModelFacts, ModelRequest, Variant, varied
from kdpipe.files import file_digest
from kdpipe.job import Job
from kdpipe.models import checkpoint, hub, outputs, published, reads, user_file, weights
from kdpipe.models.build import build
from kdpipe.models.network import Network
from kdpipe.models.onnx_model import OnnxModel, side_files
from kdpipe.specs.catalog import is_published, model_kind
from kdpipe.specs.user_code import Read, digests

_MODEL_ERRORS = (RuntimeError, AssertionError, ValueError, TypeError, AttributeError, NameError)


class _UnsuitedInputError(InputError):
    """Says less than any other error, since it may only mean that the wrong input was tried."""


@dataclass
class _Findings:
    """As in `ModelFacts`."""

    licence: str | None = None
    labels: list[str] | None = None
    prepared: bool = False
    rivals: list[Variant] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reads_text: bool = False


class Settled(NamedTuple):
    network: Network
    facts: ModelFacts
    reads: list[Read]
    published: dict[str, str]
    """The digests of downloaded files, by path."""


def settle(role: str, request: ModelRequest, job: Job) -> Settled:
    """The untrained network that is asked for, and what is found out about it."""
    kind, found, read = model_kind(request.model), _Findings(), list[Read]()
    described = hub.describe(_plain(request), job) if kind.teacher_source == "hub" else None
    with contextlib.ExitStack() as watch:
        if kind.is_code:
            read = watch.enter_context(reads.watching(user_file.locate(request.model, job)))
        asked = _from_hub(request, described, found) if described else _asked_for(role, request, job, found)
        network = _first_working(role, asked, request, job, found, read)
        facts = _measured(network, found)
        if kind.is_code:  # it may open further files when it trains
            with contextlib.suppress(Exception), torch.no_grad():
                network.train()(network.example(2))
    if described:
        return Settled(network.eval(), facts, read, {str(path): file_digest(path) for path in described.watched})
    downloads = published.weight_files(network.blueprint, job, request.last_seen) if request.pretrained else {}
    network.blueprint = replace(network.blueprint, reads=digests(read), published=next(iter(downloads.values()), ""))
    return Settled(network.eval(), replace(facts, blueprint=network.blueprint), read, downloads)


def _first_working(
    role: str, blueprint: Blueprint, request: ModelRequest, job: Job, found: _Findings, read: list[Read]
) -> Network:
    kind = model_kind(request.model)
    channels = [blueprint.channels] if kind.teacher_source else [blueprint.channels, 4 - blueprint.channels]
    if kind.teacher_source == "onnx":
        path = user_file.locate(blueprint.model, job)
        read += [Read.of(file.absolute(), path) for file in side_files(path)]
        blueprint = _from_onnx(OnnxModel(path), blueprint, request, found)
        channels = [blueprint.channels]
    saved = checkpoint.read(job.file(request.weights)) if request.weights else None
    errors = []
    # Neither a user's code nor their weights say whether they take grey or colour, or bear channels last.
    for count, channels_last in itertools.product(channels, (True, False) if kind.is_code else (True,)):
        try:
            tried = replace(blueprint, channels=count, channels_last=channels_last)
            return _working(role, tried, request, saved, job, found)
        except InputError as error:
            errors.append(error)
    raise min(errors, key=lambda error: isinstance(error, _UnsuitedInputError))


def _plain(request: ModelRequest) -> Blueprint:
    return Blueprint(
        request.model,
        request.classes or 0,
        request.channels,
        request.usual_size or [],
        request.usual_mean or [],
        request.usual_std or [],
        request.imports,
        label_kind=request.label_kind,
    )


def _from_hub(request: ModelRequest, model: hub.Description, found: _Findings) -> Blueprint:
    found.licence, found.labels, found.reads_text = model.licence, model.labels, model.reads_text
    if request.has_named_classes and request.classes != len(model.labels or ()):
        raise InputError(
            f"teacher.classes has {request.classes} names, and the model {len(model.labels or ())} classes."
        )
    blueprint = replace(_plain(request), channels=3, bgr=model.bgr, revision=model.revision)
    blueprint = replace(blueprint, classes=len(model.labels) if model.labels else blueprint.classes)
    own = varied(blueprint, Variant(model.mean, model.std, size=model.size))
    return varied(own, Variant(request.mean, request.std, size=request.size))


def _asked_for(role: str, request: ModelRequest, job: Job, found: _Findings) -> Blueprint:
    """From the spec, then the weights file, then the model's library, then the data."""
    blueprint, library = _plain(request), None
    if is_published(request.model):
        library = published.describe(request.model, bool(request.pretrained or request.weights))
        if request.pretrained and library.licence is None:
            raise InputError(f"{role}: {request.model} has no pretrained weights. Set {role}.pretrained to false.")
        found.licence = library.licence if request.pretrained else None
        size, single_head = (
            library.size if request.weights else blueprint.size,
            request.pretrained and library.two_heads,
        )
        blueprint = replace(
            blueprint, mean=library.mean, std=library.std, channels=3, size=size, single_head=single_head
        )
    if request.weights or model_kind(request.model).teacher_source:
        found.licence = "unknown, since they were given as a file"
    if request.weights and (preparation := weights.read_preparation(job.file(request.weights))):
        blueprint, found.prepared = replace(blueprint, **preparation), True
    blueprint = varied(blueprint, Variant(request.mean, request.std, size=request.size))
    blueprint = blueprint if request.bgr is None else replace(blueprint, bgr=request.bgr)
    if not blueprint.mean:
        raise InputError(
            f"{role}: without images, nothing shows how its input is normalised. Give {role}.mean and {role}.std, "
            "on a scale of 0 to 1. For pixels that are only divided by 255, they are 0 and 1."
        )
    if library and library.transforms_input:
        transformed = Variant(*published.with_transform_input(blueprint.mean, blueprint.std))
        # Weights have it on if they descend from the published ones, which the file does not say.
        found.rivals = [Variant(blueprint.mean, blueprint.std), transformed] if request.weights else []
        return blueprint if found.prepared else varied(blueprint, transformed)
    return blueprint


def _from_onnx(model: OnnxModel, blueprint: Blueprint, request: ModelRequest, found: _Findings) -> Blueprint:
    size = [fixed or usual for fixed, usual in zip(model.size, blueprint.size, strict=True)]
    blueprint, found.labels = replace(blueprint, channels=model.channels or 3, size=size), model.labels
    if (model.bytes or model.labels) and not request.mean:  # it takes plain pixels
        blueprint = replace(blueprint, mean=[0.0], std=[1 / 255])
    return blueprint


def _working(
    role: str,
    blueprint: Blueprint,
    request: ModelRequest,
    saved: checkpoint.Checkpoint | None,
    job: Job,
    found: _Findings,
) -> Network:
    notes = []
    try:
        network = build(blueprint, job)
        if saved:
            chosen, expected = weights.find(saved, network.body, request.weights_key), network.body.state_dict()
            state, notes = chosen.state, list(chosen.notes)
            other = [state[key] for key in expected if key in state and state[key].shape != expected[key].shape]
            if other and other[-1].ndim and not request.has_named_classes:  # perhaps only the number of classes differs
                network = build(replace(blueprint, classes=len(other[-1])), job)
            weights.load_strictly(network.body, chosen)
        with torch.no_grad():
            images = network.use_channels_last().eval().example(2).contiguous(memory_format=torch.channels_last)
            result = network.body(network.normalise(images))
    except _MODEL_ERRORS as error:
        if is_out_of_memory(error):
            raise
        height, width = blueprint.size
        raise _UnsuitedInputError(
            f"The {role} cannot take {height} x {width} images; try another image_size. ({error})"
        ) from None
    tensors, is_onnx = outputs.tensors_in(result), isinstance(network.body, OnnxModel)
    name, *others = _output_names(role, network, tensors, request.output) or [""]
    logits = tensors.get(name)
    classes = (
        logits.shape[1]
        if logits is not None and is_onnx and not request.has_named_classes
        else network.blueprint.classes
    )
    if logits is None or logits.shape != (2, classes):
        shape = type(result).__name__ if logits is None else list(logits.shape)
        raise InputError(f"The {role} must return logits of shape {[2, classes]} for two images, not {shape}.")
    if outputs.are_probabilities(logits) and not is_onnx:
        raise InputError(f"The {role} returns probabilities. Remove its final softmax, so that it returns logits.")
    if others and is_onnx:
        found.rivals += [Variant(output=other) for other in others if tensors[other].shape == logits.shape]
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


def _measured(network: Network, found: _Findings) -> ModelFacts:
    with FlopCounterMode(display=False) as counter:
        network(network.example(1))
    by_operation = counter.get_flop_counts().get("Global", {})
    flops = counter.get_total_flops()
    if isinstance(network.body, OnnxModel):  # its operations are hidden, so assume a ResNet-50's for each pixel
        flops = 160_000 * network.size[0] * network.size[1]
    head = network.head()
    return ModelFacts(
        **vars(found),
        blueprint=network.blueprint,
        flops=max(flops, 1),
        convolutional=2 * sum(n for op, n in by_operation.items() if "convolution" in str(op)) > flops,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        has_head=head is not None,
        width=head.in_features if head else network.blueprint.classes,
    )
