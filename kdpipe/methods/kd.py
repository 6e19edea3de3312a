"""Soft targets (Hinton et al., 2015, arXiv 1503.02531), optionally with the teacher's pooled features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method

_STANDARDISED_STRENGTH = 10  # with alpha, the 9 of Sun et al.


def standardised(logits: Tensor) -> Tensor:
    """Sun et al., 2024, arXiv 2403.01427. The guard is under the root, so that equal logits have a gradient."""
    variance, mean = torch.var_mean(logits, 1, keepdim=True)
    return (logits - mean) / (variance + 1e-14).sqrt()


class Softened(Method):
    """A method that compares softened probabilities."""

    def both_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        student_logits, teacher_logits = self.student(batch).logits, self.teacher(batch).logits
        return (
            (standardised(student_logits), standardised(teacher_logits))
            if self.options["standardise"]
            else (student_logits, teacher_logits)
        )

    def build(self) -> None:
        self.strength = _STANDARDISED_STRENGTH if self.options["standardise"] else 1
        if self.options["standardise"]:
            self.unsettle_head(self.network)  # it divides by the logits' spread


class SoftTargets(Softened):
    def build(self) -> None:
        super().build()
        matches = self.options["features"] and self.feature_width and self.teacher.feature_width
        self.projector = nn.Linear(self.feature_width, self.teacher.feature_width) if matches else None

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        student, teacher, temperature = self.student(batch), self.teacher(batch), self.options["temperature"]
        labelled = batch.labels >= 0
        trusted = ~labelled | (teacher.logits.argmax(1) == batch.labels) | (not self.options["labels_overrule"])
        if self.options["anneal"]:
            hard, soft = torch.ones_like(progress), trusted * (4 - 3 * progress) / temperature**2
        else:
            soft = trusted * torch.where(labelled, self.options["alpha"], 1.0)
            hard = 1 - soft
        losses = {
            "labels": (hard * self.label_kind.label_losses(student.logits, batch.labels)).mean(),
            "soft targets": self.strength
            * (soft * self.label_kind.soft_target_losses(*self.both_logits(batch), temperature)).mean(),
        }
        if self.projector:
            likeness = F.cosine_similarity(self.projector(student.features).float(), teacher.features)
            losses["features"] = self.options["features"] * (1 - likeness.mean())
        return losses
