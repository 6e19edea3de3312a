"""A teacher's stored outputs, and the head that turns them into logits."""

from pathlib import Path

import numpy as np
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.data.views import upload
from kdpipe.job import Array
from kdpipe.models.network import Network
from kdpipe.training.head import Head

_RESIDENT_BYTES = 1 << 27


def view_file(folder: Path, view: int) -> Path:
    return folder / f"view-{view}.npy"


def head_file(folder: Path, fold: int | None = None) -> Path:
    """With `fold`, of the head that was fitted without it."""
    return folder / ("head.npz" if fold is None else f"head-{fold}.npz")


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
        numbers = batch.view_numbers % len(self.files)  # a single view stands for every crop
        order = np.argsort(numbers, kind="stable")
        parts = [self._rows(view, batch.rows[numbers == view]) for view in np.unique(numbers)]
        return upload(np.concatenate(parts)[np.argsort(order)], batch.device)

    def mean(self, batch: Batch) -> Tensor:
        return upload(np.mean([self._rows(view, batch.rows) for view in range(len(self.files))], 0), batch.device)


def head_of(network: Network, columns: list[int]) -> Head:
    """What turns a frozen teacher's outputs into logits for the data's classes."""
    if head := network.head():
        return Head(*(part.detach().cpu().numpy()[columns] for part in (head.weight, head.bias)))
    selection = np.zeros((len(columns), network.blueprint.classes), np.float32)
    selection[np.arange(len(columns)), columns] = 1
    return Head(selection, np.zeros(len(columns), np.float32))
