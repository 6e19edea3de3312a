"""Deep mutual learning (Zhang et al., 2017, arXiv 1706.00384). Every peer is updated from one forward pass."""

import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.labels.single import KIND
from kdpipe.methods.base import Losses, Method
from kdpipe.models.network import Network


def mimicry_loss(logits: Tensor, others: list[Tensor]) -> Tensor:
    """The mean KL from the other peers, which get no gradient from it."""
    return torch.stack([KIND.soft_target_losses(logits, other.detach(), 1) for other in others]).mean()


class Mutual(Method):
    def build(self) -> None:
        for peer in self.candidates():  # or pretrained peers of one kind would stay the same for ever
            self.unsettle_head(peer)

    def candidates(self) -> list[Network]:
        return [self.network, *self.companions]

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        peers = [self.student(batch).logits, *(peer(batch.images(peer.size)).float() for peer in self.companions)]
        gaps = [mimicry_loss(logits, peers[:number] + peers[number + 1 :]) for number, logits in enumerate(peers)]
        labels = [self.label_kind.label_losses(logits, batch.labels).mean() for logits in peers]
        return {"labels": torch.stack(labels).sum(), "peers": torch.stack(gaps).sum()}
