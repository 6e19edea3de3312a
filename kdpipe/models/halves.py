"""Cuts a network in two at a layer, whatever its code looks like."""

import contextlib
import copy

import torch
from torch import Tensor, nn

from kdpipe.errors import InputError
from kdpipe.facts.models import Blueprint
from kdpipe.models.layers import trace
from kdpipe.models.network import Network
from kdpipe.models.outputs import logits_in
from kdpipe.models.taps import DeepEnoughError


class _Lower(nn.Module):
    def __init__(self, body: nn.Module, name: str) -> None:
        super().__init__()
        self.body, self.name = body, name

    def forward(self, x: Tensor) -> Tensor:
        found = []

        def stop(module: nn.Module, inputs: object, output: Tensor) -> None:
            found.append(output)
            raise DeepEnoughError

        with self.body.get_submodule(self.name).register_forward_hook(stop), contextlib.suppress(DeepEnoughError):
            self.body(x)
        return found[0]


class _Stub(nn.Module):
    """Stands for a lower layer, with zeros of its shape or else with `value`."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        self.value: Tensor | None = None

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        value, self.value = self.value, None
        return x.new_zeros(()).expand(len(x), *self.shape[1:]) if value is None else value


class _Upper(nn.Module):
    def __init__(self, body: nn.Module, name: str, image: torch.Size, blueprint: Blueprint) -> None:
        super().__init__()
        self.body, self.name, self.blank, self.blueprint = body, name, _Stub(image), blueprint

    def forward(self, joint: Tensor) -> Tensor:
        self.body.get_submodule(self.name).value = joint
        return logits_in(self.body(self.blank(joint)), self.blueprint.output, self.blueprint.classes)


@torch.no_grad()
def cut(network: Network, name: str) -> tuple[nn.Module, nn.Module]:
    """The part up to and with the layer `name`, and the rest. Both share their weights with the network."""
    body, names, images = network.body, [layer.name for layer in trace(network)], network.normalise(network.example())
    above = {id(body), *(id(module) for path, module in body.named_modules() if name.startswith(f"{path}."))}
    # Only the modules that hold the layer are copied. Those that have run by then become stubs; the rest are shared.
    kept: dict[int, object] = {
        id(part): part for part in (*body.modules(), *body.parameters()) if id(part) not in above
    }

    def stub(module: nn.Module, inputs: object, output: Tensor) -> None:
        kept[id(module)] = stand_in = _Stub(output.shape)
        # The model's code may read a layer's settings.
        vars(stand_in).update({key: value for key, value in vars(module).items() if key not in vars(stand_in)})

    with contextlib.ExitStack() as hooks:
        for lower_name in names[: names.index(name) + 1]:
            hooks.enter_context(body.get_submodule(lower_name).register_forward_hook(stub))
        expected = network.logits_in(body(images))
    lower, upper = _Lower(body, name), _Upper(copy.deepcopy(body, kept), name, images.shape, network.blueprint)
    if not torch.allclose(upper(lower(images)), expected, rtol=1e-3, atol=1e-5):
        raise InputError(f"The model cannot be cut at {name}, since a connection skips over that layer.")
    return lower, upper
