"""The noisy teacher (Sau and Balasubramanian, 2016, arXiv 1610.09650)."""

import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method
from kdpipe.methods.logits import logit_loss


def perturbed(logits: Tensor, share: float, sigma: float) -> Tensor:
    """Each image is chosen with probability `share`; each of its logits is then scaled by 1 + N(0, sigma)."""
    chosen = torch.rand(len(logits), 1, device=logits.device) < share
    return logits * (1 + chosen * sigma * torch.randn_like(logits))


class NoisyTeacher(Method):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        targets = perturbed(self.teacher(batch).logits, self.options["share"], self.options["sigma"])
        return {"noisy logits": logit_loss(self.student(batch).logits, targets)}
