"""Training batches, addressed by (seed, epoch, step) so that any step can be made without the ones before it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kdpipe.data.images import Images, occurrences
from kdpipe.data.views import Augmentation, Views
from kdpipe.job import Array

_UNBALANCED = 4
_MOST_REPEATS = 10


@dataclass
class Batch:
    rows: Array
    view_numbers: Array
    views: Views
    labels: Tensor
    """-1 for an unlabelled image."""

    def images(self, size: tuple[int, int]) -> Tensor:
        return self.views.render(size, self.labels.device)


class Source(Protocol):
    """What the training loop draws batches from."""

    steps: int

    def batch(self, epoch: int, step: int) -> Batch: ...


class Feed:
    """With `stored_views`, the epochs cycle through that many views, which are the same for every seed."""

    def __init__(
        self,
        images: Images,
        augmentation: Augmentation,
        batch_size: int,
        seed: int,
        device: torch.device,
        stored_views: int | None = None,
        rows: Array | None = None,
    ) -> None:
        self.images, self.augmentation, self.device = images, augmentation, device
        self.seed, self.stored_views = seed, stored_views
        self.rows = np.arange(len(images)) if rows is None else rows
        self.batch_size = min(batch_size, len(self.rows))
        self.steps = len(self.rows) // self.batch_size
        self._epoch = lru_cache(maxsize=1)(self._draw)

    def _draw(self, epoch: int) -> tuple[Array, Array]:
        random = np.random.default_rng([self.seed, epoch])
        rows = random.permutation(self.rows)
        # Evenly spaced points on the summed weights give each image its share of draws, give or take one.
        edges = np.cumsum(_weights(self.images.labels[rows]))
        points = (np.arange(len(rows)) + random.random()) * edges[-1] / len(rows)
        rows = random.permutation(rows[np.searchsorted(edges, points).clip(max=len(rows) - 1)])
        repeat = occurrences(rows)
        return rows, (epoch + repeat) % self.stored_views if self.stored_views else epoch + 100_001 * repeat

    def batch(self, epoch: int, step: int) -> Batch:
        rows, numbers = (part[step * self.batch_size : (step + 1) * self.batch_size] for part in self._epoch(epoch))
        # A single view would show each image from one side only, so its mirror image borrows its outputs.
        seed, turns = 0 if self.stored_views else self.seed + 1, epoch if self.stored_views == 1 else 0
        views = Views(self.images.pixels(rows), self.augmentation, rows, numbers, seed, turns)
        return Batch(
            rows, numbers, views, torch.from_numpy(self.images.labels[rows]).to(self.device, non_blocking=True)
        )


def _weights(labels: Array) -> Array:
    """Draws a rare class more often, so that ignoring it does not pay."""
    counts = np.bincount(labels[labels >= 0])
    if not counts.size or counts.max() < _UNBALANCED * counts[counts > 0].min():
        return np.ones(len(labels))
    weights = (counts.max() / counts.clip(1)).clip(max=_MOST_REPEATS)
    weights *= counts.sum() / (weights * counts).sum()
    return np.where(labels >= 0, weights[labels], 1.0)
