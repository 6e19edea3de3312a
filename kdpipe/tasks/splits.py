"""A data stage's classes and splits: which there are, where they come from, and whether they suffice."""

import math
from typing import NamedTuple

import numpy as np

from kdpipe.data import split
from kdpipe.data.labels import positions_among
from kdpipe.data.listing import SPLITS
from kdpipe.errors import InputError, did_you_mean, some
from kdpipe.job import Array
from kdpipe.recipe.data import holds_out_labels
from kdpipe.stages.data import DataSettings

_LEAST_TO_TEACH = 8


def numbered_classes(found: list[str], given: list[str] | None) -> tuple[list[str], dict[str, int]]:
    """The classes, and the number of each label that was found."""
    # A teacher whose outputs have no names takes those of the labels.
    is_nameless = given == list(map(str, range(len(found)))) and not all(map(str.isdigit, found))
    classes = found if is_nameless or not given else given
    numbers = dict(zip(found, positions_among(classes, found), strict=True))
    if unknown := [name for name, number in numbers.items() if number < 0]:
        raise InputError(
            f"These labels are none of the classes: {some(unknown)}.{did_you_mean(unknown[0], classes)} The classes, "
            f"from data.classes or the teacher, are {some(classes)}."
        )
    return classes, numbers


class Cutting(NamedTuple):
    splits: Array
    cut: list[str]
    guessed: list[str]
    remarks: list[str]


def cut_missing(
    images: split.Catalogue, tolerance: Array, splits: Array, labels: Array, classes: int, settings: DataSettings
) -> Cutting:
    """Cuts the splits that the data lacks: from the labelled images if they can be spared, or else from the others."""
    unlabelled, remarks = (labels < 0) & (splits == split.TRAIN), []
    counts = count_by_class(labels, splits, classes)["train"]
    guesses = settings.classes and not holds_out_labels(counts, int(unlabelled.sum()))
    if guesses and split.TEST not in splits and split.VAL in splits:
        splits = np.where(splits == split.VAL, split.TEST, splits)
        remarks = ["The labelled validation images serve as test images, so that they give a fair accuracy."]
    shares = {number: settings.shares[name] for number, name in enumerate(SPLITS) if name in settings.shares}
    shares = {number: share for number, share in shares.items() if number not in splits}
    names, among = [SPLITS[number] for number in shares], labels >= 0
    if guesses:
        clusters, most = split.clusters_of(images, tolerance), (settings.most_guessed or math.inf) / unlabelled.sum()
        among = ~np.isin(clusters, clusters[labels >= 0])
        shares = {number: min(share, most) for number, share in shares.items()}
    return Cutting(split.cut(images, tolerance, splits, shares, among), names, names if guesses else [], remarks)


def check_pool(images: dict[str, int]) -> None:
    if not all(images.values()) or images["train"] < _LEAST_TO_TEACH:
        raise InputError(
            f"Too few distinct images: {images['train']} are left for training, {images['val']} for validation and "
            f"{images['test']} for testing. Copies, bursts and the frames of a clip stay together. Add more."
        )


def count_by_class(labels: Array, splits: Array, classes: int) -> dict[str, list[int]]:
    return {
        name: np.bincount(labels[(splits == number) & (labels >= 0)], minlength=classes).tolist()
        for number, name in enumerate(SPLITS)
    }


def check_classes(
    classes: list[str], counts: dict[str, list[int]], needed: list[str], dropped: int, groups: list[str]
) -> None:
    if len(classes) < 2:
        raise InputError(f'There is only one class, "{classes[0]}". A classifier needs at least two.')
    trained = [name for name, count in zip(classes, counts["train"], strict=True) if count]
    if untrained := sorted(set(classes) - set(trained)):
        leaks = f" {dropped} images were left out as copies of validation or test images." if dropped else ""
        hint = did_you_mean(untrained[0], trained)
        raise InputError(f"These classes have no training images: {some(untrained)}.{hint}{leaks}")
    if empty := next((name for name in needed if not sum(counts[name])), None):
        if not groups:
            raise InputError(f"Too few images for a {empty} split: a class needs three distinct images.")
        raise InputError(
            f"Too few groups for a {empty} split: each group stays in one split, and a class needs three. There are "
            f"{len(groups)}: {some(groups, 4)}. To ignore them, which flatters the scores, set data.columns.group "
            "to false."
        )
