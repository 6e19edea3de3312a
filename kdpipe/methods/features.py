"""What the methods that compare feature maps share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.facts.models import Layer
from kdpipe.methods.base import Method

_MOST_TIMES_THE_MEDIAN = 3


def average_pool(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Adaptive average pooling. MPS has it only for sizes that divide evenly."""
    if maps.is_mps and (maps.shape[-2] % size[0] or maps.shape[-1] % size[1]):
        return F.adaptive_avg_pool2d(maps.cpu(), size).to(maps.device)
    return F.adaptive_avg_pool2d(maps, size)


def same_size(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The larger map is average-pooled to the smaller."""
    size = (min(first.shape[2], second.shape[2]), min(first.shape[3], second.shape[3]))
    first, second = (m if m.shape[2:] == size else average_pool(m, size) for m in (first, second))
    return first, second


def without_outliers(maps: Tensor) -> Tensor:
    """Some teachers answer a rare crop with a huge map, which would outweigh whole epochs of ordinary ones."""
    sizes = maps.square().mean((1, 2, 3), keepdim=True).sqrt()
    most = _MOST_TIMES_THE_MEDIAN * sizes.sort(0).values[len(sizes) // 2]
    return maps * torch.where(sizes > most, most / sizes, 1)


class FeatureMethod(Method):
    @property
    def pairs(self) -> list[tuple[Layer, Layer]]:
        return self.teacher.pairs[-self.options.get("pairs", 0) :]

    def maps(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """For each pair, the student's map and the teacher's."""
        count = len(self.pairs)
        targets = self.teacher(batch).maps[-count:]
        if self.teacher.before_relu and not self.wants_maps_before_relu:  # another method asked for that
            targets = [m.relu() if teacher.relu else m for m, (teacher, _) in zip(targets, self.pairs, strict=True)]
        return list(zip(self.student(batch).maps[-count:], targets, strict=True))


class StageOne(FeatureMethod):
    """Trains the student only up to its deepest paired layer, through one adapter a pair."""

    def build(self) -> None:
        self.adapters = nn.ModuleList(self.adapter(student.shape[0], teacher) for teacher, student in self.pairs)

    def adapter(self, channels: int, target: Layer) -> nn.Module:
        raise NotImplementedError

    def adapted(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The student's adapted maps, and the teacher's."""
        maps = self._tap(batch.images(self.network.size), only_maps=True).maps
        adapted = [adapter(student).float() for adapter, student in zip(self.adapters, maps, strict=True)]
        return adapted, [without_outliers(teacher) for teacher in self.teacher(batch).maps]
