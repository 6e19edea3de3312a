"""Runs a network once, and keeps what it computes on the way."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from kdpipe.facts.models import Layer
from kdpipe.models.layers import as_map
from kdpipe.models.network import Network


@dataclass
class Outputs:
    """What a network says about a batch, in float32."""

    logits: Tensor
    features: Tensor
    """What its linear head reads; without one, the logits. A teacher's are centred."""
    maps: list[Tensor] = field(default_factory=list)
    """Of the paired layers, shallow to deep, each [batch, channels, height, width]."""


class DeepEnoughError(Exception):
    """Ends a forward pass from a hook."""


class Tap:
    """With `before_relu`, a layer that ends in a ReLU gives that ReLU's input."""

    def __init__(self, network: Network, layers: Sequence[Layer] = (), before_relu: bool = False) -> None:
        self.network, self.layers, self.before_relu = network, layers, before_relu
        self.head = network.head()

    def __call__(self, images: Tensor, only_maps: bool = False) -> Outputs:
        """With `only_maps`, nothing above the deepest layer is run."""
        maps: dict[str, Tensor] = {}
        inputs: dict[nn.Module, Tensor] = {}
        module_at = self.network.body.get_submodule

        def keep_input(module: nn.Module, arguments: tuple[Tensor]) -> None:
            inputs[module] = arguments[0].to(torch.float32, copy=True)  # an in-place activation may follow

        def keep_output(layer: Layer, module: nn.Module, arguments: object, output: Tensor) -> None:
            raw = self.before_relu and layer.relu
            value = inputs[module_at(layer.relu)] if raw else output.to(torch.float32, copy=True)
            maps[layer.name] = as_map(value, self.network)
            if only_maps and len(maps) == len({layer.name for layer in self.layers}):
                raise DeepEnoughError

        watched = {module_at(layer.relu) for layer in self.layers if self.before_relu and layer.relu}
        logits = torch.empty(0)
        with contextlib.ExitStack() as hooks, contextlib.suppress(DeepEnoughError):
            for module in watched | ({self.head} if self.head else set()):
                hooks.enter_context(module.register_forward_pre_hook(keep_input))
            for layer in self.layers:
                hooks.enter_context(module_at(layer.name).register_forward_hook(partial(keep_output, layer)))
            logits = self.network(images).float()
        features = inputs.get(self.head, logits) if self.head else logits
        return Outputs(logits, features, [maps[layer.name] for layer in self.layers])
