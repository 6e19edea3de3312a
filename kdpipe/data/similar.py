"""Finds pairs of images that are copies or near-copies of each other, in time linear in their number."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from kdpipe.data.turns import turned_copies
from kdpipe.job import Array

IDENTICAL, COPY, BURST = 0, 1, 2
THUMBNAIL = (24, 24, 3)

_TABLES, _BITS, _WINDOW, _NEIGHBOURS = 12, 20, 256, 4
_CANDIDATE_CORRELATIONS = {COPY: 0.97, BURST: 0.75}
_BURST_CORRELATION = 0.95
# In grey levels. Resizing and recompressing move every pixel a little; a flaw moves a few pixels a lot.
_COPY_MEAN_GAP, _COPY_LARGEST_GAP = 5.0, 32
_SHIFTS = [(y, x) for y in range(5) for x in range(5)]


@dataclass(frozen=True)
class Links:
    """Pairs of rows, and how alike each pair is: IDENTICAL, COPY or BURST."""

    first: Array
    second: Array
    level: Array
    turned: Array
    """Whether one must be mirrored or turned to match the other."""


def thumbnail(pixels: Array) -> Array:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.asarray(image.resize(THUMBNAIL[:2], Image.Resampling.BILINEAR).convert("RGB"))


def find_links(hashes: Array, thumbnails: Array, loosest: int, aspect: float = 1) -> Links:
    """`aspect` is the images' usual width over their height."""
    _, distinct, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(distinct[inverse] != np.arange(len(hashes)))
    signatures = np.concatenate([_unit(_blurred(thumbnails[rows])[:, ::2, ::2]) for rows in _chunks(distinct)])
    first, second = distinct[_candidates(signatures, _CANDIDATE_CORRELATIONS[loosest])]
    levels = [
        _level(thumbnails[a], thumbnails[b], loosest) for a, b in zip(_chunks(first), _chunks(second), strict=True)
    ]
    level = np.concatenate(levels)
    alike = level <= loosest
    identical = (repeats, distinct[inverse][repeats], np.full(len(repeats), IDENTICAL))
    aspects = (1, aspect) if 1.1 < max(aspect, 1 / aspect) < 2.5 else (1,)
    pairs = distinct[np.hstack([turned_copies(thumbnails, distinct, loosest == BURST, each) for each in aspects])]
    turned = (*pairs, np.full(pairs.shape[1], COPY))
    parts = zip(identical, (first[alike], second[alike], level[alike]), turned, strict=True)
    first, second, level = map(np.concatenate, parts)
    return Links(first, second, level, turned=np.arange(len(level)) >= len(level) - pairs.shape[1])


def _chunks(rows: Array) -> list[Array]:
    return np.array_split(rows, len(rows) // 2048 + 1)


def _unit(images: Array) -> Array:
    """Each image as a vector of mean 0 and length 1, so that dot products are correlations."""
    flat = images.reshape(len(images), int(np.prod(images.shape[1:]))).astype(np.float32)
    flat -= flat.mean(1, keepdims=True)
    unit: Array = flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-6)
    return unit


def _blurred(thumbnails: Array) -> Array:
    """Grey sums over each 2 x 2 window."""
    grey = thumbnails.astype(np.float32) @ np.ones(3, np.float32)
    sums: Array = grey[:, :-1, :-1] + grey[:, 1:, :-1] + grey[:, :-1, 1:] + grey[:, 1:, 1:]
    return sums


def _candidates(signatures: Array, least: float) -> Array:
    """Sorts by several random-hyperplane codes, and pairs each image with the best matches that sort near it."""
    count = len(signatures)
    window = count if count <= 16 * _WINDOW else _WINDOW
    planes = np.random.RandomState(0).standard_normal((_TABLES, signatures.shape[1], _BITS)).astype(np.float32)
    pairs = np.empty(0, np.int64)
    for table in planes[:1] if window == count else planes:
        order = np.argsort((signatures @ table > 0) @ (1 << np.arange(_BITS)), kind="stable")
        found = [pairs]
        for start in range(0, count, _WINDOW):
            rows, near = order[start : start + _WINDOW], order[max(0, start - window // 2 if window < count else 0) :]
            near = near[: 2 * window]
            correlation = signatures[rows] @ signatures[near].T
            correlation[rows[:, None] == near] = -1
            # The first close match ties together a crowd that is larger than the few best matches.
            picks = [(correlation > _BURST_CORRELATION).argmax(1)]
            for _ in range(_NEIGHBOURS + 1):
                close = correlation[np.arange(len(rows)), picks[-1]] > least
                a, b = rows[close], near[picks[-1][close]]
                found.append(np.minimum(a, b) * count + np.maximum(a, b))
                correlation[np.arange(len(rows)), picks[-1]] = -1
                picks.append(correlation.argmax(1))
        pairs = np.unique(np.concatenate(found))
    return np.stack(np.divmod(pairs, max(count, 1)))


def _level(a: Array, b: Array, loosest: int) -> Array:
    gap = np.abs(a.astype(np.int16) - b)
    copy = (gap.mean((1, 2, 3)) <= _COPY_MEAN_GAP) & (gap.max((1, 2, 3), initial=0) <= _COPY_LARGEST_GAP)
    if loosest == COPY:
        return np.where(copy, COPY, BURST + 1)
    # A burst moves the frame a little, so blur both and try each shift of up to two thumbnail pixels.
    blurred_a, blurred_b = _blurred(a), _blurred(b)
    centre, side = _unit(blurred_a[:, 2:-2:2, 2:-2:2]), blurred_a.shape[1] - 4
    shifted = (_unit(blurred_b[:, y : y + side : 2, x : x + side : 2]) for y, x in _SHIFTS)
    best = np.max([(centre * each).sum(1) for each in shifted], axis=0)
    same_colour = np.abs(a.mean((1, 2)) - b.mean((1, 2))).max(1, initial=0) < 24
    return np.where(copy, COPY, np.where((best > _BURST_CORRELATION) & same_colour, BURST, BURST + 1))
