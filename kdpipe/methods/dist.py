"""DIST (Huang et al., 2022, arXiv 2205.10536)."""

from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.methods.kd import Softened


def correlation_losses(student: Tensor, teacher: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """One minus the probabilities' mean Pearson correlation: within each image, and within each class."""
    student_probabilities = (student / temperature).softmax(1)
    teacher_probabilities = (teacher / temperature).softmax(1)

    def distance(axis: int) -> Tensor:
        a = student_probabilities - student_probabilities.mean(axis, keepdim=True)
        b = teacher_probabilities - teacher_probabilities.mean(axis, keepdim=True)
        loss: Tensor = 1 - ((a * b).sum(axis) / (a.norm(dim=axis) * b.norm(dim=axis) + 1e-8)).mean()
        return loss

    return distance(1), distance(0)


class Correlations(Softened):
    def build(self) -> None:
        self.unsettle_head(self.network)  # it divides by the probabilities' spread

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        temperature = self.options["temperature"]
        inter, intra = correlation_losses(*self.both_logits(batch), temperature)
        strength = 2 * temperature**2
        return {"labels": self.label_loss(batch), "inter-class": strength * inter, "intra-class": strength * intra}
