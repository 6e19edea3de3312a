"""FitNets' stage one (Romero et al., 2014, arXiv 1412.6550)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.feed import Batch
from kdpipe.files import Json
from kdpipe.methods.base import Losses, Method, Teaching
from kdpipe.models.layers import tap
from kdpipe.models.network import Network


def hint_loss(guided: Tensor, hint: Tensor) -> Tensor:
    """Half the squared distance, averaged over the batch. The larger map is average-pooled to the smaller."""
    size = (min(guided.shape[2], hint.shape[2]), min(guided.shape[3], hint.shape[3]))
    return (F.adaptive_avg_pool2d(guided, size) - F.adaptive_avg_pool2d(hint, size)).square().sum() / (2 * len(hint))


class FeatureMethod(Method):
    """Compares paired layers, through one trainable adapter a pair."""

    def __init__(self, network: Network, teacher: Teaching, options: Json) -> None:
        super().__init__(network, teacher, options)
        self.adapters = nn.ModuleList(
            self.adapter(own.shape[0], its.shape[0], its.rectified) for its, own in teacher.pairs
        )

    def adapter(self, channels: int, teacher_channels: int, rectified: bool) -> nn.Module:
        raise NotImplementedError

    def maps(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The student's adapted maps, and the teacher's."""
        teacher, pairs = self.teacher.network, self.teacher.pairs
        assert teacher
        with torch.no_grad():
            targets = tap(teacher, batch.images(teacher.size), [its.name for its, _ in pairs])
        maps = tap(self.network, batch.images(self.network.size), [own.name for _, own in pairs])
        return [adapter(own).float() for adapter, own in zip(self.adapters, maps, strict=True)], targets


class Hints(FeatureMethod):
    def adapter(self, channels: int, teacher_channels: int, rectified: bool) -> nn.Module:
        return nn.Sequential(nn.Conv2d(channels, teacher_channels, 1), nn.ReLU() if rectified else nn.Identity())

    def losses(self, batch: Batch, progress: float) -> Losses:
        return {"hint": torch.stack(list(map(hint_loss, *self.maps(batch)))).sum()}
