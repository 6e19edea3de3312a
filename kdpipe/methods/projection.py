"""ProjectionNet (Ravi, 2017, arXiv 1708.00630): a net on hash bits learns beside an ordinary one."""

from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method

_STRENGTH = 0.1


class Projection(Method):
    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        (trainer,) = self.companions
        taught = trainer(batch.images(trainer.size)).float()
        return {
            "labels": self.label_loss(batch) + self.label_kind.label_losses(taught, batch.labels).mean(),
            "trainer": _STRENGTH
            * self.label_kind.soft_target_losses(self.student(batch).logits, taught.detach(), 1).mean(),
        }
