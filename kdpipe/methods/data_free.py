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
from kdpipe.methods.dafl import Generative, Generator, generator_losses
from kdpipe.methods.kd import soft_target_losses

_POOL_BYTES = 64_000_000


@contextlib.contextmanager
def statistics_gaps(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yin et al., 2019, arXiv 1912.08795: how far each batch norm's input lies from its running statistics."""
    gaps: list[Tensor] = []

    def measure(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        mean, variance = _Moments.apply(inputs[0])
        gaps.append((mean - norm.running_mean).norm() + (variance - norm.running_var).norm())

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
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
    """Generated images with the teacher's logits. Once it is full, a new batch replaces a random old one."""

    images: Tensor
    logits: Tensor
    added: Tensor

    def __init__(self, shape: tuple[int, ...], classes: int, batch_size: int, rounds: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.batches = max(2, min(rounds, _POOL_BYTES // (batch_size * (math.prod(shape) + 4 * classes))))
        self.register_buffer("images", torch.zeros(self.batches * batch_size, *shape, dtype=torch.uint8))
        self.register_buffer("logits", torch.zeros(self.batches * batch_size, classes))
        self.register_buffer("added", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def add(self, images: Tensor, logits: Tensor) -> None:
        place = torch.where(self.added < self.batches, self.added, torch.randint_like(self.added, self.batches))
        rows = place * self.batch_size + torch.arange(self.batch_size, device=place.device)
        self.images[rows], self.logits[rows] = images.round().byte().permute(0, 2, 3, 1), logits
        self.added += 1

    def draw(self) -> tuple[Tensor, Tensor]:
        held = self.added.clamp(max=self.batches) * self.batch_size
        rows = torch.randint(2**31, (self.batch_size,), device=held.device) % held
        return self.images[rows].permute(0, 3, 1, 2).float(), self.logits[rows]


class DataFree(Generative):
    def build(self) -> None:
        super().build()
        teacher, options = self.judge.network, self.options
        self.generator = Generator(teacher, options["generator_width"], 1e-5)
        shape = (*teacher.size, teacher.blueprint.channels)
        self.pool = Pool(shape, teacher.blueprint.classes, options["batch_size"], options["rounds"])

    def generate(self, count: int) -> Tensor:
        images: Tensor = 255 * self.generator(count).sigmoid()
        # A random shift keeps the generator from painting patterns that work at one alignment only.
        for axis in (2, 3):
            side, reach = images.shape[axis], max(1, images.shape[axis] // 16)
            shift = torch.randint(-reach, reach + 1, (1,), device=images.device)
            images = images.index_select(axis, (torch.arange(side, device=images.device) + shift).clamp(0, side - 1))
        return images.contiguous(memory_format=torch.channels_last)

    def generator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        images = self.generate(len(batch.rows))
        with statistics_gaps(self.judge.network) as gaps:
            taught = self.judge(images)
        self.pool.add(images, taught.logits)
        losses = generator_losses(taught)
        # Bounded, so that the generator gains nothing from images that are ever more absurd.
        losses["gap"] = -(self.answer(images).softmax(1) - taught.logits.softmax(1)).abs().sum(1).mean()
        return self.weighted(losses | ({"statistics": torch.stack(gaps).sum()} if gaps else {}))

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        images, taught = self.pool.draw()
        return {"soft targets": soft_target_losses(self.answer(images), taught, self.options["temperature"]).mean()}
