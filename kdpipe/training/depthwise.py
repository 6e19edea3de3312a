"""A faster backward pass for depthwise convolutions on a CPU.

oneDNN's quick kernel for their weight gradient stops at a width of 3, and its bfloat16 input gradient is many times
slower than the float one when the convolution is strided. Mobile networks would spend half of each step there.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_QUICK_WIDTH = 3


def suits(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and 1 < module.groups == module.in_channels == module.out_channels
        and module.dilation == (1, 1)
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
        and (module.kernel_size[1] > _QUICK_WIDTH or (module.stride != (1, 1) and module.kernel_size[1] > 2))
    )


class DepthwiseConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(input)
        output: Tensor = _Depthwise.apply(input, self.weight.to(input.dtype), self.stride, self.padding)
        return output if self.bias is None else output + self.bias.to(output.dtype)[:, None, None]


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: tuple[int, int], padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(x, weight, None, stride, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (grad,), (rows, columns) = ctx.saved_tensors, grads, ctx.padding

        def gradient(which: int, grad: Tensor, x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
            options = (ctx.stride, padding, [1, 1], False, [0, 0], len(weight), [which == 0, which == 1, False])
            result: Tensor = torch.ops.aten.convolution_backward(grad, x, weight, None, *options)[which]
            return result

        of_input = of_weight = None
        if ctx.needs_input_grad[0]:
            dtype = x.dtype if ctx.stride == (1, 1) else torch.float32
            of_input = gradient(0, grad.to(dtype), x.to(dtype), weight.to(dtype), [rows, columns]).to(x.dtype)
        if ctx.needs_input_grad[1]:
            # Three columns of the kernel at a time, each against the part of the input that they meet.
            of_weight, width = torch.empty_like(weight), weight.shape[3]
            reach = (grad.shape[3] - 1) * ctx.stride[1] + _QUICK_WIDTH
            for first in sorted({*range(0, width - _QUICK_WIDTH, _QUICK_WIDTH), width - _QUICK_WIDTH}):
                left = columns - first
                window = F.pad(x, (left, reach - left - x.shape[3], rows, rows))
                part = slice(first, first + _QUICK_WIDTH)
                of_weight[..., part] = gradient(1, grad, window, weight[..., part], [0, 0])
        return of_input, of_weight, None, None
