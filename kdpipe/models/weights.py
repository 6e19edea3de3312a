"""Finds a network's weights in a checkpoint and loads them strictly. What is left over is named or refused."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from kdpipe.errors import InputError, bullets, some
from kdpipe.files import Json
from kdpipe.models.checkpoint import Checkpoint, is_safetensors

State = dict[str, Tensor]
PREPARATION = "kdpipe.preparation"
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_TRAINING_ONLY = re.compile(rf"aux|criteri|loss|metric|optimi[sz]er|(class|pos)_weight|{_AVERAGED.pattern}", re.I)


@dataclass(frozen=True)
class Weights:
    state: State
    """Under the module's names."""
    source: str
    notes: list[str]


def read_preparation(path: Path) -> Json:
    """The fields of its blueprint that a file from kdpipe's store was trained with."""
    with contextlib.suppress(safetensors.SafetensorError):  # reading the state will say what is wrong
        if is_safetensors(path):
            with safetensors.safe_open(path, "pt") as file:
                return dict(json.loads((file.metadata() or {}).get(PREPARATION, "{}")))
    return {}


def is_training_only(key: str) -> bool:
    """Auxiliary heads, a loss's class weights and the like, judging by the outermost name."""
    return bool(_TRAINING_ONLY.search(key.partition(".")[0]))


def find(checkpoint: Checkpoint, module: nn.Module, key: str | None = None) -> Weights:
    """The part of the checkpoint that fits the module best, or the one that `key` names."""
    expected = module.state_dict()
    wrappers = _WRAPPERS | {"module"}
    if any(len(_unwrapped(state, wrappers)) < len(state) for state in (expected, checkpoint.tensors)):
        wrappers = _WRAPPERS  # here "module" is a layer's name, not DataParallel's
    names = _unwrapped(expected, wrappers)
    tensors = {plain: checkpoint.tensors[name] for plain, name in _unwrapped(checkpoint.tensors, wrappers).items()}
    parts: dict[str, State] = defaultdict(dict)
    for path, tensor in tensors.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", path))):
            if path[start:] in names:
                parts[path[:start]][names[path[start:]]] = tensor
    prefix = _choose(parts, expected, str(checkpoint.path), key and next(iter(_unwrapped([key], wrappers))))
    state, unused = dict(parts[prefix]), Counter[str]()
    copies = tuple(other for other in parts if other != prefix and other and len(parts[other]) == len(state))
    for path, tensor in tensors.items():
        inside, name = path.startswith(prefix), path.removeprefix(prefix)
        if inside and name in names:
            continue
        if inside and not is_training_only(name) and not any(path.startswith(c) for c in copies if c > prefix):
            state[name] = tensor  # perhaps a layer that the model lacks, so loading will refuse it
        else:
            unused[_branch(path, prefix)] += 1
    left = [f"{name} ({count})" for name, count in unused.items()] + [f"{n} (pickled)" for n in checkpoint.skipped]
    taken = f'The weights under "{prefix[:-1]}" in' if prefix else "The model's weights in"
    notes = [f"{taken} {checkpoint.path.name} are used, and not these tensors: {', '.join(left)}."] if left else []
    return Weights(state, str(checkpoint.path), notes)


def _unwrapped(names: Iterable[str], wrappers: set[str]) -> dict[str, str]:
    """Each name, by what is left of it without the parts that torch.compile or DataParallel added."""
    return {".".join(part for part in name.split(".") if part not in wrappers): name for name in names}


def _branch(path: str, prefix: str) -> str:
    """The path as far as its first part that is not the prefix's."""
    parts = path.split(".")
    shared = 0
    while shared < len(parts) - 1 and prefix.startswith(".".join(parts[: shared + 1]) + "."):
        shared += 1
    return ".".join(parts[: shared + 1])


def _choose(parts: dict[str, State], expected: State, source: str, key: str | None) -> str:
    def rank(prefix: str) -> tuple[int, ...]:
        counted = [name for name in parts[prefix] if not name.endswith("num_batches_tracked")]
        fitting = sum(parts[prefix][name].shape == expected[name].shape for name in counted)
        steps = prefix.split(".")[:-1]
        usual = [-_USUAL_KEYS.index(step) for step in steps] if set(steps) <= set(_USUAL_KEYS) else None
        # Averaged weights are the ones that were validated, and timm's own loader prefers them too.
        return len(counted), fitting, len(_AVERAGED.findall(prefix)), usual is not None, *(usual or [])

    prefixes = [prefix for prefix in parts if not key or f".{prefix}".endswith(f".{key}.")]
    if key and not prefixes:
        known = some(f'"{prefix[:-1]}"' for prefix in parts if prefix)
        hint = f" Try {known}." if known else ""
        raise InputError(f'teacher.weights_key: {source} has no weights of this model under "{key}".{hint}')
    best = max(prefixes, key=rank, default="")
    first = parts[best]
    rivals = [
        prefix
        for prefix in prefixes
        if rank(prefix) == rank(best) and not all(n in first and t.equal(first[n]) for n, t in parts[prefix].items())
    ]
    if rivals and best not in rivals and not _missing(first, expected):
        choices = some(f'"{prefix[:-1]}"' for prefix in (best, *rivals))
        raise InputError(f"{source} holds several networks that fit the model: {choices}. Set teacher.weights_key.")
    return best


def _missing(state: State, expected: State) -> list[str]:
    return [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]


def load_strictly(module: nn.Module, weights: Weights) -> None:
    state, expected = weights.state, module.state_dict()
    reshaped = [
        f"{key} is {list(state[key].shape)}, not {list(value.shape)}"
        for key, value in expected.items()
        if key in state and state[key].shape != value.shape
    ]
    unexpected = [key for key in state if key not in expected]
    kinds = {"missing": _missing(state, expected), "unexpected": unexpected, "other shapes": reshaped}
    if problems := [f"{kind}: {some(keys, 5)}" for kind, keys in kinds.items() if keys]:
        raise InputError(bullets(f"{weights.source} does not fit the model:", problems))
    module.load_state_dict(state, strict=False)


def load_all_but_head(module: nn.Module, state: State, classes: int) -> list[str]:
    """For the same architecture with `classes` outputs. Returns what else, besides heads, could not be carried over."""
    expected = module.state_dict()
    fitting = {key: value for key, value in state.items() if key in expected and expected[key].shape == value.shape}
    module.load_state_dict(fitting, strict=False)

    def is_head(key: str) -> bool:
        return key in state and key in expected and expected[key].shape == (classes, *state[key].shape[1:])

    return [key for key in state | expected if key not in fitting and not is_head(key)]


def serialise(state: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Cloning separates tied weights, which safetensors refuses.
    plain = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    return safetensors.torch.save(plain, metadata)
