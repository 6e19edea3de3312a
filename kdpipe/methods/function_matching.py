"""Function matching (Beyer et al., 2021, arXiv 2106.05237): both networks see the same mixed image."""

from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.methods.kd import Softened


class FunctionMatching(Softened):
    def objective(self, batch: Batch, progress: Tensor) -> Losses:
        return super().objective(batch.mixed(), progress)

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        soft = self.label_kind.soft_target_losses(*self.both_logits(batch), self.options["temperature"])
        return {"soft targets": self.strength * soft.mean()}
