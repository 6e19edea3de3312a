"""Decoupled knowledge distillation (Zhao et al., 2022, arXiv 2203.08679)."""

import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.labels.single import KIND
from kdpipe.methods.base import Losses, warm_up
from kdpipe.methods.kd import Softened


def decoupled_losses(student: Tensor, teacher: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For each image, with T^2: the KL of the label's class against the rest, and that among the rest."""
    ranks = torch.arange(student.shape[1] - 1, device=labels.device)
    others = ranks + (ranks >= labels[:, None])
    rests = [logits.gather(1, others) for logits in (student, teacher)]
    two_way = [
        torch.cat([logits.gather(1, labels[:, None]), temperature * (rest / temperature).logsumexp(1, True)], 1)
        for logits, rest in zip((student, teacher), rests, strict=True)
    ]
    return KIND.soft_target_losses(two_way[0], two_way[1], temperature), KIND.soft_target_losses(
        rests[0], rests[1], temperature
    )


class Decoupled(Softened):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        (student_logits, teacher_logits), options = self.both_logits(batch), self.options
        labels = torch.where(batch.labels >= 0, batch.labels, teacher_logits.argmax(1))
        target, others = decoupled_losses(student_logits, teacher_logits, labels, options["temperature"])
        strength = self.strength * warm_up(progress)
        return {
            "labels": self.label_loss(batch),
            "target class": strength * options["target_weight"] * target.mean(),
            "other classes": strength * options["others_weight"] * others.mean(),
        }
