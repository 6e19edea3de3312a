"""Fits a linear head from the classes' names, on image features of which few or none have a label.

The names give each image a first guess. A linear discriminant is fitted to the guesses and makes new ones, again and
again. So a class comes to be a cluster of the images, and its name only says which one.
"""

import numpy as np
from scipy.special import softmax

from kdpipe.job import Array
from kdpipe.labels.single import KIND
from kdpipe.training.head import Head

_SCALE = 100  # from cosines to logits, as in CLIP
_ROUNDS, _SHRINKAGE = 15, 0.5
_BALANCE, _MOST_BIAS = 0.3, 6  # full balance would fill a small class with a large one's images
_FAR_BEHIND, _FEW_WINS = 6, 0.1  # in logits, and of an equal share
_AXES, _LABELS_AN_AXIS = 128, 4  # guesses support fewer directions than labels do
_LABEL_WEIGHT, _LABEL_PULL, _NEAR = 5, 60, 0.5
_MOST_IMAGES = 20_000


def fit_from_names(features: Array, labels: Array, names: Array) -> Head:
    """`features` and `names` have length 1. Labelled images come first, and a label of -1 means none."""
    rows = int((labels >= 0).sum()) + _MOST_IMAGES
    features, labels = np.asarray(features[:rows], np.float32), labels[:rows]
    said = features @ (_SCALE * names).T
    live = ~_match_nothing(said) | np.isin(np.arange(len(names)), labels)
    found = _refined(features, np.where(labels < 0, -1, np.cumsum(live)[labels] - 1), _SCALE * names[live])
    # The others follow the mean of these logits, well below the least.
    logits = found.logits(features)
    lowest = found.bias.mean() - (logits.mean(1) - logits.min(1)).mean() - _FAR_BEHIND
    weight, bias = np.tile(found.weight.mean(0), (len(names), 1)), np.full(len(names), lowest)
    weight[live], bias[live] = found
    head = Head(weight, bias)
    # Its own guesses would make it certain. How often the names alone disagree is a fairer measure of doubt.
    return head.softened(KIND.fit_temperature(head.logits(features), np.where(labels < 0, said.argmax(1), labels)))


def _match_nothing(logits: Array) -> Array:
    """Which names fit even their best image badly, and are hardly ever first. Refining would find each a cluster."""
    best, wins = logits.max(0), np.bincount(logits.argmax(1), minlength=logits.shape[1])
    unmatched: Array = (best < np.quantile(best, 0.75) - _FAR_BEHIND) & (wins < _FEW_WINS * wins.mean())
    return unmatched


def _refined(features: Array, labels: Array, names: Array) -> Head:
    is_labelled, centre = labels >= 0, features.mean(0)
    centred = features - centre
    count = min(len(features), _AXES + is_labelled.sum() // _LABELS_AN_AXIS)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :count]
    points, truth = centred @ axes, np.eye(len(names), dtype=np.float32)[labels[is_labelled]]
    prior = Head(names, _balancing_bias(features @ names.T))
    by_name = prior.logits(features)
    # An image that is close to a class's labelled ones starts there, whatever the names say.
    closeness = _unit(points) @ _unit(truth.T @ points[is_labelled]).T
    logits = by_name + _LABEL_PULL * (closeness - _NEAR).clip(0)
    weights = np.where(is_labelled, _LABEL_WEIGHT, 1).astype(np.float32)[:, None]
    for _ in range(_ROUNDS):
        guesses = softmax(logits, axis=1)
        guesses[is_labelled] = truth
        fitted = _discriminant(points, guesses * weights)
        logits = fitted.logits(points) + by_name
    weight = fitted.weight @ axes.T
    return Head(weight + prior.weight, fitted.bias - weight @ centre + prior.bias)


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)
    return unit


def _balancing_bias(logits: Array) -> Array:
    """Some names appeal to every image. This is Sinkhorn's iteration, damped so that classes may differ in size."""
    bias = np.zeros(logits.shape[1], np.float32)
    for _ in range(_ROUNDS):
        shares = softmax(logits + bias, axis=1).mean(0) * len(bias)
        bias = (_BALANCE * (bias - np.log(shares + 1e-9))).clip(-_MOST_BIAS, _MOST_BIAS)
    return bias


def _discriminant(points: Array, memberships: Array) -> Head:
    """`memberships` has how much each image counts towards each class."""
    sizes = memberships.sum(0) + 1e-3
    means = memberships.T @ points / sizes[:, None]
    scatter = ((points.T * memberships.sum(1)) @ points - (means.T * sizes) @ means) / sizes.sum()
    round_spread = (scatter.diagonal().mean() + 1e-9) * np.eye(len(scatter), dtype=np.float32)
    weight = np.linalg.solve((1 - _SHRINKAGE) * scatter + _SHRINKAGE * round_spread, means.T).T
    return Head(weight, -(means * weight).sum(1) / 2)
