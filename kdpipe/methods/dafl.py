"""Data-free learning (Chen et al., 2019, arXiv 1904.01186), as in the authors' code."""

import math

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


def judgement(taught: Outputs) -> Losses:
    """The teacher as a discriminator of single images."""
    return {
        "one_hot": F.cross_entropy(taught.logits, taught.logits.argmax(1)),
        "activation": -taught.features.abs().mean(),
    }


class Generator(nn.Module):
    """From noise to maps of a network's input size. Images above 64 px get more doublings than the paper's two."""

    def __init__(self, network: Network, width: int, epsilon: float) -> None:
        super().__init__()
        self.size, doublings = network.size, max(2, math.ceil(math.log2(max(network.size) / 16)))
        self.start = (*(-(-side // 2**doublings) for side in self.size), width)
        self.entry = nn.Linear(_NOISE, math.prod(self.start))
        self.body = nn.Sequential(nn.BatchNorm2d(width))
        for outputs in [width] * (doublings - 1) + [width // 2]:
            self.body.extend([nn.Upsample(scale_factor=2), nn.Conv2d(width, outputs, 3, padding=1)])
            self.body.extend([nn.BatchNorm2d(outputs, epsilon), nn.LeakyReLU(0.2, inplace=True)])
        self.body.append(nn.Conv2d(width // 2, network.blueprint.channels, 3, padding=1))
        self.body.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def forward(self, count: int) -> Tensor:
        noise = torch.randn(count, _NOISE, device=self.entry.weight.device)
        maps: Tensor = self.body(self.entry(noise).view(count, *self.start).permute(0, 3, 1, 2))
        return maps[..., : self.size[0], : self.size[1]].float()


class Generative(Method):
    """A method that makes its own images."""

    generator: nn.Module
    inherited = False
    """Whether the student starts from the teacher's weights."""
    steady = False
    """Whether the generator keeps its peak rate."""

    def build(self) -> None:
        assert self.teacher.network
        self.judge = Tap(self.teacher.network)

    def generate(self, count: int) -> Tensor:
        """On the pixels' scale, at the teacher's size."""
        raise NotImplementedError

    def for_student(self, images: Tensor) -> Tensor:
        if self.network.size == self.judge.network.size:
            return images
        resized: Tensor = F.interpolate(images, self.network.size, mode="bilinear", antialias=True)
        return resized

    def student_logits(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(self.for_student(images))
        return logits.float()

    def generator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        raise NotImplementedError

    def weighted(self, losses: Losses) -> Losses:
        return {GENERATOR_TERM + name: self.options[name] * loss for name, loss in losses.items() if self.options[name]}

    def updates(self) -> list[Update]:
        adam = {"optimizer": "adamw", "lr": self.options["generator_lr"], "weight_decay": 0.0}
        student = [Update(self.network, self.losses)] * int(self.options.get("replays", 1))
        return [Update(self.generator, self.generator_losses, adam, self.steady), *student]


class Dafl(Generative):
    steady = True  # without a pool, the student forgets all that a settling generator no longer makes

    def build(self) -> None:
        super().build()
        teacher = self.judge.network
        norm = nn.BatchNorm2d(teacher.blueprint.channels, affine=False)
        self.generator = nn.Sequential(Generator(teacher, self.options["generator_width"], 0.8), nn.Tanh(), norm)

    def generate(self, count: int) -> Tensor:
        images: Tensor = (self.generator(count) - self.judge.network.shift) / self.judge.network.scale
        return images  # the generator's are normalised already

    def _made(self, batch: Batch) -> tuple[Tensor, Outputs]:
        return batch.once("generated", lambda: (images := self.generate(len(batch.rows)), self.judge(images)))

    def generator_losses(self, batch: Batch, progress: Tensor) -> Losses:
        _, taught = self._made(batch)
        return self.weighted(judgement(taught) | {"balance": imbalance(taught.logits.softmax(1).mean(0))})

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        images, taught = self._made(batch)
        student_logits = self.student_logits(images.detach())
        return {"soft targets": self.label_kind.soft_target_losses(student_logits, taught.logits.detach(), 1).mean()}
