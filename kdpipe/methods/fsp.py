"""Flow of solution procedure, stage one (Yim et al., CVPR 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.facts.models import Layer
from kdpipe.methods.base import Losses
from kdpipe.methods.features import StageOne


def fsp_matrix(first: Tensor, last: Tensor) -> Tensor:
    """G[i, j], the mean over positions of first[i] * last[j]. The larger map is max-pooled to the smaller."""
    size = (min(first.shape[2], last.shape[2]), min(first.shape[3], last.shape[3]))
    first, last = (m if m.shape[2:] == size else F.adaptive_max_pool2d(m, size) for m in (first, last))
    return first.flatten(2) @ last.flatten(2).transpose(1, 2) / (size[0] * size[1])


def fsp_loss(student: list[Tensor], teacher: list[Tensor]) -> Tensor:
    """The squared Frobenius distance between the matrices of neighbouring maps, averaged over the batch."""
    with torch.autocast(student[0].device.type, enabled=False):
        gaps = [fsp_matrix(*student[i : i + 2]) - fsp_matrix(*teacher[i : i + 2]) for i in range(len(student) - 1)]
    return torch.stack([gap.square().sum() for gap in gaps]).sum() / len(student[0])


class FlowOfSolution(StageOne):
    def adapter(self, channels: int, target: Layer) -> nn.Module:
        return nn.Identity() if channels == target.shape[0] else nn.Conv2d(channels, target.shape[0], 1)

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        return {"fsp": fsp_loss(*self.adapted(batch))}
