"""Decodes every image once, into one array on disk."""

import hashlib
import os
import statistics
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from kdpipe.data import depth
from kdpipe.data.items import Item
from kdpipe.data.listing import is_usual
from kdpipe.device.predict import as_shown, deep_values, is_deep, orientation, prepare, scaled
from kdpipe.errors import KdpipeError
from kdpipe.facts.data import Sizes
from kdpipe.job import Array, Job
from kdpipe.record import Record

Shape = tuple[int, int, int]
_HUGE_PIXELS = 30_000_000
_RANGE_SAMPLE = 1000
_one_huge_image = threading.Lock()


class UnreadableError(Exception):
    pass


class Survey(Record):
    sizes: Sizes
    pixel_range: list[float] | None


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (KdpipeError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None


def survey(items: Sequence[Item], pixel_range: list[float] | None, job: Job) -> Survey:
    """Sizes and colour, from the headers alone, and the range of any images of more than 8 bits."""
    heights, widths, grey, deep = [], [], True, []
    for done, item in enumerate(items):
        job.progress("reading headers", done, len(items))
        try:
            with _reading(), item.open() as image:
                # Reading a PNG's EXIF would decode it, unless the header has already shown some.
                turned = "exif" in image.info and orientation(image) in (5, 6, 7, 8)
                width, height = image.size[::-1] if turned else image.size
                grey = grey and image.mode[0] in "1LIF" and image.mode != "LAB"
                if item.values or is_deep(image):
                    deep.append(item)
        except UnreadableError:
            continue
        heights.append(height)
        widths.append(width)
    sizes = list(zip(heights, widths, strict=True)) or [(8, 8)]
    median = [statistics.median_low(side) for side in zip(*sizes, strict=True)]
    smallest, largest = (list(pick(sizes, key=lambda size: size[0] * size[1])) for pick in (min, max))
    return Survey(
        Sizes(median, smallest, largest, 1 if grey else 3), pixel_range or depth.pixel_range(_deep_values(deep))
    )


def _deep_values(items: Sequence[Item]) -> Iterator[Array]:
    for item in items[:: len(items) // _RANGE_SAMPLE + 1]:
        with suppress(UnreadableError), _reading(), item.open() as image:
            yield item.values() if item.values else deep_values(image)


def decode_one(item: Item, shape: Shape, fit: str, pixel_range: Sequence[float] | None) -> tuple[Array, int, int]:
    """The prepared pixels, a hash of the full picture, and its area."""
    with _reading(), (item.load or item.open)() as image:
        area = image.width * image.height
        with _one_huge_image if area > _HUGE_PIXELS else nullcontext():
            is_rescaled = not is_usual(pixel_range)
            values = item.values() if item.values else deep_values(image) if is_rescaled and is_deep(image) else None
            shown = as_shown(image if values is None else scaled(values, pixel_range), pixel_range)
            digest = hashlib.sha256(repr(shown.size).encode())
            # The hash decides the split, so it must not follow a range that new images can move.
            digest.update(values.astype("<f4").tobytes() if is_rescaled and values is not None else shown.tobytes())
            return prepare(shown, *shape, fit), int.from_bytes(digest.digest()[:8]), area


def decode_all(
    items: Sequence[Item], shape: Shape, fit: str, pixel_range: Sequence[float] | None, path: Path, job: Job
) -> Array:
    """Records of `pixels`, `hash` and `area`. An unreadable image has the area 0."""
    record = np.dtype([("pixels", "u1", shape), ("hash", "<u8"), ("area", "<u4")])

    def decode_or_blank(item: Item) -> tuple[Array | int, int, int]:
        try:
            return decode_one(item, shape, fit, pixel_range)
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
        decode_one(item, (8, 8, 3), "stretch", None)
    except UnreadableError as error:
        return f"{item.name}: {error}"
    decoded.unlink()  # or the next attempt would resume with its blank record
    raise KdpipeError(f"{item.name} could not be read a moment ago. Check the disk, and run again.")
