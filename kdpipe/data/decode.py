"""Decodes every image once, into one array on disk."""

import hashlib
import os
import statistics
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from kdpipe import limits
from kdpipe.data import arrays
from kdpipe.data.items import Item, file_item
from kdpipe.data.listing import Entry, short_name
from kdpipe.device.predict import as_shown, prepare
from kdpipe.errors import InputError, KdpipeError
from kdpipe.files import Json
from kdpipe.job import Array, Job

Shape = tuple[int, int, int]
_HUGE_PIXELS = 30_000_000
_DAMAGE = (ValueError, TypeError, OSError, EOFError, IndexError, struct.error, zlib.error, zipfile.BadZipFile)
_one_huge_image = threading.Lock()


class UnreadableError(Exception):
    pass


def read_items(source: Json) -> list[Item]:
    """Every image of a listed source, in the listing's order."""
    entries = [Entry(*row[1:]) for row in source["entries"]]
    items: list[Item] = []
    for entry, (digest, *_) in zip(entries, source["entries"], strict=True):
        try:
            if entry.format == "image":
                items.append(file_item(entry, digest))
            elif entry.format == "npz":
                items += arrays.read_npz(entry, bool(source.get("test_only")))
            elif entry.format == "parquet":
                from kdpipe.data.parquet import read_parquet

                items += read_parquet(entry, source["columns"])
            elif not entry.label:
                items += (arrays.read_idx if entry.format == "idx" else arrays.read_cifar)(entry, entries)
        except _DAMAGE as e:
            cause = "it holds Python objects; save plain arrays" if "allow_pickle" in str(e) else e
            raise InputError(f"Cannot read {entry.path} as {entry.format}: {cause}.") from None
        limits.refuse_over(len(items), limits.IMAGES, "images")
    if source.get("test_only"):
        items = [replace(item, split="test") for item in items if item.split in ("", "test")]
    return [replace(item, name=short_name(item.name, source["root"])) for item in items]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (KdpipeError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None


def survey(items: Sequence[Item], job: Job) -> Json:
    """Sizes and colour, from the headers alone."""
    heights, widths, grey = [], [], True
    for done, item in enumerate(items):
        job.progress("reading headers", done, len(items))
        try:
            with _reading(), item.open() as image:
                # Reading a PNG's EXIF would decode it, unless the header has already shown some.
                has_exif = "exif" in image.info
                turned = has_exif and image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
                width, height = image.size[::-1] if turned else image.size
                grey = grey and image.mode[0] in "1LIF" and image.mode != "LAB"
        except UnreadableError:
            continue
        heights.append(height)
        widths.append(width)
    sizes = list(zip(heights, widths, strict=True)) or [(8, 8)]
    return {
        "median": [statistics.median_low(side) for side in zip(*sizes, strict=True)],
        "smallest": min(sizes, key=lambda size: size[0] * size[1]),
        "largest": max(sizes, key=lambda size: size[0] * size[1]),
        "channels": 1 if grey else 3,
    }


def decode_one(item: Item, shape: Shape, fit: str) -> tuple[Array, int, int]:
    """The prepared pixels, a hash of the full picture, and its area."""
    with _reading(), (item.load or item.open)() as image:
        area = image.width * image.height
        with _one_huge_image if area > _HUGE_PIXELS else nullcontext():
            shown = as_shown(image)
            digest = hashlib.sha256(repr(shown.size).encode())
            digest.update(shown.tobytes())
            return prepare(shown, *shape, fit), int.from_bytes(digest.digest()[:8]), area


def decode_all(items: Sequence[Item], shape: Shape, fit: str, path: Path, job: Job) -> Array:
    """Records of `pixels`, `hash` and `area`. An unreadable image has the area 0."""
    record = np.dtype([("pixels", "u1", shape), ("hash", "<u8"), ("area", "<u4")])

    def decode_or_blank(item: Item) -> tuple[Array | int, int, int]:
        try:
            return decode_one(item, shape, fit)
        except UnreadableError:
            return 0, 0, 0

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        # Tiny images spend their time in Python, where threads only get in each other's way.
        each = pool.map if shape[0] * shape[1] > 64 * 64 else map

        def block(start: int, stop: int) -> Array:
            return np.array(list(each(decode_or_blank, items[start:stop])), record)

        return job.rows(path, [len(items)], record, block, label="decoding", chunk=32)


def why_unreadable(item: Item, decoded: Path) -> str:
    try:
        decode_one(item, (8, 8, 3), "stretch")
    except UnreadableError as error:
        return f"{item.name}: {error}"
    decoded.unlink()  # or the next attempt would resume with its blank record
    raise KdpipeError(f"{item.name} could not be read a moment ago. Check the disk, and run again.")
