"""One training batch, and what has been computed on it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from kdpipe.data.views import Views, upload
from kdpipe.job import Array

T = TypeVar("T")


@dataclass
class Batch:
    rows: Array
    view_numbers: Array
    views: Views
    host_labels: Array
    device: torch.device
    weight: float = 1.0
    """Evens out the ranks' parts of a batch that does not divide evenly."""
    backdrop: tuple[Views, Array] | None = None
    """Other images that show through, and by how much."""
    _mixing: Tensor | None = None
    _fetched: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)
    _computed: dict[str, Any] = field(default_factory=dict)

    @property
    def labels(self) -> Tensor:
        """-1 for an unlabelled or mixed image."""
        labels = self.fetch(Batch._upload_labels)
        return labels if self._mixing is None else torch.full_like(labels, -1)

    def images(self, size: tuple[int, int]) -> Tensor:
        """Floats from 0 to 255, [batch, channels, height, width]."""
        images = self.fetch(Batch._render, size)
        if self._mixing is None:
            return images
        return images.lerp(images.roll(1, 0), self._mixing).contiguous(memory_format=torch.channels_last)

    def _upload_labels(self) -> Tensor:
        return upload(self.host_labels, self.device)

    def _render(self, size: tuple[int, int]) -> Tensor:
        images = self.views.render(size, self.device)
        if self.backdrop:
            images = images.lerp(self.backdrop[0].render(size, self.device), upload(self.backdrop[1], self.device))
        return images

    def mixed(self) -> "Batch":
        """Each image is blended with its neighbour, by a share that is uniform from 0 to 1."""
        return replace(self, _mixing=torch.rand(len(self.rows), 1, 1, 1, device=self.device), _computed={})

    def once(self, name: str, compute: Callable[[], T]) -> T:
        if name not in self._computed:
            self._computed[name] = compute()
        result: T = self._computed[name]
        return result

    def fetch(self, load: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """`load(self, *arguments)`. All that a step takes from the host comes this way, so that it can be replayed."""
        key = (load, *arguments)
        if key not in self._fetched:
            self._fetched[key] = load(self, *arguments)
        return self._fetched[key]

    def fetched_only(self) -> "Batch":
        return replace(self, _fetched={key: value.clone() for key, value in self._fetched.items()}, _computed={})

    def refill(self, other: "Batch") -> None:
        for key, value in self._fetched.items():
            value.copy_(other.fetch(*key))
