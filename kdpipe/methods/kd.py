"""Soft targets (Hinton et al., 2015, arXiv 1503.02531), optionally with the teacher's pooled features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.feed import Batch
from kdpipe.files import Json
from kdpipe.methods.base import Losses, Method, Teaching
from kdpipe.methods.labels import label_losses
from kdpipe.models.network import Network


def soft_target_losses(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T^2 * KL(softmax(teacher / T) || softmax(student / T)), for each image."""
    own, its = (student / temperature).log_softmax(1), (teacher / temperature).log_softmax(1)
    return temperature**2 * F.kl_div(own, its, reduction="none", log_target=True).sum(1)


class SoftTargets(Method):
    def __init__(self, network: Network, teacher: Teaching, options: Json) -> None:
        super().__init__(network, teacher, options)
        self.projector: nn.Linear | None = None
        self._pooled = torch.empty(0)
        if options["features"] and teacher.feature_width and (head := network.head()):
            self.projector = nn.Linear(head.in_features, teacher.feature_width)
            head.register_forward_pre_hook(lambda _, inputs: setattr(self, "_pooled", inputs[0]))

    def losses(self, batch: Batch, progress: float) -> Losses:
        assert self.teacher.outputs
        logits, (taught, features) = self.logits(batch), self.teacher.outputs(batch)
        labelled = batch.labels >= 0
        alpha = torch.where(labelled, self.options["alpha"], 1.0)
        if self.options["labels_overrule"]:
            alpha = alpha * ~(labelled & (taught.argmax(1) != batch.labels))
        losses = {
            "labels": ((1 - alpha) * label_losses(logits, batch.labels)).mean(),
            "soft targets": (alpha * soft_target_losses(logits, taught, self.options["temperature"])).mean(),
        }
        if self.projector:
            likeness = F.cosine_similarity(self.projector(self._pooled).float(), features)
            losses["features"] = self.options["features"] * (1 - likeness.mean())
        return losses
