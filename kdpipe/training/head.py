"""Fits a linear head on stored features, in closed form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from kdpipe.data.folds import NO_FOLD
from kdpipe.job import Array
from kdpipe.labels.single import KIND

_SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
_CHUNK = 4096


class Head(NamedTuple):
    weight: Array
    bias: Array

    def logits(self, features: Array) -> Array:
        return np.asarray(features @ self.weight.T + self.bias)

    def softened(self, temperature: float) -> "Head":
        return Head(*(np.asarray(part / temperature, np.float32) for part in self))


def install(head: Head, layer: nn.Linear) -> None:
    layer.weight.data, layer.bias.data = (torch.from_numpy(part).to(layer.weight.device) for part in head)


def fit_head(views: Sequence[Array], labels: Array, val_features: Array, val_labels: Array, classes: int) -> Head:
    """The shrinkage, and the scale of the logits, are chosen on the validation images."""
    heads = _discriminants(views, labels, classes)
    best, temperature = _likeliest([head.logits(val_features) for head in heads], val_labels)
    return heads[best].softened(temperature)


def fit_heads_by_fold(features: Array, labels: Array, folds: Array, classes: int) -> tuple[Head, list[Head], Array]:
    """The head of all images, a head without each fold, and those heads' logits for the images that have a fold."""
    without = [
        _discriminants([features[folds != fold]], labels[folds != fold], classes) for fold in range(folds.max() + 1)
    ]
    logits = np.zeros((len(_SHRINKAGES), len(labels), classes), np.float32)
    for fold, heads in enumerate(without):
        logits[:, folds == fold] = [head.logits(features[folds == fold]) for head in heads]
    logits = logits[:, folds != NO_FOLD]
    best, temperature = _likeliest(list(logits), labels[folds != NO_FOLD])
    whole, *others = (
        heads[best].softened(temperature) for heads in (_discriminants([features], labels, classes), *without)
    )
    return whole, others, logits[best] / np.float32(temperature)


def _likeliest(candidates: list[Array], labels: Array) -> tuple[int, float]:
    """Which of these logits explain the labels best, and at which temperature."""
    temperatures = [KIND.fit_temperature(logits, labels) for logits in candidates]
    best = int(np.argmin([KIND.log_loss(each / t, labels) for each, t in zip(candidates, temperatures, strict=True)]))
    return best, temperatures[best]


def _discriminants(views: Sequence[Array], labels: Array, classes: int) -> list[Head]:
    """Linear discriminant analysis at each shrinkage, with equal priors so that rare classes count in full."""
    width = views[0].shape[1]
    sums, products = torch.zeros(classes, width, dtype=torch.float64), torch.zeros(width, width, dtype=torch.float64)
    for features in views:
        for start in range(0, len(labels), _CHUNK):
            part = torch.from_numpy(labels[start : start + _CHUNK])
            block = torch.from_numpy(np.array(features[start : start + len(part)], np.float64))
            sums.index_add_(0, part, block)
            products += block.T @ block
    counts = torch.from_numpy(np.bincount(labels, minlength=classes) * len(views))[:, None]
    means = sums / counts
    spread, axes = torch.linalg.eigh((products - sums.T @ means) / counts.sum())
    spread, centre, heads = spread.clamp_min(0), means.mean(0), []
    for shrinkage in _SHRINKAGES:
        weight = (means - centre) @ axes / ((1 - shrinkage) * spread + shrinkage * spread.mean() + 1e-12) @ axes.T
        heads.append(Head(weight.numpy(), (-(weight * (means + centre)).sum(1) / 2).numpy()))
    return heads
