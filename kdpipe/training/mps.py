"""Keeps networks clear of what Apple's GPU backend gets wrong."""

import torch
from torch import Tensor, nn

from kdpipe.methods.features import average_pool


class _AveragePool(nn.AdaptiveAvgPool2d):
    def forward(self, maps: Tensor) -> Tensor:
        asked = self.output_size if isinstance(self.output_size, tuple | list) else [self.output_size] * 2
        return average_pool(maps, (asked[0] or maps.shape[-2], asked[1] or maps.shape[-1]))


def _channels_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.contiguous() for each in inputs)


def adapt(module: nn.Module) -> None:
    """Batch norm with channels last crashes there, or gives wrong gradients (pytorch/pytorch#175189)."""
    module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload, unused-ignore]
    for part in module.modules():
        # Images arrive with channels last, and a convolution would pass that layout on.
        if isinstance(part, nn.Conv2d | nn.BatchNorm2d) and not hasattr(part, "gets_channels_first"):
            part.register_forward_pre_hook(_channels_first)
            vars(part)["gets_channels_first"] = True
        if type(part) is nn.AdaptiveAvgPool2d:
            part.__class__ = _AveragePool
