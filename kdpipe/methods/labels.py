"""Training on labels alone: teachers, fine-tuning, the baseline, and stage two of FSP."""

from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method

UNSMOOTHED = {"smoothing": 0.0}
"""For a teacher: smoothing erases the likeness between classes, which is what it passes on."""


class Labels(Method):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        return {
            "labels": self.label_kind.label_losses(
                self.student(batch).logits, batch.labels, self.options["smoothing"]
            ).mean()
        }
