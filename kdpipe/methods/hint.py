"""FitNets' stage one (Romero et al., 2014, arXiv 1412.6550)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.facts.models import Layer
from kdpipe.methods.base import Losses
from kdpipe.methods.features import StageOne, same_size


def hint_loss(guided: Tensor, hint: Tensor) -> Tensor:
    """Half the squared distance, averaged over the batch."""
    return F.mse_loss(*same_size(guided, hint), reduction="sum") / (2 * len(hint))


class Hints(StageOne):
    def adapter(self, channels: int, target: Layer) -> nn.Module:
        return nn.Sequential(nn.Conv2d(channels, target.shape[0], 1), nn.ReLU() if target.rectified else nn.Identity())

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        return {"hint": torch.stack(list(map(hint_loss, *self.adapted(batch)))).sum()}
