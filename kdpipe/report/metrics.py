"""Scores from logits and labels."""

import math

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp, softmax

from kdpipe.files import Json
from kdpipe.job import Array

_Z95 = 1.959964


def recalls(logits: Array, labels: Array) -> Array:
    """For each class; NaN for one without images."""
    counts = np.bincount(labels, minlength=logits.shape[1])
    hits = np.bincount(labels, logits.argmax(1) == labels, logits.shape[1])
    result: Array = hits / np.where(counts, counts, np.nan)
    return result


def least_recall(logits: Array, labels: Array) -> float:
    """The worst class's, by Laplace's rule: a few images without a mistake show little."""
    counts, hits = (np.bincount(labels, w, logits.shape[1]) for w in (None, logits.argmax(1) == labels))
    return float(((hits + 1) / (counts + 2)).min())


def quick_scores(logits: Array, labels: Array) -> Json:
    counts = np.bincount(labels)
    recall, counts = recalls(logits, labels)[np.flatnonzero(counts)], counts[counts > 0]
    return {
        "top1": float((logits.argmax(1) == labels).mean()),
        "balanced_accuracy": float(recall.mean()),
        "error": float(np.sqrt((recall * (1 - recall) / counts).sum()) / len(counts)),
    }


def scores(logits: Array, labels: Array) -> Json:
    top5 = np.argsort(-logits, axis=1, kind="stable")[:, :5]
    return quick_scores(logits, labels) | {
        "top5": float((top5 == labels[:, None]).any(1).mean()),
        "recall": [None if math.isnan(value) else value for value in recalls(logits, labels).tolist()],
    }


def ensemble(members: list[Array]) -> Array:
    """Logits whose softmax is the mean of the members' probabilities."""
    mean: Array = logsumexp([log_softmax(logits, axis=1) for logits in members], axis=0) - math.log(len(members))
    return mean


def agreement(logits: Array, other: Array) -> float:
    return float((logits.argmax(1) == other.argmax(1)).mean())


def gain(logits: Array, baseline: Array, labels: Array) -> Json:
    """The difference in top-1 on the same images, with Bonett and Price's 95% interval for paired proportions."""
    right, was_right = logits.argmax(1) == labels, baseline.argmax(1) == labels
    count = len(labels) + 2
    won, lost = (int((a & ~b).sum() + 1) / count for a, b in ((right, was_right), (was_right, right)))
    reach = _Z95 * math.sqrt((won + lost - (won - lost) ** 2) / count)
    return {"value": float(right.mean() - was_right.mean()), "low": won - lost - reach, "high": won - lost + reach}


def log_loss(logits: Array, labels: Array) -> float:
    """With Platt's smoothing: a sample without mistakes is no proof of certainty."""
    logs = log_softmax(logits, axis=1)
    doubt = 1 / (len(labels) + 2)
    return float(-((1 - doubt) * logs[np.arange(len(labels)), labels].mean() + doubt * logs.mean()))


def fit_temperature(logits: Array, labels: Array) -> float:
    logits = np.asarray(logits, np.float64)
    middle = math.log(logits.std() + 1e-12)
    best = minimize_scalar(lambda t: log_loss(logits / math.exp(t), labels), bounds=(middle - 5, middle + 5))
    return math.exp(best.x)


def calibration_error(logits: Array, labels: Array, bins: int = 15) -> float:
    """The expected gap between the top class's probability and how often it is right."""
    confidence = softmax(logits, axis=1).max(1)
    gaps = np.bincount((confidence * bins).astype(int).clip(max=bins - 1), confidence - (logits.argmax(1) == labels))
    return float(np.abs(gaps).sum() / len(labels))


def threshold_for(wanted: float, val: tuple[Array, Array], test: tuple[Array, Array]) -> Json:
    """Each pair is one class's probabilities and whether each image belongs to it. Chosen on val, scored on test."""
    positives = np.sort(val[0][val[1]])[::-1]
    threshold = math.floor(positives[max(0, math.ceil(wanted * len(positives) - 1e-9) - 1)] * 1e4) / 1e4
    flagged = test[0] >= threshold
    return {
        "wanted": wanted,
        "threshold": threshold,
        "recall": float(flagged[test[1]].mean()),
        "false_alarms": float(flagged[~test[1]].mean()),
    }
