"""Rocket launching (Zhou et al., 2017, arXiv 1708.04106), sharing the bottom of the student."""

import torch
from torch import Tensor, nn

from kdpipe.data.batch import Batch
from kdpipe.errors import InputError
from kdpipe.facts.models import Layer
from kdpipe.methods.base import Losses, Method
from kdpipe.models import halves, layers
from kdpipe.models.network import Network

_STRENGTH = 0.03
_WIDEST = 128


class Residual(nn.Module):
    """An extra block that starts out as the identity, for maps or for tokens and vectors."""

    def __init__(self, channels: int, is_map: bool) -> None:
        super().__init__()
        width, kernel = min(channels, _WIDEST), 3 if channels <= _WIDEST else 1
        last: nn.BatchNorm2d | nn.Linear
        if is_map:
            first = [nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(width)]
            last = nn.BatchNorm2d(channels)
            self.branch = nn.Sequential(*first, nn.ReLU(), nn.Conv2d(width, channels, 3, padding=1, bias=False), last)
        else:
            last = nn.Linear(width, channels)
            self.branch = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, width), nn.ReLU(), last)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.branch(x)
        return output


def shared_and_later(network: Network) -> tuple[Layer, list[Layer]]:
    """The last shared layer, which ends the middle stage, and the ends of the stages above it."""
    ends = layers.stage_ends(network)
    if not ends:
        raise InputError("rocket shares the student's lower layers, and this student has only one.")
    shared, *later = ends[(len(ends) - 1) // 2 :]
    return shared, [layer for layer in later if not shared.name.startswith(f"{layer.name}.")]


class Rocket(Method):
    """The booster is a second set of the student's upper layers, with extra blocks at the end of each stage."""

    def build(self) -> None:
        twin = self.companions.pop(0)
        shared, later = shared_and_later(twin)
        shapes: dict[str, torch.Size] = {}
        for layer in (shared, *later):
            module = twin.body.get_submodule(layer.name)
            with module.register_forward_hook(lambda _, __, y, name=layer.name: shapes.update({name: y.shape})):
                twin(twin.example())

        def blocks(layer: Layer) -> nn.Module:
            is_map = list(shapes[layer.name][1:]) == layer.shape
            return nn.Sequential(*(Residual(layer.shape[0], is_map) for _ in range(self.options["booster_blocks"])))

        for layer in later:
            twin.body.set_submodule(layer.name, nn.Sequential(twin.body.get_submodule(layer.name), blocks(layer)))
        self.booster = nn.Sequential(blocks(shared), halves.cut(twin, shared.name)[1])
        self._shared = torch.empty(0)
        self._hook = self.network.body.get_submodule(shared.name).register_forward_hook(self._keep_shared)

    def _keep_shared(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        self._shared = output.clone()  # an in-place activation may follow

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        light = self.student(batch).logits
        boosted, self._shared = self.booster(self._shared).float(), torch.empty(0)
        return {
            "labels": self.label_loss(batch) + self.label_kind.label_losses(boosted, batch.labels).mean(),
            "hint": _STRENGTH * (light - boosted.detach()).square().sum(1).mean(),
        }

    def finish(self) -> None:
        self._hook.remove()
