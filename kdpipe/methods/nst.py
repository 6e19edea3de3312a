"""Neuron selectivity transfer (Huang and Wang, 2017, arXiv 1707.01219)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.methods.features import FeatureMethod, same_size

_STRENGTH = 50


def selectivity_loss(student: Tensor, teacher: Tensor, kernel: str) -> Tensor:
    """The squared maximum mean discrepancy between an image's channels, each a unit vector over the positions."""
    with torch.autocast(student.device.type, enabled=False):
        # The guard is wide, or a channel that is nearly silent would get an enormous gradient.
        student_channels, teacher_channels = (
            F.normalize(m.flatten(2), dim=2, eps=1e-4) for m in same_size(student, teacher)
        )
        if kernel == "linear":
            return (student_channels.mean(1) - teacher_channels.mean(1)).square().sum(1).mean()
        if kernel == "polynomial" and student_channels.shape[2] <= max(
            student_channels.shape[1], teacher_channels.shape[1]
        ):  # the same, and cheaper
            return (
                (
                    student_channels.mT @ student_channels / student_channels.shape[1]
                    - teacher_channels.mT @ teacher_channels / teacher_channels.shape[1]
                )
                .square()
                .sum((1, 2))
                .mean()
            )
        pairs = (
            (student_channels, student_channels),
            (teacher_channels, teacher_channels),
            (student_channels, teacher_channels),
        )
        if kernel == "polynomial":
            values = [(a @ b.mT).square() for a, b in pairs]
        else:
            gaps = [a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None] - 2 * a @ b.mT for a, b in pairs]
            variance = gaps[2].detach().mean((1, 2), keepdim=True).clamp_min(1e-6)
            values = [(-gap / (2 * variance)).exp() for gap in gaps]
        return values[0].mean() + values[1].mean() - 2 * values[2].mean()


class Selectivity(FeatureMethod):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        gaps = torch.stack([selectivity_loss(*pair, self.options["kernel"]) for pair in self.maps(batch)])
        return {"labels": self.label_loss(batch), "nst": _STRENGTH * gaps.sum()}
