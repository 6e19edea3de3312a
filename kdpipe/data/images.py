"""Reads a built data stage."""

import copy
import hashlib
import mmap
from pathlib import Path

import numpy as np

from kdpipe.data import folds
from kdpipe.data.listing import SPLITS
from kdpipe.job import Array

INDEX = np.dtype([("position", "<i4"), ("label", "<i4"), ("split", "u1")])


class Records:
    """The decoded images, read without keeping them resident."""

    def __init__(self, folder: Path) -> None:
        self.all: Array = np.load(folder / "images.npy", mmap_mode="r")

    def read(self, positions: Array, field: str = "pixels") -> Array:
        values = np.asarray(self.all[field][positions])
        if self.all.nbytes > 1 << 28 and hasattr(mmap, "MADV_DONTNEED") and isinstance(self.all.base, mmap.mmap):
            self.all.base.madvise(mmap.MADV_DONTNEED)  # the pages stay in the file cache
        return values

    def column(self, field: str) -> Array:
        parts = np.array_split(np.arange(len(self.all)), len(self.all) // 512 + 1)
        return np.concatenate([self.read(part, field) for part in parts])


class Images:
    """Pixels and labels by row: one split of a data stage, and after it any unlabelled images (label -1).

    A stage may hold both kinds of training image, and is then given twice.
    """

    def __init__(self, folder: Path, split: str, unlabeled: Path | None = None) -> None:
        self._records = [Records(part) for part in (folder, unlabeled) if part]
        index = np.load(folder / "index.npy")
        index = index[index["split"] == SPLITS.index(split)]
        index = index[index["label"] >= 0] if split == "train" else index
        self.labelled = int((index["label"] >= 0).sum())
        if unlabeled:
            more = np.load(unlabeled / "index.npy")
            index = np.concatenate([index, more[(more["label"] < 0) & (more["split"] == 0)]])
        self.shape: tuple[int, ...] = self._records[0].all.dtype["pixels"].shape
        self.channels = self.shape[2]
        self.positions: Array = index["position"]
        self.labels: Array = index["label"].astype(np.int64)
        self.folds: Array = np.full(len(index), folds.NO_FOLD)
        if split == "train" and (folder / folds.FILE).exists():
            self.folds[: self.labelled] = np.load(folder / folds.FILE)

    def __len__(self) -> int:
        return len(self.labels)

    def pixels(self, rows: Array | slice = slice(None)) -> Array:
        """uint8, [rows, height, width, channels]."""
        positions, is_labelled = self.positions[rows], self.labels[rows] >= 0
        if is_labelled.all():
            return self._records[0].read(positions)
        pixels = np.empty((len(positions), *self.shape), np.uint8)
        pixels[is_labelled] = self._records[0].read(positions[is_labelled])
        pixels[~is_labelled] = self._records[-1].read(positions[~is_labelled])
        return pixels

    def digests(self) -> Array:
        """Of each image's pixels."""
        parts = map(self.pixels, np.array_split(np.arange(len(self)), len(self) // 256 + 1))
        return np.frombuffer(b"".join(hashlib.sha256(each.tobytes()).digest()[:8] for p in parts for each in p), "<u8")

    def first(self, count: int) -> "Images":
        """Rows are in the order of their hashes, so these are a fair sample."""
        return self.only(slice(count))

    def only(self, rows: Array | slice) -> "Images":
        part = copy.copy(self)
        part.positions, part.labels, part.folds = self.positions[rows], self.labels[rows], self.folds[rows]
        part.labelled = int((part.labels >= 0).sum())
        return part

    def sample(self, count: int) -> Array:
        """Up to `count` rows: labelled ones, taken from each class in turn, and then unlabelled ones."""
        return np.sort(np.lexsort((occurrences(self.labels), self.labels < 0))[:count])


def occurrences(values: Array) -> Array:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    result = np.empty(len(values), np.int64)
    result[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return result
