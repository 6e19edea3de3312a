"""Training on labels alone: teachers, fine-tuning, the baseline, and stage two of FSP."""

from torch import Tensor
from torch.nn import functional as F

from kdpipe.data.feed import Batch
from kdpipe.methods.base import Losses, Method


def label_losses(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy for each image; 0 for an unlabelled one."""
    return F.cross_entropy(logits, labels, ignore_index=-1, reduction="none", label_smoothing=smoothing)


class Labels(Method):
    def losses(self, batch: Batch, progress: float) -> Losses:
        return {"labels": label_losses(self.logits(batch), batch.labels, self.options["smoothing"]).mean()}
