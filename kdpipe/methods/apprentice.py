"""Apprentice (Mishra and Marr, 2017, arXiv 1711.05852): a teacher for a student with low-precision weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method

_LEVELS = {"ternary": 1, "int4": 7, "int8": 127}


def rounded(weight: Tensor, levels: int) -> Tensor:
    """Each output channel as a scale times whole numbers from -levels to levels."""
    size, others = weight.abs(), tuple(range(1, weight.ndim))
    if levels == 1:
        kept = size > 0.7 * size.mean(others, keepdim=True)
        return weight.sign() * kept * (size * kept).sum(others, True) / kept.sum(others, True).clamp_min(1)
    scale = size.amax(others, keepdim=True).clamp_min(1e-20) / levels
    return (weight / scale).round() * scale


class Rounding(nn.Module):
    """Gradients pass straight through, to the full-precision weight."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, weight: Tensor) -> Tensor:
        return rounded(weight.detach(), self.levels) + (weight - weight.detach())


class Apprentice(Method):
    def build(self) -> None:
        weighted = [module for module in self.network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        for module in weighted:
            # The first and last layers and depthwise kernels hold few weights, and suffer most.
            fragile = module in (weighted[0], weighted[-1]) or (module.weight.ndim, module.weight.shape[1]) == (4, 1)
            levels = _LEVELS["int8" if fragile else self.options["precision"]]
            parametrize.register_parametrization(module, "weight", Rounding(levels))
        self.master = self.teacher.network if self.options["scheme"] == "A" else None
        if self.master:
            self.register_buffer("columns", torch.tensor(self.teacher.columns))
            self.lr_scales[self.master.requires_grad_()] = 0.1

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        student_logits, labels = self.student(batch).logits, 0.5 * self.label_loss(batch)
        if self.master:
            teacher_logits = self.master(batch.images(self.master.size)).float()[:, self.get_buffer("columns")]
            labels = labels + self.label_kind.label_losses(teacher_logits, batch.labels).mean()
        else:
            teacher_logits = self.teacher(batch).logits
        return {"labels": labels, "soft targets": 0.5 * F.cross_entropy(student_logits, teacher_logits.softmax(1))}

    def finish(self) -> None:
        for module in list(self.network.modules()):
            if parametrize.is_parametrized(module, "weight"):
                parametrize.remove_parametrizations(module, "weight")
