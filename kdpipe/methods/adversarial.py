"""Distillation with a conditional adversarial network (Xu, Hsu and Huang, 2017, arXiv 1709.00513)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.labels.single import KIND
from kdpipe.methods.base import Losses, Method, Update

_DISCRIMINATOR = {"optimizer": "sgd", "lr": 1e-3, "weight_decay": 0.0}
_WEIGHT_TIMES_CLASSES = 0.3
"""The distance is a sum over the classes. At the paper's weight of 1, its gradient swamps the labels'."""


class Discriminator(nn.Module):
    """From logits to scores for each class, then for "the teacher's" and "the student's"."""

    def __init__(self, classes: int) -> None:
        super().__init__()

        def norm() -> nn.Module:
            return nn.BatchNorm1d(classes, track_running_stats=False)  # so that the student's step changes nothing here

        self.norm, self.head = norm(), nn.Linear(classes, classes + 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(norm(), nn.ReLU(), nn.Linear(classes, classes), nn.Dropout(0.3)) for _ in range(3)
        )

    def forward(self, logits: Tensor) -> Tensor:
        x = self.norm(logits)
        for block in self.blocks:
            x = x + block(x)
        scores: Tensor = self.head(x).float()
        return scores


def judgement(discriminator: nn.Module, student: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The log-likelihoods of the right origins, and of the right classes."""
    scores = discriminator(torch.cat([teacher, student]))
    origins = torch.arange(len(scores), device=scores.device) // len(student)
    return -2 * F.cross_entropy(scores[:, -2:], origins), -2 * KIND.label_losses(
        scores[:, :-2], labels.repeat(2)
    ).mean()


class Adversarial(Method):
    def build(self) -> None:
        classes = self.network.blueprint.classes
        self.discriminator = Discriminator(classes)
        if self.options["weight"] is None:
            self.options = self.options | {"weight": _WEIGHT_TIMES_CLASSES / classes}

    def updates(self) -> list[Update]:
        student = nn.ModuleList([self.network, self.added])
        return [Update(self.discriminator, self.discriminator_losses, _DISCRIMINATOR), Update(student, self.objective)]

    def discriminator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        student_logits, teacher_logits = self.student(batch).logits.detach(), self.teacher(batch).logits
        origins, classes = judgement(self.discriminator, student_logits, teacher_logits, batch.labels)
        return {"discriminator": -(origins + classes) / 2}

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        student_logits, teacher_logits = self.student(batch).logits, self.teacher(batch).logits
        origins, classes = judgement(self.discriminator, student_logits, teacher_logits, batch.labels)
        return {
            "labels": self.label_loss(batch),
            "distance": (student_logits - teacher_logits).abs().sum(1).mean(),
            "adversarial": (origins - classes) / 2,
        }
