"""Fits a linear head on stored features, in closed form."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kdpipe.job import Array
from kdpipe.labels.single import KIND

_SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
_CHUNK = 4096


def fit_head(
    views: Sequence[Array], labels: Array, val_features: Array, val_labels: Array, classes: int
) -> tuple[Tensor, Tensor]:
    """Weight and bias by linear discriminant analysis, with equal priors so that rare classes count in full.

    The shrinkage of the shared covariance, and the scale of the logits, are chosen on the validation images.
    """
    width = val_features.shape[1]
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
    spread, centre = spread.clamp_min(0), means.mean(0)
    held_out = torch.from_numpy(np.array(val_features, np.float64))
    candidates = []
    for shrinkage in _SHRINKAGES:
        weight = (means - centre) @ axes / ((1 - shrinkage) * spread + shrinkage * spread.mean() + 1e-12) @ axes.T
        bias = -(weight * (means + centre)).sum(1) / 2
        logits = (held_out @ weight.T + bias).numpy()
        temperature = KIND.fit_temperature(logits, val_labels)
        candidates.append((KIND.log_loss(logits / temperature, val_labels), weight / temperature, bias / temperature))
    _, weight, bias = min(candidates, key=lambda candidate: candidate[0])
    return weight.float(), bias.float()
