"""Reads every tensor of a checkpoint as training scripts save them, and never by running a pickle."""

import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kdpipe.errors import InputError, some

# Files from before torch 1.6 cannot be asked which names they use.
_USUAL_GLOBALS = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "collections.defaultdict"),
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    """By dotted path, through any nesting."""
    skipped: list[str]
    """The entries that are pickled objects with tensors inside."""


class _StandIn(list[object]):
    """Takes the place of a pickled object or function, and does nothing but hold what it is given."""

    def __init__(self, *arguments: object) -> None:
        self.extend(arguments)

    def __setstate__(self, state: object) -> None:
        self.append(state)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _MappingStandIn:
    """torch sets items on plain mappings only."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read(path: Path) -> Checkpoint:
    refusal = InputError(
        f"{path} holds more than tensors, or is no weights file. kdpipe never runs a pickle. Save the weights "
        "alone: torch.save(model.state_dict(), path)."
    )
    try:
        saved = safetensors.torch.load_file(path) if is_safetensors(path) else _unpickled(path)
    except pickle.UnpicklingError:
        raise refusal from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{path} cannot be read as a state dict: {str(error).split('. ')[0]}.") from None
    tensors, skipped = dict[str, Tensor](), list[str]()
    for keys, tensor, pickled in _walk(saved, (), False, set()):
        if pickled:
            skipped.append(".".join(keys[:1]))
        else:
            tensors[".".join(keys)] = tensor
    if not tensors or not isinstance(saved, Mapping):
        names = f" Its keys are {some(map(str, saved))}." if isinstance(saved, Mapping) else ""
        raise refusal if skipped else InputError(f"{path} holds no state dict.{names}")
    return Checkpoint(path, tensors, list(dict.fromkeys(skipped)))


def _unpickled(path: Path) -> object:
    names = set(_USUAL_GLOBALS)
    with contextlib.suppress(ValueError):
        names.update(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    stand_ins: dict[str, type] = {name: type(name, (_StandIn,), {}) for name in names}
    while True:
        try:
            with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in stand_ins.items()]):
                return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # A name does not show that its class is a mapping, as Lightning's hyperparameters are. The refusal does.
            mapping = next((name for name, stand_in in stand_ins.items() if repr(stand_in) in str(error)), None)
            if mapping is None or stand_ins[mapping] is _MappingStandIn:
                raise
            stand_ins[mapping] = _MappingStandIn


def _walk(
    value: object, keys: tuple[str, ...], pickled: bool, seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Tensor, bool]]:
    """Each tensor with the keys that lead to it, and whether it lies inside a pickled object."""
    if isinstance(value, Tensor):
        yield keys, value, pickled
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(part, (*keys, str(key)), pickled or isinstance(value, _StandIn), seen)
