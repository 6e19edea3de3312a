"""Builds a network from its blueprint, and saves and loads it in a stage's folder."""

import json
import random
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from kdpipe.files import read_json
from kdpipe.job import Job
from kdpipe.models import builtin, published, user_file
from kdpipe.models.network import Blueprint, Network
from kdpipe.models.onnx_model import OnnxModel
from kdpipe.models.weights import PREPARATION, serialise
from kdpipe.specs import catalog

WEIGHTS = "model.safetensors"


def seed_everything(seed: int, device: str = "cpu") -> None:
    """A user's model may draw from any of the global generators."""
    torch.default_generator.manual_seed(seed)
    if device != "cpu":
        getattr(torch, device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def build(blueprint: Blueprint, job: Job, pretrained: bool = False, seed: int = 0) -> Network:
    seed_everything(seed)
    kind = catalog.model_kind(blueprint.model)
    body: nn.Module
    if shape := catalog.builtin(blueprint.model):
        body = builtin.FAMILIES[shape.family](shape, blueprint.channels, blueprint.classes, blueprint.size)
    elif kind == "source":
        body = _from_source(blueprint, job)
    elif kind == "onnx":
        body = OnnxModel(user_file.locate(blueprint.model, job, blueprint.reads))
    else:
        body = published.build(blueprint, pretrained)
    network = Network(body, blueprint)
    if pretrained and (head := network.head()):
        # A random head's first gradients would scramble the pretrained features.
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
    return network


def save(network: Network, folder: Path) -> None:
    fields = network.blueprint.to_json()
    preparation = {key: fields[key] for key in ("size", "mean", "std", "bgr", "single_head") if key in fields}
    (folder / WEIGHTS).write_bytes(serialise(network.body.state_dict(), {PREPARATION: json.dumps(preparation)}))


def load(job: Job, name: str) -> Network:
    """The network that the input `name` saved, in evaluation mode."""
    folder = job.inputs[name]
    network = build(Blueprint(**read_json(folder / "facts.json")["blueprint"]), job)
    network.body.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    return network.eval()


def _from_source(blueprint: Blueprint, job: Job) -> nn.Module:
    with user_file.opened(blueprint.model, blueprint.imports, job, blueprint.reads) as factory:
        model = factory(num_classes=blueprint.classes)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not a torch.nn.Module")
    return model
