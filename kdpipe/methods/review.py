"""ReviewKD (Chen, Liu, Zhao and Jia, 2021, arXiv 2104.09044)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, warm_up
from kdpipe.methods.features import FeatureMethod, average_pool, same_size

_STRENGTH = 5
_WIDEST = 512


def level_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """A weighted mean of the squared error at full size, and pooled to the sides 4, 2 and 1."""
    gap = torch.sub(*same_size(student, teacher))
    scales = [gap, *(average_pool(gap, (side, side)) for side in (4, 2, 1) if side < gap.shape[2])]
    errors = torch.stack([scale.square().mean() / 2**number for number, scale in enumerate(scales)])
    return errors.sum() / (2 - 0.5 ** (len(scales) - 1))


class Fusion(nn.Module):
    def __init__(self, channels: int, width: int, targets: int, deepest: bool) -> None:
        super().__init__()
        self.entry = nn.Sequential(nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width))
        self.gates = None if deepest else nn.Sequential(nn.Conv2d(2 * width, 2, 1), nn.Sigmoid())
        self.exit = nn.Sequential(nn.Conv2d(width, targets, 3, padding=1, bias=False), nn.BatchNorm2d(targets))

    def forward(self, level: Tensor, deeper: Tensor | None) -> tuple[Tensor, Tensor]:
        """The fused map, and its guess at the teacher's."""
        fused = self.entry(level)
        if self.gates and deeper is not None:
            deeper = F.interpolate(deeper, fused.shape[2:]).contiguous(memory_format=torch.channels_last)
            gates = self.gates(torch.cat([fused, deeper], 1))
            fused = gates[:, :1] * fused + gates[:, 1:] * deeper
        return fused, self.exit(fused).float()


class Review(FeatureMethod):
    wants_maps_before_relu = True

    def build(self) -> None:
        levels = [(student.shape[0], teacher.shape[0]) for teacher, student in self.pairs]
        self.pooled = bool(self.feature_width and self.teacher.feature_width)
        levels += [(self.feature_width, self.teacher.feature_width)] * self.pooled
        width = min(_WIDEST, levels[-1][0])
        self.fusions = nn.ModuleList(
            Fusion(student, width, teacher, not n) for n, (student, teacher) in enumerate(reversed(levels))
        )

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        levels, deeper, gaps = self.maps(batch), None, []
        if self.pooled:
            levels.append(
                (self.student(batch).features[..., None, None], self.teacher(batch).features[..., None, None])
            )
        for fusion, (student, teacher) in zip(self.fusions, reversed(levels), strict=True):
            deeper, guess = fusion(student, deeper)
            # The weight suits maps of about unit size. Some teachers' are hundreds of times larger.
            gaps.append(level_loss(guess, teacher / teacher.square().mean().sqrt().clamp_min(1)))
        return {"labels": self.label_loss(batch), "review": _STRENGTH * warm_up(progress) * torch.stack(gaps).sum()}
