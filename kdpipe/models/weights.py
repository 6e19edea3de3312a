"""Loads state dicts as people save them, strictly, and never by running a pickle."""

import argparse
import contextlib
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from kdpipe.errors import InputError, bullets, some
from kdpipe.files import Json

State = dict[str, Tensor]
PREPARATION = "kdpipe.preparation"
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_PREFIXES = re.compile(r"\A(module\.|_orig_mod\.)+")


def _plain_data() -> list[Any]:
    """Harmless things that training scripts save beside their weights."""
    scalar = np.float64().__reduce__()[0]
    types = [type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8")]
    return [argparse.Namespace, scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *types]


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_preparation(path: Path) -> Json:
    """The `size`, `mean` and `std` that a file from kdpipe's store was trained with."""
    with contextlib.suppress(safetensors.SafetensorError):  # reading the state will say what is wrong
        if _is_safetensors(path):
            with safetensors.safe_open(path, "pt") as file:
                return dict(json.loads((file.metadata() or {}).get(PREPARATION, "{}")))
    return {}


def read_state(path: Path) -> State:
    is_safetensors = _is_safetensors(path)
    try:
        with torch.serialization.safe_globals(_plain_data()):
            saved: Any = (
                safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
            )
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, or is no weights file. kdpipe never runs a pickle. Save the weights "
            "alone: torch.save(model.state_dict(), path)."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{path} cannot be read as a state dict: {str(error).split('. ')[0]}.") from None
    while isinstance(saved, Mapping) and (
        key := next((k for k in _WRAPPERS if isinstance(saved.get(k), Mapping)), None)
    ):
        saved = saved[key]
    if not isinstance(saved, Mapping) or not saved or not all(isinstance(value, Tensor) for value in saved.values()):
        keys = f" Its keys are {some(map(str, saved))}." if isinstance(saved, Mapping) else ""
        raise InputError(f"{path} holds no state dict.{keys}")
    return dict(saved)


def matched(state: State, module: nn.Module) -> State:
    """Without the prefixes that DataParallel, torch.compile or a Lightning module added."""
    own = module.state_dict().keys()
    if state.keys() <= own:
        return state
    state = {_PREFIXES.sub("", key): value for key, value in state.items()}
    inner = {key.partition(".")[2]: value for key, value in state.items()}
    return inner if len(inner) == len(state) and inner.keys() <= own and not state.keys() <= own else state


def mismatches(state: State, module: nn.Module) -> list[str]:
    own = module.state_dict()
    missing = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    unexpected = [key for key in state if key not in own]
    reshaped = [
        f"{key} is {list(state[key].shape)}, not {list(value.shape)}"
        for key, value in own.items()
        if key in state and state[key].shape != value.shape
    ]
    kinds = {"missing": missing, "unexpected": unexpected, "other shapes": reshaped}
    return [f"{kind}: {some(keys, 5)}" for kind, keys in kinds.items() if keys]


def load_strictly(module: nn.Module, state: State, source: str) -> None:
    state = matched(state, module)
    if problems := mismatches(state, module):
        raise InputError(bullets(f"{source} does not fit the model:", problems))
    module.load_state_dict(state, strict=False)


def load_all_but_head(module: nn.Module, state: State) -> None:
    """For the same architecture with another number of classes."""
    own = module.state_dict()
    module.load_state_dict({k: v for k, v in state.items() if k in own and own[k].shape == v.shape}, strict=False)


def serialise(state: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Cloning separates tied weights, which safetensors refuses.
    plain = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    return safetensors.torch.save(plain, metadata)
