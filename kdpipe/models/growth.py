"""Fills a larger built-in network so that it computes a smaller one's function.

Net2Net (Chen, Goodfellow and Shlens, 2015, arXiv 1511.05641) makes each new unit a copy of an old one. Network morphism
(Wei, Wang, Rui and Chen, 2016, arXiv 1603.01670) leaves new units random, and lets nothing listen to them yet.
"""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.models.builtin import CifarResNet, LeNet5
from kdpipe.models.network import Network

_NOISE = 0.3
_NEW = -1


class _Grower:
    """Units are given as, for each unit of the grown network, the old unit that it equals, or _NEW."""

    def __init__(self, copies: bool) -> None:
        self.copies = copies
        self.to_undo: list[nn.BatchNorm2d] = []

    def units(self, old: int, new: int) -> Tensor:
        more = torch.randint(old, (new - old,)) if self.copies else torch.full((new - old,), _NEW)
        return torch.cat([torch.arange(old), more])

    def layer(self, old: Any, new: Any, inputs: Tensor, outputs: Tensor | None = None) -> Tensor:
        """`old` is a convolution, a linear layer, or None for the identity. Returns the output units."""
        width = int(inputs.max()) + 1
        weight = old.weight if old else torch.eye(width).view(width, width, *[1] * (new.weight.ndim - 2))
        outputs = self.units(len(weight), len(new.weight)) if outputs is None else outputs
        if weight.ndim == 4:
            weight = F.pad(weight, [(new.weight.shape[3] - weight.shape[3]) // 2] * 4)
        heard, kept = inputs != _NEW, outputs != _NEW
        # The copies of a unit share its outgoing weights unevenly, so that training can tell them apart.
        shares = 1 + _NOISE * (2 * torch.rand(int(kept.sum()), len(inputs)) - 1)
        totals = torch.zeros(len(shares), width).index_add_(1, inputs[heard], shares[:, heard])
        shares = shares / totals[:, inputs] * heard
        new.weight[kept] = weight[outputs[kept]][:, inputs] * shares.view(*shares.shape, *[1] * (weight.ndim - 2))
        if new.bias is not None:
            new.bias[kept] = old.bias[outputs[kept]] if old else 0
        return outputs

    def normed(self, old: Any, new: Any, inputs: Tensor, outputs: Tensor | None = None) -> Tensor:
        """Each is a convolution and its batch norm."""
        outputs = self.layer(old[0], new[0], inputs, outputs)
        kept = outputs != _NEW
        for name in ("weight", "bias", "running_mean", "running_var"):
            getattr(new[1], name)[kept] = getattr(old[1], name)[outputs[kept]]
        return outputs

    def block(self, old: Any, new: Any, inputs: Tensor) -> Tensor:
        if old is None:  # its input has passed a ReLU, so with a silent branch it changes nothing
            new.bn2.weight.zero_()
            return inputs
        outputs = inputs
        if isinstance(old.downsample, nn.Sequential):
            outputs = self.normed(old.downsample, new.downsample, inputs)
        elif isinstance(new.downsample, nn.Sequential):
            outputs = self.layer(None, new.downsample[0], inputs)
            self.to_undo.append(new.get_submodule("downsample.1"))
        inner = self.normed((old.conv1, old.bn1), (new.conv1, new.bn1), inputs)
        return self.normed((old.conv2, old.bn2), (new.conv2, new.bn2), inner, outputs)


@torch.no_grad()
def grow(teacher: Network, student: Network, columns: list[int], copies: bool, images: Tensor) -> None:
    """`columns` are the teacher's outputs to keep. `images` show a new batch norm what it must undo."""
    grower = _Grower(copies)
    old: Any = teacher.body
    new: Any = student.body
    if isinstance(new, CifarResNet):
        units = grower.normed((old.conv1, old.bn1), (new.conv1, new.bn1), torch.arange(new.conv1.in_channels))
        for group in ("layer1", "layer2", "layer3"):
            for blocks in zip_longest(getattr(old, group), getattr(new, group)):
                units = grower.block(*blocks, units)
    else:
        names = ("conv1", "conv2", "conv3", "fc1") if isinstance(new, LeNet5) else ("fc1", "fc2")
        units = torch.arange(getattr(new, names[0]).weight.shape[1])
        chains = ([*(getattr(net, name) for name in names), *net.further] for net in (old, new))
        for before, after in zip_longest(*chains):
            units = grower.layer(before, after, units)
    grower.layer(teacher.head(), student.head(), units, torch.tensor(columns))
    for norm in grower.to_undo:
        with norm.register_forward_pre_hook(_undo):
            student.eval()(images)


def _undo(norm: Any, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    for name, value in {"running_mean": mean, "running_var": variance, "bias": mean}.items():
        getattr(norm, name).copy_(value)
    norm.weight.copy_((variance + norm.eps).sqrt())
