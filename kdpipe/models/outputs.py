"""Finds the logits among the tensors that a forward pass returns."""

import dataclasses
import re
from collections.abc import Mapping

import torch
from torch import Tensor

_LOGITS, _NOT_LOGITS = re.compile(r"(?i)logit"), re.compile(r"(?i)aux|feat|emb|hidden|pool|pre_?logit|repr")


def are_probabilities(outputs: Tensor, tolerance: float = 1e-4) -> bool:
    return bool(outputs.min() >= 0) and torch.allclose(outputs.sum(1), torch.ones(()), atol=tolerance)


def tensors_in(result: object, name: str = "") -> dict[str, Tensor]:
    """By dotted name, through tuples, mappings and dataclasses. A plain tuple's parts are numbered from 0."""
    if isinstance(result, Tensor):
        return {name: result}
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, tuple | list):
        result = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    found: dict[str, Tensor] = {}
    for key, part in result.items() if isinstance(result, Mapping) else ():
        found |= tensors_in(part, f"{name}.{key}" if name else str(key))
    return found


def likeliest(tensors: Mapping[str, Tensor], classes: int) -> list[str]:
    """The names that are most likely the logits', judging by shape and then by name. All are equally likely."""

    def rank(name: str) -> tuple[bool, ...]:
        tensor = tensors[name]
        scores = tensor.ndim == 2 and tensor.is_floating_point()
        return (
            scores,
            scores and bool(tensor.shape[1] == classes),
            not _NOT_LOGITS.search(name),
            bool(_LOGITS.search(name)),
        )

    best = max(map(rank, tensors), default=None)
    return [name for name in tensors if rank(name) == best]


def logits_in(result: object, name: str, classes: int) -> Tensor:
    """`name` may be absent, since many models return other things in training than in evaluation."""
    if not (tensors := tensors_in(result)):
        raise TypeError(f"it returns {type(result).__name__}, which holds no tensor")
    return tensors[name if name in tensors else likeliest(tensors, classes)[0]]
