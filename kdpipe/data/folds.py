"""Deals few images into folds, so that each can both teach the delivered model and be scored without it."""

import numpy as np

from kdpipe.job import Array

FILE = "folds.npy"
NO_FOLD = -1
"""An image that every student learns from, and that is never scored."""


def deal(labels: Array, clusters: Array, count: int) -> Array:
    """Each image's fold, of up to `count`. A cluster stays whole, and every class is spread as evenly as it can be."""
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    held, folds = np.zeros((count, labels.max() + 1)), np.empty(len(labels), int)
    shares = 1 / np.bincount(labels).clip(1)
    for cluster in np.argsort(-sizes, kind="stable"):
        members = clusters == cluster
        adds = np.bincount(labels[members], minlength=held.shape[1])
        # The fold that has least of these classes, and then the smallest.
        folds[members] = fold = np.lexsort((held.sum(1), held @ (adds * shares)))[0]
        held[fold] += adds
    # No student could learn a class that lies wholly in the fold that it is scored on.
    confined = np.flatnonzero((held > 0).sum(0) == 1)
    folds[np.isin(clusters, clusters[np.isin(labels, confined)])] = NO_FOLD
    scored = folds != NO_FOLD
    folds[scored] = np.unique(folds[scored], return_inverse=True)[1]
    return folds
