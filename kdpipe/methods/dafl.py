"""Data-free learning (Chen et al., 2019, arXiv 1904.01186). docs/data-free.md says where it departs from the paper."""

from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.methods.generative import Generative, imbalance
from kdpipe.models.taps import Outputs


class Dafl(Generative):
    steady = True  # without a pool, the student forgets all that a settling generator no longer makes

    def _made(self, batch: Batch) -> tuple[Tensor, Outputs, Losses]:
        """Both networks learn from the same images."""
        return batch.once("generated", lambda: (images := self.generate(len(batch.rows)), *self.judged(images)))

    def generator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        _, taught, losses = self._made(batch)
        return self.weighted(losses | {"balance": imbalance(taught.logits.softmax(1).mean(0))})

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        images, taught, _ = self._made(batch)
        return self.soft_targets(self.student_logits(images.detach()), taught.logits.detach())
