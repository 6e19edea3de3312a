"""One label an image: softmax, cross-entropy and top-1."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from kdpipe.facts.delivery import Gain, Threshold
from kdpipe.facts.training import Scores
from kdpipe.job import Array
from kdpipe.labels import LabelKind

if TYPE_CHECKING:
    from torch import Tensor

_Z95 = 1.959964
_CALIBRATION_BINS = 15
_LEARNING_EXPONENT = 0.3
"""Errors fall about as this power of the number of training images."""
_FOLD_VARIANCE = 1.2


class SingleLabel(LabelKind):
    def label_losses(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, labels, ignore_index=-1, reduction="none", label_smoothing=smoothing)

    def soft_target_losses(self, student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
        """T^2 * KL(softmax(teacher / T) || softmax(student / T))."""
        from torch.nn.functional import kl_div

        student, teacher = ((logits / temperature).log_softmax(1) for logits in (student_logits, teacher_logits))
        return temperature**2 * kl_div(student, teacher, reduction="none", log_target=True).sum(1)

    def activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def probabilities(self, logits: Array) -> Array:
        return np.asarray(softmax(logits, axis=1))

    def log_loss(self, logits: Array, labels: Array) -> float:
        """With Platt's smoothing: a sample without mistakes is no proof of certainty."""
        logs, doubt = log_softmax(logits, axis=1), 1 / (len(labels) + 2)
        return float(-((1 - doubt) * logs[np.arange(len(labels)), labels].mean() + doubt * logs.mean()))

    def calibration_error(self, logits: Array, labels: Array) -> float:
        """The expected gap between the top class's probability and how often it is right."""
        confidence = self.probabilities(logits).max(1)
        bins = (confidence * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
        return float(np.abs(np.bincount(bins, confidence - (logits.argmax(1) == labels))).sum() / len(labels))

    def scores(self, logits: Array, labels: Array, in_full: bool = False) -> Scores:
        by_class, counts = recalls(logits, labels), np.bincount(labels)
        recall, counts = by_class[np.flatnonzero(counts)], counts[counts > 0]
        scores = Scores(
            top1=float((logits.argmax(1) == labels).mean()),
            balanced_accuracy=float(recall.mean()),
            error=float(np.sqrt((recall * (1 - recall) / counts).sum()) / len(counts)),
        )
        if not in_full:
            return scores
        top5 = float((np.argsort(-logits, axis=1, kind="stable")[:, :5] == labels[:, None]).any(1).mean())
        return replace(scores, top5=top5, recall=[None if math.isnan(value) else value for value in by_class.tolist()])

    def agreement(self, logits: Array, other_logits: Array) -> float:
        return float((logits.argmax(1) == other_logits.argmax(1)).mean())

    def gain(self, logits: Array, baseline_logits: Array, labels: Array) -> Gain:
        """The difference in top-1 on the same images, with Bonett and Price's interval for paired proportions."""
        right, was_right, count = logits.argmax(1) == labels, baseline_logits.argmax(1) == labels, len(labels) + 2
        won, lost = (int((a & ~b).sum() + 1) / count for a, b in ((right, was_right), (was_right, right)))
        reach = _Z95 * math.sqrt((won + lost - (won - lost) ** 2) / count)
        return Gain(float(right.mean() - was_right.mean()), won - lost - reach, won - lost + reach)

    def is_clearly_better(self, logits: Array, other_logits: Array, labels: Array, weights: Array) -> bool:
        """By more than a standard error. A win and a loss are added, so that two images cannot decide."""
        leads = weights * ((logits.argmax(1) == labels).astype(int) - (other_logits.argmax(1) == labels))
        return bool(leads.sum() > math.sqrt((leads**2).sum() + 2 * (weights**2).mean()))

    def interval(self, logits: Array, labels: Array, folds: int = 0) -> list[float]:
        right = float((logits.argmax(1) == labels).mean())
        if not folds:
            return list(_wilson(right, len(labels)))
        # The students of the folds had fewer images, and share most of them, so their mistakes are not independent.
        hoped, count = 1 - (1 - right) * (1 - 1 / folds) ** _LEARNING_EXPONENT, len(labels) / _FOLD_VARIANCE
        return [_wilson(right, count)[0], _wilson(hoped, count)[1]]


KIND = SingleLabel()


def _wilson(share: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion."""
    pull = _Z95**2 / count
    middle, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return round((middle - reach) / (1 + pull), 9), round((middle + reach) / (1 + pull), 9)


def recalls(logits: Array, labels: Array) -> Array:
    """For each class; NaN for one without images."""
    counts, hits = (np.bincount(labels, w, logits.shape[1]) for w in (None, logits.argmax(1) == labels))
    result: Array = hits / np.where(counts, counts, np.nan)
    return result


def cautious_recalls(logits: Array, labels: Array) -> Array:
    """For each class, by Laplace's rule: a few images without a mistake show little."""
    counts, hits = (np.bincount(labels, w, logits.shape[1]) for w in (None, logits.argmax(1) == labels))
    result: Array = (hits + 1) / (counts + 2)
    return result


def ensemble(members: list[Array]) -> Array:
    """Logits whose softmax is the mean of the members' probabilities."""
    mean: Array = logsumexp([log_softmax(logits, axis=1) for logits in members], axis=0) - math.log(len(members))
    return mean


def threshold_for(name: str, wanted: float, val: tuple[Array, Array], test: tuple[Array, Array]) -> Threshold:
    """Each pair is one class's probabilities and whether each image belongs to it. Chosen on val, scored on test."""
    positives = np.sort(val[0][val[1]])[::-1]
    threshold = math.floor(positives[max(0, math.ceil(wanted * len(positives) - 1e-9) - 1)] * 1e4) / 1e4
    flagged = test[0] >= threshold
    return Threshold(name, wanted, threshold, float(flagged[test[1]].mean()), float(flagged[~test[1]].mean()))
