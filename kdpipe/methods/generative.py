"""What the methods that make their own images share: the generator, and the teacher's judgement of its images."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method, Update
from kdpipe.models.network import Network
from kdpipe.models.taps import Outputs, Tap
from kdpipe.specs.methods import GENERATOR_TERM

_NOISE = 100


def imbalance(shares: Tensor) -> Tensor:
    return (shares * shares.clamp_min(1e-20).log10()).sum()


def batch_norms(network: nn.Module) -> list[nn.Module]:
    """Those that remember the training images."""
    kinds = nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm
    return [module for module in network.modules() if isinstance(module, kinds) and module.track_running_stats]


@contextlib.contextmanager
def statistics_gaps(network: nn.Module) -> Iterator[list[Tensor]]:
    """After Yin et al., 2019, arXiv 1912.08795: how far each batch norm's input lies from its running statistics.

    A gap is in percent of the channels' deviations, so that neither a layer's scale nor its width matters.
    """
    gaps: list[Tensor] = []

    def measure(norm: Any, inputs: tuple[Tensor]) -> None:
        mean, variance = _Moments.apply(inputs[0])
        usual = norm.running_var + norm.eps
        offsets, log_ratios = (mean - norm.running_mean) / usual.sqrt(), ((variance + norm.eps) / usual).log() / 2
        gaps.append(100 * (offsets.norm() + log_ratios.norm()) / math.sqrt(len(mean)))

    with contextlib.ExitStack() as hooks:
        for norm in batch_norms(network):
            hooks.enter_context(norm.register_forward_pre_hook(measure))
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


def shifted(images: Tensor, share: float) -> Tensor:
    """All by one random offset, of up to this share of each side."""
    for axis in (2, 3):
        side = images.shape[axis]
        reach = max(1, int(share * side))
        shift = torch.randint(-reach, reach + 1, (1,), device=images.device)
        images = images.index_select(axis, (torch.arange(side, device=images.device) + shift).clamp(0, side - 1))
    return images.contiguous(memory_format=torch.channels_last)


class Generator(nn.Module):
    """From noise to pixels of a network's input size. Images above 64 px get more doublings than DAFL's two."""

    def __init__(self, network: Network, width: int) -> None:
        super().__init__()
        self.size, doublings = network.size, max(2, math.ceil(math.log2(max(network.size) / 16)))
        self.start = (*(-(-side // 2**doublings) for side in self.size), width)
        self.entry = nn.Linear(_NOISE, math.prod(self.start))
        self.body = nn.Sequential(nn.BatchNorm2d(width))
        for outputs in [width] * (doublings - 1) + [width // 2]:
            self.body.extend([nn.Upsample(scale_factor=2), nn.Conv2d(width, outputs, 3, padding=1)])
            self.body.extend([nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, inplace=True)])
        self.body.append(last := nn.Conv2d(width // 2, network.blueprint.channels, 3, padding=1))
        # Its first images are about as bright as those that the network was normalised for.
        brightness = (-network.shift / network.scale).mean((0, 2, 3)) / 255
        last.bias = nn.Parameter(brightness.logit(0.1) / 2)
        self.body.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def forward(self, count: int) -> Tensor:
        noise = torch.randn(count, _NOISE, device=self.entry.weight.device)
        maps: Tensor = self.body(self.entry(noise).view(count, *self.start).permute(0, 3, 1, 2))
        return 255 * (2 * maps[..., : self.size[0], : self.size[1]].float()).sigmoid()


class Generative(Method):
    """A method that makes its own images."""

    inherited = False
    """Whether the student starts from the teacher's weights."""
    steady = False
    """Whether the generator keeps its peak rate."""

    def build(self) -> None:
        assert self.teacher.network
        self.judge = Tap(self.teacher.network)
        self.generator = Generator(self.teacher.network, self.options["generator_width"])

    def generate(self, count: int) -> Tensor:
        """On the pixels' scale, at the teacher's size."""
        # The shift keeps the generator from painting patterns that work at one alignment only.
        return shifted(self.generator(count), 1 / 16)

    def judged(self, images: Tensor) -> tuple[Outputs, Losses]:
        """The teacher's outputs, and its verdict as a discriminator."""
        with statistics_gaps(self.judge.network) as gaps:
            taught = self.judge(images)
        losses = {
            "one_hot": F.cross_entropy(taught.logits, taught.logits.argmax(1)),
            "activation": -taught.features.abs().mean(),
        }
        return taught, losses | ({"statistics": torch.stack(gaps).mean()} if gaps else {})

    def for_student(self, images: Tensor) -> Tensor:
        if self.network.size == self.judge.network.size:
            return images
        resized: Tensor = F.interpolate(images, self.network.size, mode="bilinear", antialias=True)
        return resized

    def student_logits(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(self.for_student(images))
        return logits.float()

    def soft_targets(self, student_logits: Tensor, teacher_logits: Tensor) -> Losses:
        losses = self.label_kind.soft_target_losses(student_logits, teacher_logits, self.options["temperature"])
        return {"soft targets": losses.mean()}

    def generator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        raise NotImplementedError

    def weighted(self, losses: Losses) -> Losses:
        return {GENERATOR_TERM + name: self.options[name] * loss for name, loss in losses.items() if self.options[name]}

    def updates(self) -> list[Update]:
        # Muon fits batch-norm statistics far sooner. With none to fit, it gains nothing.
        optimizer = "muon" if batch_norms(self.judge.network) else "adamw"
        schedule = {"optimizer": optimizer, "lr": self.options["generator_lr"], "weight_decay": 0.0}
        student = [Update(self.network, self.losses)] * int(self.options.get("replays", 1))
        return [Update(self.generator, self.generator_losses, schedule, self.steady), *student]
