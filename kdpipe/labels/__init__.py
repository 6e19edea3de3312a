"""What kind of labels these are. Each module here has a `LabelKind` called KIND, and imports torch only to use it."""

from __future__ import annotations

import importlib
import math
from abc import ABC, abstractmethod
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize_scalar

from kdpipe.facts.delivery import Gain
from kdpipe.facts.training import Scores
from kdpipe.job import Array

if TYPE_CHECKING:
    from torch import Tensor


class LabelKind(ABC):
    @abstractmethod
    def label_losses(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """For each image; 0 for an unlabelled one."""

    @abstractmethod
    def soft_target_losses(self, student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
        """For each image."""

    @abstractmethod
    def activation(self, logits: Tensor) -> Tensor:
        """Logits to probabilities, inside the exported graph."""

    @abstractmethod
    def probabilities(self, logits: Array) -> Array: ...

    @abstractmethod
    def log_loss(self, logits: Array, labels: Array) -> float:
        """What calibration minimises."""

    @abstractmethod
    def calibration_error(self, logits: Array, labels: Array) -> float: ...

    @abstractmethod
    def scores(self, logits: Array, labels: Array, in_full: bool = False) -> Scores:
        """`in_full` adds those that only a report needs."""

    @abstractmethod
    def agreement(self, logits: Array, other_logits: Array) -> float: ...

    @abstractmethod
    def gain(self, logits: Array, baseline_logits: Array, labels: Array) -> Gain: ...

    @abstractmethod
    def is_clearly_better(self, logits: Array, other_logits: Array, labels: Array, weights: Array) -> bool:
        """`weights` says how much each image counts."""

    @abstractmethod
    def interval(self, logits: Array, labels: Array, folds: int = 0) -> list[float]:
        """Holds the accuracy on new images 95 times in 100. With `folds`, that of a model that learnt from them all."""

    def fit_temperature(self, logits: Array, labels: Array) -> float:
        logits = np.asarray(logits, np.float64)
        middle = math.log(logits.std() + 1e-12)
        best = minimize_scalar(lambda t: self.log_loss(logits / math.exp(t), labels), bounds=(middle - 5, middle + 5))
        return math.exp(best.x)


@cache
def label_kind(name: str) -> LabelKind:
    kind: LabelKind = importlib.import_module(f"{__name__}.{name}").KIND
    return kind
