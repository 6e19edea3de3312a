"""Born-again networks (Furlanello et al., 2018, arXiv 1805.04770): one generation, without a label term."""

from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method


class BornAgain(Method):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        return {
            "soft targets": self.label_kind.soft_target_losses(
                self.student(batch).logits, self.teacher(batch).logits, 1
            ).mean()
        }
