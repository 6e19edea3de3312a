"""Builds a network from its blueprint, and saves and loads it in a stage's folder."""

import json
import random
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import safetensors.torch
import torch
from torch import nn

from kdpipe.facts.models import Blueprint
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Job
from kdpipe.models.network import Network
from kdpipe.models.weights import PREPARATION, serialise
from kdpipe.record import Built, to_json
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
    network = Network(resolve_name(f"kdpipe.{kind.build}")(blueprint, job, pretrained), blueprint)
    if pretrained and not kind.teacher_source and (head := network.head()):
        # A random head's first gradients would scramble the pretrained features.
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
    return network


def save(network: Network, folder: Path) -> None:
    fields = to_json(network.blueprint)
    preparation = {key: fields[key] for key in ("size", "mean", "std", "bgr", "single_head") if key in fields}
    (folder / WEIGHTS).write_bytes(serialise(network.body.state_dict(), {PREPARATION: json.dumps(preparation)}))


def load(stage: Built[NetworkFacts], job: Job) -> Network:
    """The network that a stage saved, in evaluation mode."""
    network = build(stage.facts.blueprint, job)
    network.body.load_state_dict(safetensors.torch.load_file(stage.folder / WEIGHTS))
    return network.eval()
