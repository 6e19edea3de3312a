"""Attention transfer (Zagoruyko and Komodakis, 2016, arXiv 1612.03928), as in the authors' code."""

import torch
from torch import Tensor
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.methods.features import FeatureMethod, same_size

_BETA = 1000


def attention_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean squared gap between the unit vectors of each position's mean squared activation."""
    student_attention, teacher_attention = (
        F.normalize((m * m).mean(1).flatten(1)) for m in same_size(student, teacher)
    )
    return F.mse_loss(student_attention, teacher_attention)


class Attention(FeatureMethod):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        gaps = torch.stack([attention_loss(*pair) for pair in self.maps(batch)])
        return {"labels": self.label_loss(batch), "attention": _BETA * gaps.sum()}
