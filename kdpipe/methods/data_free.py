"""Our data-free recipe: DAFL's losses, DeepInversion's statistics, the adversarial gap and a replay pool."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.methods.dafl import Generative, Generator, imbalance, judgement
from kdpipe.models.inherit import inherit
from kdpipe.models.layers import stage_ends
from kdpipe.models.taps import Tap

_POOL_BYTES = 64_000_000
_MATCHED_STAGES, _MAPS_WEIGHT = 3, 50
_INHERITED_LINEAR_LR_SCALE = 0.2
"""Wide linear layers forget what they inherited at the rate that suits a fresh start."""


@contextlib.contextmanager
def statistics_gaps(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yin et al., 2019, arXiv 1912.08795: how far each batch norm's input lies from its running statistics."""
    gaps: list[Tensor] = []

    def measure(norm: Any, inputs: tuple[Tensor]) -> None:
        mean, variance = _Moments.apply(inputs[0])
        gaps.append((mean - norm.running_mean).norm() + (variance - norm.running_var).norm())

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm) and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(measure))
        yield gaps


class _Moments(torch.autograd.Function):
    """Each channel's mean and biased variance, in one pass each way. Autograd's own would take a third of a step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = (torch.zeros(x.shape[1], device=x.device) for _ in range(2))
        F.batch_norm(x, mean, variance, training=True, momentum=1.0)
        ctx.save_for_backward(x, mean)
        return mean, variance * (1 - x.shape[1] / x.numel())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        of_mean, of_variance = (grad * x.shape[1] / x.numel() for grad in grads)
        return F.batch_norm(x, mean, torch.ones_like(mean), 2 * of_variance, of_mean, eps=1e-12)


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


def shifted(images: Tensor, share: float) -> Tensor:
    """All by one random offset, of up to this share of each side."""
    for axis in (2, 3):
        side = images.shape[axis]
        reach = max(1, int(share * side))
        shift = torch.randint(-reach, reach + 1, (1,), device=images.device)
        images = images.index_select(axis, (torch.arange(side, device=images.device) + shift).clamp(0, side - 1))
    return images.contiguous(memory_format=torch.channels_last)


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
        self.generator = Generator(teacher, options["generator_width"], 1e-5)
        # Its first images are about as bright as those that the teacher was normalised for.
        brightness = (-teacher.shift / teacher.scale).mean((0, 2, 3)) / 255
        self.generator.body[-1].bias.data = brightness.logit(0.1) / 2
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

    def generate(self, count: int) -> Tensor:
        # The shift keeps the generator from painting patterns that work at one alignment only.
        return shifted(255 * (2 * self.generator(count)).sigmoid(), 1 / 16)

    def generator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        images = self.generate(self.pool.batch_size)
        self.pool.add(images)
        with statistics_gaps(self.judge.network) as gaps:
            taught = self.judge(images)
        losses = judgement(taught) | {"balance": self.balance(taught.logits)}
        if self.options["gap"]:
            # Bounded, so that the generator gains nothing from images that are ever more absurd.
            losses["gap"] = -(self.student_logits(images).softmax(1) - taught.logits.softmax(1)).abs().sum(1).mean()
        return self.weighted(losses | ({"statistics": torch.stack(gaps).sum()} if gaps else {}))

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        images = shifted(self.pool.draw(len(batch.rows)), 1 / 8)
        student, teacher = self._tap(self.for_student(images)), self.teacher_tap(images)
        losses = {
            "soft targets": self.label_kind.soft_target_losses(
                student.logits, teacher.logits, self.options["temperature"]
            ).mean()
        }
        if teacher.maps:
            gaps = [
                F.mse_loss(a, b) / (b.square().mean() + 1e-12) for a, b in zip(student.maps, teacher.maps, strict=True)
            ]
            losses["maps"] = _MAPS_WEIGHT * torch.stack(gaps).sum()
        return losses
