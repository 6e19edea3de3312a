"""Logit regression (Ba and Caruana, 2014, arXiv 1312.6184)."""

from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method


def logit_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Half the squared distance, averaged over the batch."""
    return (student - teacher).square().sum() / (2 * len(student))


class LogitRegression(Method):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        return {"logits": logit_loss(self.student(batch).logits, self.teacher(batch).logits)}
