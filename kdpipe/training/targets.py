"""A teacher's stored outputs, and the head that turns them into logits."""

from pathlib import Path

import numpy as np
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.data.views import upload
from kdpipe.job import Array
from kdpipe.models.network import Network

_RESIDENT_BYTES = 1 << 27


def view_file(folder: Path, view: int) -> Path:
    return folder / f"view-{view}.npy"


class StoredViews:
    """Reads a folder's view files by batch. Large ones stay on the disk."""

    def __init__(self, folder: Path) -> None:
        self.files = [view_file(folder, view) for view in range(len(list(folder.glob("view-*.npy"))))]
        small = sum(file.stat().st_size for file in self.files) < _RESIDENT_BYTES
        self.resident = [np.load(file) for file in self.files] if small else []

    def _rows(self, view: int, rows: Array) -> Array:
        values: Array = (self.resident[view] if self.resident else np.load(self.files[view], mmap_mode="r"))[rows]
        return values

    def seen(self, batch: Batch) -> Tensor:
        order = np.argsort(batch.view_numbers, kind="stable")
        parts = [self._rows(view, batch.rows[batch.view_numbers == view]) for view in np.unique(batch.view_numbers)]
        return upload(np.concatenate(parts)[np.argsort(order)], batch.device)

    def mean(self, batch: Batch) -> Tensor:
        return upload(np.mean([self._rows(view, batch.rows) for view in range(len(self.files))], 0), batch.device)


def head_of(network: Network, columns: list[int]) -> tuple[Array, Array]:
    """The weight and bias that turn a frozen teacher's outputs into logits for the data's classes."""
    if head := network.head():
        return head.weight.detach().cpu().numpy()[columns], head.bias.detach().cpu().numpy()[columns]
    selection = np.zeros((len(columns), network.blueprint.classes), np.float32)
    selection[np.arange(len(columns)), columns] = 1
    return selection, np.zeros(len(columns), np.float32)
