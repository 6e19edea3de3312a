"""Sheets of unlabelled images by the class that the teacher sees in them, for a person to judge."""

import numpy as np

from kdpipe.data.images import Images
from kdpipe.job import Array
from kdpipe.record import Record
from kdpipe.report import figures

_A_CLASS, _MOST_CLASSES, _DOUBTFUL, _SIDE = 10, 100, 24, 112


class Guess(Record):
    picture: str
    name: str
    classes: list[tuple[str, float]]
    """The likeliest two, with their probabilities."""


class Sheet(Record):
    name: str
    count: int
    guesses: list[Guess]
    """Evenly spaced from the surest to the least sure, so that they are a fair sample."""


class Sheets(Record):
    images: int
    classes: list[Sheet]
    doubtful: list[Guess]


def class_sheets(images: Images, names: list[str], probabilities: Array, classes: list[str]) -> Sheets:
    likeliest = np.argsort(-probabilities, axis=1, kind="stable")[:, :2]
    first, second = np.take_along_axis(probabilities, likeliest, 1).T
    surest_first, counts = (
        np.argsort(second - first, kind="stable"),
        np.bincount(likeliest[:, 0], minlength=len(classes)),
    )

    def shown(rows: Array) -> list[Guess]:
        return [
            Guess(
                figures.photo(pixels, side=_SIDE),
                names[row],
                [(classes[number], float(probabilities[row, number])) for number in likeliest[row]],
            )
            for row, pixels in zip(rows, images.pixels(rows), strict=True)
        ]

    def sheet(number: int) -> Sheet:
        rows = surest_first[likeliest[surest_first, 0] == number]
        spaced = np.linspace(0, len(rows) - 1, min(_A_CLASS, len(rows))).round().astype(int)
        return Sheet(classes[number], len(rows), shown(rows[spaced]))

    largest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLASSES])
    return Sheets(len(names), list(map(sheet, largest.tolist())), shown(surest_first[::-1][:_DOUBTFUL]))
