"""Chooses the images whose labels would tell most."""

import numpy as np
from scipy.sparse import csr_array

from kdpipe.job import Array

_LEAST_WEIGHT = 0.15  # a teacher can be sure of a whole cluster, and wrong
_TRIES, _ROUNDS, _MOST_IMAGES = 8, 12, 20_000


def most_telling(features: Array, probabilities: Array, known: Array, allowed: Array, count: int) -> Array:
    """The rows nearest to the centres of k-means, those of the weightiest clusters first.

    An image counts for more where the teacher is in doubt. Each that `known` marks is a centre that does not move, so a
    later round goes where the earlier ones have not been. `features` have length 1, and only `allowed` rows are chosen.
    """
    rows = np.flatnonzero(allowed)[:_MOST_IMAGES]
    if len(rows) <= count:
        return rows
    points, (second, first) = features[rows], np.sort(probabilities[rows], axis=1)[:, -2:].T
    weights, covered = _LEAST_WEIGHT + 1 - (first - second), np.full(len(rows), -1, np.float32)
    for part in np.array_split(features[known], known.sum() // 512 + 1):
        covered = np.maximum(covered, (points @ part.T).max(1, initial=-1))
    centres = _spread_out(points, weights, covered, count)
    for _ in range(_ROUNDS):
        likeness = points @ centres.T
        counted = weights * (likeness.max(1) > covered)
        members = csr_array((counted, (likeness.argmax(1), np.arange(len(rows)))), (count, len(rows)))
        sums = members @ points + 1e-6 * centres
        centres = (sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-12)).astype(np.float32)
    chosen: list[int] = []
    for likeness in centres[np.argsort(-members.sum(1), kind="stable")] @ points.T:
        likeness[chosen] = -np.inf
        chosen.append(int(likeness.argmax()))
    return rows[chosen]


def _spread_out(points: Array, weights: Array, covered: Array, count: int) -> Array:
    """Greedy k-means++."""
    random, distances, chosen = np.random.default_rng(0), (1 - covered).clip(1e-6), []
    for _ in range(count):
        chances = (distances * weights).astype(float)
        tried = random.choice(len(points), _TRIES, p=chances / chances.sum())
        after = np.minimum(distances, (1 - points[tried] @ points.T).clip(1e-6))
        best = (after @ weights).argmin()
        distances = after[best]
        chosen.append(tried[best])
    centres: Array = points[chosen]
    return centres
