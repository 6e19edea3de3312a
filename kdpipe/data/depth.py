"""Finds the one scale by which a data set's images of more than 8 bits become pictures."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from kdpipe.data.listing import USUAL_WHITES, is_usual
from kdpipe.errors import InputError
from kdpipe.job import Array

_ODD_PIXELS, _ODD_IMAGES, _MOST_PIXELS = 0.002, 0.02, 1 << 16
_LEAST_LEVELS, _FILLER_DISTANCE = 16, 4


def pixel_range(images: Iterable[Array]) -> list[float] | None:
    """The values for black and white. None without such images, or if they are of kinds that each fill their type."""
    extremes = defaultdict(list)
    for values in images:
        if (finite := values[np.isfinite(values)]).size:
            finite = _without_filler(finite)
            bulk = np.quantile(_sample(finite), [_ODD_PIXELS, 1 - _ODD_PIXELS])
            extremes[values.dtype.kind == "f"].append([finite.min(), *bulk, finite.max()])
    ranges = [_range(np.array(rows, float)) for rows in extremes.values()]
    if len(ranges) < 2:
        return ranges[0] if ranges else None
    black, white = min(ranges)[0], max(each[1] for each in ranges)
    if all(4 * (each[1] - each[0]) > white - black for each in ranges):  # one scale, saved in two ways
        return [black, white]
    if not all(map(is_usual, ranges)):
        shown = " and ".join("from {:g} to {:g}".format(*each) for each in ranges)
        raise InputError(
            f"Some images hold whole numbers and some fractions, {shown}. Save them on one scale, or set "
            "data.pixel_range."
        )
    return None


def _sample(values: Array) -> Array:
    return values[:: values.size // _MOST_PIXELS + 1]


def _without_filler(values: Array) -> Array:
    """Borders and missing readings are filled with one value far from all others, such as 0 or -9999."""
    levels = np.unique(_sample(values)).astype(float)
    if len(levels) < _LEAST_LEVELS:
        return values
    far = _FILLER_DISTANCE * (levels[-2] - levels[1])
    kept: Array = values[(values >= np.float64(levels[1] - far)) & (values <= np.float64(levels[-2] + far))]
    return kept


def _range(extremes: Array) -> list[float]:
    """Each row is an image's least value, the ends of its bulk, and its greatest."""
    least, greatest = extremes[:, 0].min(), extremes[:, 3].max()
    low, high = np.quantile(extremes[:, 1], _ODD_IMAGES), np.quantile(extremes[:, 2], 1 - _ODD_IMAGES)
    low, high = (low, high) if high > low else (least, max(greatest, least + 1))
    if usual := [white for white in USUAL_WHITES if least >= 0 and greatest <= white < 2 * (high - low)]:
        return [0, usual[0]]
    # A dead or hot pixel must not squeeze all the others.
    low, high = max(least, low - (high - low) / 4), min(max(greatest, high), high + (high - low) / 4)
    step = 2.0 ** math.floor(math.log2(high - low)) / 16  # so that one more image seldom moves it
    return [math.floor(low / step) * step, math.ceil(high / step) * step]
