"""Builds a network from its blueprint, and saves and loads it in a stage's folder."""

import contextlib
import importlib
import random
import sys
import traceback
import types
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from kdpipe.errors import InputError, KdpipeError
from kdpipe.files import read_json
from kdpipe.job import Job
from kdpipe.models import builtin, published
from kdpipe.models.network import Blueprint, Network
from kdpipe.models.onnx_model import OnnxModel
from kdpipe.models.weights import serialise
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.user_code import imports_digest, local_imports

WEIGHTS = "model.safetensors"


def seed_everything(seed: int, gpus: bool = True) -> None:
    """A user's model may draw from any of the global generators."""
    (torch if gpus else torch.default_generator).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def build(blueprint: Blueprint, job: Job, pretrained: bool = False, seed: int = 0) -> Network:
    seed_everything(seed)
    kind = model_kind(blueprint.model)
    body: nn.Module
    if kind == "builtin":
        body = builtin.build(blueprint.model, blueprint.channels, blueprint.classes, blueprint.size)
    elif kind == "source":
        digest, _, factory = blueprint.model.partition(".py:")
        if imports_digest(path := job.file(digest)) != blueprint.imports:
            raise KdpipeError(f"A module that {path} imports changed during the run.")
        body = _from_source(path, factory, blueprint.classes)
    elif kind == "onnx":
        body = OnnxModel(job.file(blueprint.model.removesuffix(".onnx")).read_bytes())
    else:
        body = published.build(blueprint, pretrained)
    network = Network(body, blueprint)
    if pretrained and (head := network.head()):
        # A random head's first gradients would scramble the pretrained features.
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
    return network


def save(network: Network, folder: Path) -> None:
    (folder / WEIGHTS).write_bytes(serialise(network.body.state_dict()))


def load(job: Job, name: str) -> Network:
    """The network that the input `name` saved, in evaluation mode."""
    folder = job.inputs[name]
    network = build(Blueprint(**read_json(folder / "facts.json")["blueprint"]), job)
    network.body.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    return network.eval()


def _from_source(path: Path, factory: str, classes: int) -> nn.Module:
    module = sys.modules["kdpipe_user_model"] = types.ModuleType("kdpipe_user_model")
    module.__file__ = str(path)
    # Bytecode files are matched by size and whole seconds, so they could hide a quick edit.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    imported = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
        if not callable(getattr(module, factory, None)):
            raise InputError(f'{path} has no function or class "{factory}".')
        model = getattr(module, factory)(num_classes=classes)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{path}{where}: {factory}(num_classes={classes}) raised {error!r}.") from error
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        with contextlib.suppress(ValueError):
            sys.path.remove(str(path.parent))
        local = set(map(str, local_imports(path)))
        for name in sys.modules.keys() - imported:  # the next build must see their edits
            if getattr(sys.modules[name], "__file__", None) in local:
                del sys.modules[name]
    if not isinstance(model, nn.Module):
        raise InputError(f"{path}: {factory} returned {type(model).__name__}, not a torch.nn.Module.")
    return model
