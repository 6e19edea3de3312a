"""Relational distillation: images should lie as far apart for the student as they do for the teacher."""

import torch
from torch.nn import functional as F

from kdpipe.methods import Method


def distances(features):
    apart = torch.pdist(features)
    return apart / apart.mean()


class Relations(Method):
    # "outputs" are stored; "live outputs" and "maps" run the teacher at every step; "nothing" has no teacher.
    needs = "outputs"
    # The defaults. A spec changes them under "settings".
    settings = {"strength": 25.0}  # noqa: RUF012

    def build(self):
        """Modules that are made here are trained and checkpointed, and never exported."""
        self.projector = torch.nn.Linear(self.feature_width, 64)

    def losses(self, batch, progress):
        """Named terms, which are summed. Both answers have logits, features and maps."""
        student, teacher = self.student(batch), self.teacher(batch)
        own = distances(self.projector(student.features).float())
        gap = F.smooth_l1_loss(own, distances(teacher.features))
        return {"labels": self.label_loss(batch), "relations": self.options["strength"] * gap}
