"""Training batches, addressed by (seed, epoch, step) so that any step can be made without the ones before it."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.data.images import Images, occurrences
from kdpipe.data.views import Views, upload
from kdpipe.facts.data import Augmentation
from kdpipe.job import ALONE, Array, Team
from kdpipe.recipe.data import is_unbalanced

_MOST_BACKDROP = 0.6
_MOST_REPEATS = 10


class Source(Protocol):
    """What the training loop draws batches from."""

    steps: int

    def batch(self, epoch: int, step: int) -> Batch: ...


class Feed:
    """With `stored_views`, the epochs cycle through that many views, which are the same for every seed.

    With `backdrops`, an image of the commonest class shows through each one. A network then cannot tell a rare class's
    few images by their surroundings, and must find what they share.
    """

    def __init__(
        self,
        images: Images,
        augmentation: Augmentation,
        batch_size: int,
        seed: int,
        device: torch.device,
        stored_views: int | None = None,
        rows: Array | None = None,
        team: Team = ALONE,
        backdrops: bool = False,
        balance: float = 1.0,
    ) -> None:
        self.images, self.augmentation, self.device = images, augmentation, device
        self.seed, self.stored_views, self.team = seed, stored_views, team
        self.rows = np.arange(len(images)) if rows is None else rows
        self.batch_size = min(batch_size, len(self.rows))
        self.steps = len(self.rows) // self.batch_size
        commonest = np.bincount(images.labels[self.rows] + 1)[1:].argmax() if backdrops else None
        self._backdrop_rows = self.rows[images.labels[self.rows] == commonest] if backdrops else None
        self._balance = balance
        self._epoch = lru_cache(maxsize=1)(self._draw)

    def _draw(self, epoch: int) -> tuple[Array, Array]:
        random = np.random.default_rng([self.seed, epoch])
        rows = random.permutation(self.rows)
        # Evenly spaced points on the summed weights give each image its share of draws, give or take one.
        edges = np.cumsum(class_weights(labels := self.images.labels[rows])[labels] ** self._balance)
        points = (np.arange(len(rows)) + random.random()) * edges[-1] / len(rows)
        rows = random.permutation(rows[np.searchsorted(edges, points).clip(max=len(rows) - 1)])
        repeat = occurrences(rows)
        return rows, (epoch + repeat) % self.stored_views if self.stored_views else epoch + 100_001 * repeat

    def batch(self, epoch: int, step: int) -> Batch:
        part = slice(step * self.batch_size + self.team.rank, (step + 1) * self.batch_size, self.team.size)
        rows, numbers = (each[part] for each in self._epoch(epoch))
        views = Views(self._pixels(rows), self.augmentation, rows, numbers, 0 if self.stored_views else self.seed + 1)
        weight = len(rows) * self.team.size / self.batch_size
        backdrop = None
        if self._backdrop_rows is not None:
            random = np.random.default_rng([self.seed, epoch, step, 1])
            mine = slice(self.team.rank, None, self.team.size)
            shares = _MOST_BACKDROP * random.random((self.batch_size, 1, 1, 1), np.float32)
            backdrop = Views(self._pixels(random.choice(self._backdrop_rows, self.batch_size)[mine])), shares[mine]
        return Batch(rows, numbers, views, self.images.labels[rows], self.device, weight, backdrop)

    def _pixels(self, rows: Array) -> Array | Tensor:
        return self.images.pixels(rows) if self._on_gpu is None else self._on_gpu[upload(rows, self.device)]

    @cached_property
    def _on_gpu(self) -> Tensor | None:
        """Every image, if they fit with room to spare."""
        shape = (len(self.images), *self.images.shape)
        if self.device.type != "cuda" or math.prod(shape) > torch.cuda.mem_get_info()[0] / 4:
            return None
        pixels = torch.empty(shape, dtype=torch.uint8, device=self.device)
        for start in range(0, len(pixels), 1024):
            pixels[start : start + 1024] = torch.from_numpy(self.images.pixels(slice(start, start + 1024)))
        return pixels


@dataclass
class Rounds:
    """Empty batches, for a method that makes its own images."""

    steps: int
    batch_size: int
    device: torch.device

    def batch(self, epoch: int, step: int) -> Batch:
        rows = np.arange(self.batch_size)
        return Batch(rows, rows, Views(np.empty((0, 1, 1, 1), np.uint8)), np.full(len(rows), -1), self.device)


def class_weights(labels: Array, classes: int = 0) -> Array:
    """How much each class's images count: rare ones more, so that ignoring them does not pay. -1 counts once."""
    counts = np.bincount(labels[labels >= 0], minlength=classes)
    if not is_unbalanced(counts.tolist()):
        return np.ones(len(counts) + 1)
    weights = (counts.max() / counts.clip(1)).clip(max=_MOST_REPEATS)
    return np.append(weights * counts.sum() / (weights * counts).sum(), 1.0)
