"""Optimisers and the learning-rate schedule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kdpipe.facts.training import Schedule
from kdpipe.files import Json
from kdpipe.training.machine import Machine
from kdpipe.unofficial import foreach

_WARM_UP = 0.1
_BAND = 192
Rate = float | Tensor
"""A tensor in a CUDA graph, which would freeze a number."""


def rate(step: int, steps: int) -> float:
    """The share of the peak rate: a linear warm-up, then a linear fall to zero."""
    return min(1.0, (step + 1) / (_WARM_UP * steps), (steps - step) / ((1 - _WARM_UP) * steps))


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al., 2024), scaled to the size of AdamW's updates so that both share a rate.

    torch's own Muon takes no convolution kernels, and always computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, group: Json, dtype: torch.dtype) -> None:
        super().__init__([group], {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        reached = [weight for weight in group["params"] if weight.grad is not None]
        if not reached:
            return
        for weight in reached:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients, momenta = [w.grad for w in reached], [self.state[w]["momentum"] for w in reached]
        foreach("lerp_")(momenta, gradients, 0.1)
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}
        for weight, direction in zip(reached, foreach("lerp")(gradients, momenta, 0.9), strict=True):
            # In memory order, so that the weight's matrix is a view. The order of columns does not matter.
            pair = (weight, direction) if weight.is_contiguous() else (weight.movedim(1, 3), direction.movedim(1, 3))
            matrix = pair[0].view(len(weight), -1)
            by_shape.setdefault(matrix.shape, []).append((matrix, pair[1].flatten(1)))
        foreach("mul_")(reached, 1 - group["lr"] * group["weight_decay"])
        for (rows, columns), pairs in by_shape.items():
            directions = torch.stack([direction for _, direction in pairs])
            # The cost grows with the square of the shorter side, so a large matrix is done in bands of rows.
            while min(rows, columns) > _BAND and rows % 2 == 0:
                rows //= 2
            updates = _orthogonalise(directions.reshape(-1, rows, columns), self.dtype).reshape(directions.shape)
            updates = updates.float() * (group["lr"] * 0.2 * max(rows, columns) ** 0.5)
            foreach("sub_")([matrix for matrix, _ in pairs], list(updates))


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz steps that push every singular value towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def build_optimizers(
    module: nn.Module, schedule: Schedule, machine: Machine, lr_scale: Callable[[nn.Parameter], float]
) -> list[torch.optim.Optimizer]:
    """Each group's `peak` is its highest rate."""
    kinds: dict[tuple[bool, float, float], list[nn.Parameter]] = {}
    for p in module.parameters():
        if p.requires_grad:
            # Muon suits the hidden convolutions: not the stem, depthwise kernels or heads.
            hidden = schedule.optimizer == "muon" and p.ndim == 4 and p.shape[1] > 3
            kinds.setdefault((hidden, lr_scale(p), schedule.weight_decay if p.ndim > 1 else 0.0), []).append(p)
    groups: dict[bool, list[Json]] = {False: [], True: []}
    for (hidden, scale, decay), parameters in kinds.items():
        groups[hidden].append({"params": parameters, "peak": scale * schedule.lr, "weight_decay": decay})
    cuda = machine.device.type == "cuda"
    if schedule.optimizer == "sgd":
        return [torch.optim.SGD(groups[False], schedule.lr, momentum=0.9, nesterov=True, fused=cuda or None)]
    optimizers: list[torch.optim.Optimizer] = []
    if groups[False]:
        optimizers.append(torch.optim.AdamW(groups[False], schedule.lr, fused=True, capturable=cuda))
    for group in groups[True]:
        optimizers.append(Muon(group, torch.bfloat16 if machine.bfloat16 else torch.float32))
    return optimizers
