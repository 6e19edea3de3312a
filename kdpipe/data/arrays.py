"""Images packed as arrays: .npz, IDX and CIFAR's binary batches."""

import gzip
import math
import struct
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from kdpipe import limits
from kdpipe.data.columns import Column
from kdpipe.data.items import Item
from kdpipe.data.listing import SPLITS, Entry, split_named, standing_for
from kdpipe.data.tables import as_text, read_text
from kdpipe.errors import InputError, some
from kdpipe.job import Array

_LARGEST_NORMALISED = 8  # in standard deviations


def read_npz(entry: Entry, test_only: bool = False) -> list[Item]:
    with zipfile.ZipFile(entry.path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    limits.refuse_over(unpacked, limits.ARRAY_BYTES, f"bytes in {entry.path}")
    items = []
    with np.load(entry.path, allow_pickle=False) as arrays:
        keys = {(key[0].lower(), split_named(key[2:])): key for key in arrays if key[:2].lower() in ("x_", "y_")}
        held = {split for _, split in keys if split}
        meant = {"test"} if test_only else standing_for(entry.split, held, entry.path) if entry.split else set(SPLITS)
        for split in (split for split in SPLITS if split in meant):
            x, y = keys.get(("x", split)), keys.get(("y", split))
            if x and y:
                items += _items(f"{entry.path}:{x}", arrays[x], arrays[y], entry.split or split)
            elif x and split == "test" and not (entry.split or test_only):
                items += _items(f"{entry.path}:{x}", (images := arrays[x]), np.full(len(images), ""), split)
            elif x or y or (split == "train" and not entry.split) or test_only:
                raise InputError(f"{entry.path} needs both x_{split} and y_{split}. It holds {some(arrays)}.")
    return items


def read_idx(entry: Entry, all_entries: list[Entry]) -> list[Item]:
    path = Path(entry.path)
    if path.suffix == ".gz" and any(other.path == str(path.with_suffix("")) for other in all_entries):
        return []  # its unpacked copy lies beside it
    prefix = entry.path[: entry.path.lower().rindex("images")]
    labels = [other for other in all_entries if other.label == "labels" and other.path.startswith(prefix)]
    if not labels:
        raise InputError(f"{path} has no labels file beside it.")
    return _items(entry.path, _idx_array(path), _idx_array(Path(labels[0].path)), entry.split)


def _idx_array(path: Path) -> Array:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        zeros, kind, rank = struct.unpack(">HBB", file.read(4))
        if zeros or kind != 8:
            raise ValueError("not an IDX file of unsigned bytes")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        limits.refuse_over(math.prod(shape), limits.ARRAY_BYTES, f"bytes in {path}")
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def read_cifar(entry: Entry, all_entries: list[Entry]) -> list[Item]:
    # CIFAR-100 puts a coarse label before the fine one.
    label_bytes = 1 if "batch" in Path(entry.path).name.lower() else 2
    records = np.memmap(entry.path, np.uint8, "r").reshape(-1, label_bytes + 3072)
    labels: Array = records[:, label_bytes - 1]
    for names in (other for other in all_entries if other.label == "names"):
        labels = np.array(read_text(Path(names.path)).split())[records[:, label_bytes - 1]]
    return _items(entry.path, records[:, label_bytes:].reshape(-1, 3, 32, 32), labels, entry.split)


def _items(name: str, x: Array, y: Array, split: str) -> list[Item]:
    limits.refuse_over(len(x), limits.IMAGES, f"images in {name}")
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        x = x.transpose(0, 2, 3, 1)
    if x.ndim == 4 and x.shape[3] == 1:
        x = x[..., 0]
    if x.ndim != 3 and not (x.ndim == 4 and x.shape[3] in (3, 4)):
        raise InputError(f"{name} has the shape {x.shape}, not [images, height, width] with 1, 3 or 4 channels.")
    labels = _labels(name, y)
    if len(labels) != len(x):
        raise InputError(f"{name} has {len(x)} images and {len(labels)} labels.")
    low, high = (float(np.nanmin(x)), float(np.nanmax(x))) if len(x) else (0, 0)
    if x.dtype.kind == "f" and low < 0 and high < _LARGEST_NORMALISED:
        raise InputError(
            f"{name} runs from {low:g} to {high:g}. Save plain pixels, 0 to 255 or 0 to 1, not normalised."
        )
    if x.dtype.kind == "f" or not 0 <= low <= high <= 255:
        blank = partial(Image.new, "L" if x.ndim == 3 else "RGB", x.shape[2:0:-1])
        return [
            Item(f"{name}[{i}]", label, split, "", blank, values=partial(x.__getitem__, i))
            for i, label in enumerate(labels)
        ]
    scale = np.uint8(255 if high <= 1 else 1)

    def image(index: int) -> Image.Image:
        return Image.fromarray(x[index].astype(np.uint8) * scale)

    return [Item(f"{name}[{i}]", label, split, "", partial(image, i)) for i, label in enumerate(labels)]


def _labels(name: str, y: Array) -> list[str]:
    if y.ndim == 2 and y.shape[1] > 1:
        if not (np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()):
            raise InputError(f"The labels of {name} have the shape {y.shape} and are not one-hot.")
        y = y.argmax(1)
    y = y.reshape(-1)
    if y.dtype.kind == "f" and not (np.isnan(y) | (np.isfinite(y) & (y == np.floor(y)))).all():
        raise InputError(f"The labels of {name} are not all whole numbers.")
    cells = y.astype(int) if y.dtype.kind == "b" else y
    return Column(0, name, [as_text(c.decode() if isinstance(c, bytes) else c) for c in cells.tolist()]).labels
