"""Checkpoints: safetensors files whose names carry their checksums. The last two are kept."""

import hashlib
import json
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from kdpipe.files import Json, file_digest, write_atomically
from kdpipe.models.weights import State, serialise


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"), reverse=True)


def save(folder: Path, step: int, parts: dict[str, State], notes: Json) -> None:
    tensors = {f"{part}/{key}": value for part, state in parts.items() for key, value in state.items()}
    content = serialise(tensors, {"notes": json.dumps(notes)})
    write_atomically(folder / f"step-{step:010}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors", content)
    for old in _newest_first(folder)[2:]:
        old.unlink()


def load(folder: Path) -> tuple[dict[str, State], Json] | None:
    """The newest sound checkpoint."""
    for path in _newest_first(folder):
        if not path.stem.endswith(file_digest(path)[:16]):
            print(f"{path.name} is damaged; trying the one before it")
            path.unlink()
            continue
        parts: dict[str, State] = {}
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dict
                part, _, key = name.partition("/")
                parts.setdefault(part, {})[key] = file.get_tensor(name).clone()
            return parts, json.loads(file.metadata()["notes"])
    return None


def optimizer_state(optimizer: torch.optim.Optimizer) -> State:
    state = optimizer.state_dict()["state"]
    return {f"{index}.{name}": value for index, values in state.items() for name, value in values.items()}


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: State) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for key, value in saved.items():
        index, _, name = key.partition(".")
        parameter = parameters[int(index)]
        # Fused optimisers walk raw memory, so the state must be laid out as its parameter is.
        like = (
            torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value.to(parameter.device)
        )
        optimizer.state[parameter][name] = like
