"""Deep mutual learning (Zhang et al., 2017, arXiv 1706.00384). Every peer is updated from one forward pass."""

import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method, label_losses
from kdpipe.methods.kd import soft_target_losses
from kdpipe.models.network import Network


def mimicry_loss(own: Tensor, others: list[Tensor]) -> Tensor:
    """The mean KL from the other peers, which get no gradient from it."""
    return torch.stack([soft_target_losses(own, other.detach(), 1) for other in others]).mean()


class Mutual(Method):
    def build(self) -> None:
        for peer in self.candidates():  # or pretrained peers of one kind would stay the same for ever
            self.unsettle_head(peer)

    def candidates(self) -> list[Network]:
        return [self.network, *self.companions]

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        peers = [self.student(batch).logits, *(peer(batch.images(peer.size)).float() for peer in self.companions)]
        gaps = [mimicry_loss(own, peers[:number] + peers[number + 1 :]) for number, own in enumerate(peers)]
        labels = [label_losses(own, batch.labels).mean() for own in peers]
        return {"labels": torch.stack(labels).sum(), "peers": torch.stack(gaps).sum()}
