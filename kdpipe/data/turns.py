"""Finds images that are mirrored or turned copies of each other, as augmented exports have them.

Each thumbnail is read along rings around its centre. Turning the image shifts every ring, and mirroring it reverses
them, so the sizes of the rings' Fourier terms stay as they are.
"""

from functools import cache

import numpy as np
from scipy.spatial import KDTree

from kdpipe.job import Array

_RINGS, _POINTS, _ANGLES, _BLUR = 8, 32, 192, 0.6
_NEIGHBOURS, _REACH = 8, 0.15
_CHUNK = 2048
# A gap is one minus the correlation. Quarter turns move no pixel off the grid, and so match almost exactly.
_EXACT_GAP, _CLOSE_GAP, _ROUGH_GAP, _LEAST_OTHER_GAP = 0.004, 0.01, 0.04, 0.3
_LEAST_ADVANTAGE = 10
_NOISE = 1e4  # the energy that recompressing adds to the terms: about a third of a grey level
_LARGEST_HUE_GAP, _CENTRE = 24, np.s_[:, 6:-6, 6:-6]


def turned_copies(thumbnails: Array, rows: Array, any_angle: bool, aspect: float) -> Array:
    """Pairs of positions in `rows`, as [2, pairs]. Without `any_angle`, only quarter turns count.

    `aspect` is the width of the frames that were turned over their height, or 1 if each frame turned with its picture.
    """
    sizes = np.concatenate(
        [_sizes(_terms(thumbnails[rows[at : at + _CHUNK]], aspect)) for at in range(0, len(rows), _CHUNK)]
    )
    reach = _REACH if any_angle else _REACH / 2
    _, near = KDTree(sizes).query(sizes, _NEIGHBOURS + 1, eps=2, distance_upper_bound=reach, workers=-1)
    first, second = np.nonzero(near < len(rows))[0], near[near < len(rows)]
    codes = np.unique((np.minimum(first, second) * len(rows) + np.maximum(first, second))[first != second])
    pairs = np.stack(np.divmod(codes, len(rows)))
    parts = np.array_split(rows[pairs], pairs.shape[1] // _CHUNK + 1, axis=1)
    found: Array = pairs[
        :, np.concatenate([_are_copies(thumbnails[a], thumbnails[b], any_angle, aspect) for a, b in parts])
    ]
    return found


@cache
def _ring_terms(side: int, aspect: float) -> Array:
    """The matrix that takes a flat grey thumbnail to each ring's Fourier terms, as real and imaginary parts."""
    radii = np.linspace(0.08, 0.44 if aspect == 1 else 0.4, _RINGS)[:, None] * side  # clear of any black bars
    points = radii * np.exp(2j * np.pi * np.arange(_POINTS) / _POINTS)
    places = np.arange(side) - (side - 1) / 2
    width, height = max(aspect, 1), max(1 / aspect, 1)  # of a thumbnail's pixel
    distances = np.abs(points[..., None] - (width * places + 1j * height * places[:, None]).ravel())
    weights = np.exp(-(distances**2) / (2 * (_BLUR * width * height) ** 2))
    weights *= np.sqrt(radii)[..., None] / weights.sum(2, keepdims=True)  # a longer ring stands for more of the image
    terms = np.fft.rfft(weights, axis=1)[:, : _POINTS // 2].reshape(-1, side * side)
    return np.ascontiguousarray(terms.T, np.complex64).view(np.float32)


def _terms(thumbnails: Array, aspect: float) -> Array:
    """[images, rings, frequencies]."""
    side = thumbnails.shape[1]
    grey = thumbnails.reshape(len(thumbnails), side * side, 3).astype(np.float32) @ np.ones(3, np.float32)
    terms: Array = (grey @ _ring_terms(side, aspect)).view(np.complex64).reshape(len(grey), _RINGS, _POINTS // 2)
    return terms


def _unit(values: Array) -> Array:
    unit: Array = values / (np.linalg.norm(values, axis=(1, 2), keepdims=True) + 1e-3)
    return unit


def _sizes(terms: Array) -> Array:
    """A few of the sizes, by which copies are near each other."""
    sizes = np.abs(terms[:, :, 1:5]).reshape(len(terms), _RINGS // 2, 2, -1).sum(2)
    return _unit(sizes).reshape(len(sizes), -1)


def _gaps(first: Array, second: Array, lowest: int) -> Array:
    """[pairs, mirrored, angle], from the terms of frequency `lowest` and above."""
    first, second = (_unit(terms * (np.arange(_POINTS // 2) >= lowest)) for terms in (first, second))
    products = np.stack([first * second.conj(), first * second], 1).sum(2)
    gaps: Array = 1 + 1e-4 - np.fft.irfft(products, _ANGLES) * (_ANGLES / 2)
    return gaps


def _are_copies(a: Array, b: Array, any_angle: bool, aspect: float) -> Array:
    """Brightness may differ too. They must match far better turned than as they lie, or they are merely symmetric."""
    first, second = _terms(a, aspect), _terms(b, aspect)
    gaps = _gaps(first, second, lowest=1)
    as_they_lie, by_quarters = gaps[:, 0, 0], gaps[:, :, :: _ANGLES // 4].min((1, 2))
    noise = _NOISE / (np.linalg.norm(first[:, :, 1:], axis=(1, 2)) ** 2 + 1)  # matters where the image is nearly flat
    exact = (by_quarters < _EXACT_GAP + noise) & (_LEAST_ADVANTAGE * by_quarters < as_they_lie)
    gap = gaps.min((1, 2))
    # Like parts that lie the other way round match roughly at a quarter turn, where a copy would match closely.
    is_slanted = any_angle & (gap < by_quarters * 0.7)
    rough = np.where(is_slanted, gap < _ROUGH_GAP, by_quarters < _CLOSE_GAP) & (3 * gap < as_they_lie)
    # Two horizons, or two handwritten ones, roughly match with and without a mirror. A real copy's details do not.
    one_way, other_way = np.sort(_gaps(first[rough], second[rough], lowest=3).min(2), axis=1).T
    rough[rough] = (other_way > _LEAST_OTHER_GAP) & (3 * one_way < other_way)
    same_hue = np.ptp(a[_CENTRE].mean((1, 2)) - b[_CENTRE].mean((1, 2)), axis=1) < _LARGEST_HUE_GAP
    are_copies: Array = (exact | rough) & same_hue
    return are_copies
