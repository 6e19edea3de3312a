"""Refuses a teacher that cannot be read correctly, before a student learns from it."""

import json

import numpy as np
from scipy.optimize import linear_sum_assignment

from kdpipe.errors import InputError, bullets
from kdpipe.facts.training import Scores
from kdpipe.job import Array
from kdpipe.recipe.teaching import clear_of_chance

_MOST_CLASSES_TO_MATCH = 2_000
_CAUSES = {
    "weights": (
        "its outputs are other classes, or in another order: set teacher.classes, or adapt it with finetune",
        "it expects another normalisation or size: set teacher.mean, teacher.std and teacher.image_size",
        "the weights are those of an untrained model",
    ),
    "trained": ("it was trained too briefly or too fast: raise teacher.epochs, or lower teacher.lr",),
    "adapted": ('its features do not show the difference: try "finetune": {"layers": "all"}, or a larger image_size',),
}


def refuse_not_finite(*logits: Array) -> None:
    if not all(np.isfinite(each).all() for each in logits):
        raise InputError("The teacher's outputs are NaN or infinite. Check its weights.")


def refuse_near_chance(scores: Scores, classes: int, origin: str) -> None:
    if scores.balanced_accuracy < clear_of_chance(classes):
        heading = (
            f"The teacher scores {scores.balanced_accuracy:.1%} on validation images, and chance is {1 / classes:.1%}. "
            "To go on all the same, set teacher.check to false. Likely causes:"
        )
        causes = [*_CAUSES.get(origin, _CAUSES["weights"]), "the labels do not follow from the images"]
        raise InputError(bullets(heading, causes))


def refuse_other_order(logits: Array, labels: Array, classes: list[str]) -> None:
    """Even two swapped classes show, as a pairing of outputs with classes that is right far more often."""
    count = len(classes)
    if count > _MOST_CLASSES_TO_MATCH:
        return
    confusion = np.bincount(logits.argmax(1) * count + labels, minlength=count**2).reshape(count, count)
    _, order = linear_sum_assignment(confusion + np.eye(count) / (2 * count), maximize=True)
    moved = np.flatnonzero(order != np.arange(count))
    better, as_given = confusion[moved, order[moved]].sum(), confusion[moved, moved].sum()
    if better >= max(6, 4 * as_given, 0.6 * confusion[:, moved].sum()):
        likely = json.dumps([classes[number] for number in order], ensure_ascii=False)
        raise InputError(
            "The teacher's outputs are not in the order of the data's classes. Set teacher.classes to their names; "
            f"judging by its answers on validation images, they are {likely}."
        )
