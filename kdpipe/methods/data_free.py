"""Our data-free recipe: DAFL's losses, DeepInversion's statistics, the adversarial gap and a replay pool."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.methods.generative import Generative, imbalance, shifted
from kdpipe.models.inherit import inherit
from kdpipe.models.layers import stage_ends
from kdpipe.models.taps import Tap

_POOL_BYTES = 64_000_000
_MATCHED_STAGES, _MAPS_WEIGHT = 3, 50
_INHERITED_LINEAR_LR_SCALE = 0.2
"""Wide linear layers forget what they inherited at the rate that suits a fresh start."""


class Pool(nn.Module):
    """Generated images. Once it is full, a new batch replaces a random old one."""

    images: Tensor
    added: Tensor

    def __init__(self, shape: tuple[int, ...], batch_size: int, rounds: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.batches = max(2, min(rounds, _POOL_BYTES // (batch_size * math.prod(shape))))
        self.register_buffer("images", torch.zeros(self.batches * batch_size, *shape, dtype=torch.uint8))
        self.register_buffer("added", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def add(self, images: Tensor) -> None:
        place = torch.where(self.added < self.batches, self.added, torch.randint_like(self.added, self.batches))
        rows = place * self.batch_size + torch.arange(self.batch_size, device=place.device)
        self.images[rows] = images.round().byte().permute(0, 2, 3, 1)
        self.added += 1

    def draw(self, count: int) -> Tensor:
        held = self.added.clamp(max=self.batches) * self.batch_size
        return self.images[torch.randint(2**31, (count,), device=held.device) % held].permute(0, 3, 1, 2).float()


class Balance(nn.Module):
    """DAFL's balance loss over recent batches, where one batch is too small to hold every class."""

    shares: Tensor

    def __init__(self, classes: int, batch_size: int) -> None:
        super().__init__()
        self.weight = min(1.0, batch_size / (3 * classes))
        self.register_buffer("shares", torch.full((classes,), 1 / classes))

    def forward(self, logits: Tensor) -> Tensor:
        shares = (1 - self.weight) * self.shares + self.weight * logits.softmax(1).mean(0)
        self.shares.copy_(shares.detach())
        return imbalance(shares) / self.weight


class DataFree(Generative):
    def build(self) -> None:
        super().build()
        teacher, options = self.judge.network, self.options
        shape = (*teacher.size, teacher.blueprint.channels)
        self.pool = Pool(shape, max(2, options["batch_size"] // 2), options["rounds"])
        self.balance = Balance(teacher.blueprint.classes, self.pool.batch_size)
        self.inherited = options["inherit"] and inherit(self.network, teacher)
        if self.inherited and not options["convolutional"]:
            self.lr_scales[self.network] = _INHERITED_LINEAR_LR_SCALE
        # With inherited weights, its stages start close to the teacher's, and whole maps say far more than logits do.
        ends = zip(stage_ends(teacher)[::-1], stage_ends(self.network)[::-1], strict=False) if self.inherited else []
        pairs = [pair for pair in ends if pair[0].shape == pair[1].shape][:_MATCHED_STAGES]
        self.teacher_tap, self._tap = Tap(teacher, [p[0] for p in pairs]), Tap(self.network, [p[1] for p in pairs])

    def generator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        images = self.generate(self.pool.batch_size)
        self.pool.add(images)
        taught, losses = self.judged(images)
        losses["balance"] = self.balance(taught.logits)
        if self.options["gap"]:
            # Bounded, so that the generator gains nothing from images that are ever more absurd.
            losses["gap"] = -(self.student_logits(images).softmax(1) - taught.logits.softmax(1)).abs().sum(1).mean()
        return self.weighted(losses)

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        images = shifted(self.pool.draw(len(batch.rows)), 1 / 8)
        student, teacher = self._tap(self.for_student(images)), self.teacher_tap(images)
        losses = self.soft_targets(student.logits, teacher.logits)
        if teacher.maps:
            gaps = [
                F.mse_loss(a, b) / (b.square().mean() + 1e-12) for a, b in zip(student.maps, teacher.maps, strict=True)
            ]
            losses["maps"] = _MAPS_WEIGHT * torch.stack(gaps).sum()
        return losses
