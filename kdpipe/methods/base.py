"""What the training loop asks of a method."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from kdpipe.data.feed import Batch
from kdpipe.files import Json
from kdpipe.models.layers import Layer
from kdpipe.models.network import Network
from kdpipe.specs.catalog import INIT_METHODS, METHODS

Losses = dict[str, Tensor]


@dataclass
class Teaching:
    """A frozen teacher. It is no module, so it cannot end up in an optimiser, a checkpoint or training mode."""

    outputs: Callable[[Batch], tuple[Tensor, Tensor]] | None = None
    """For a batch's views, stored or live: its logits in the data's class order, and its centred features."""
    feature_width: int = 0
    """0 if it has no linear head, whose input the features are."""
    network: Network | None = None
    pairs: list[tuple[Layer, Layer]] = field(default_factory=list)
    """Matching layers: the teacher's, then the student's."""


@dataclass(frozen=True)
class Update:
    """One optimiser step on a batch: the sum of `losses` trains `module`."""

    module: nn.Module
    losses: Callable[[Batch, float], Losses]


class Method(nn.Module):
    """Owns the networks it trains and any helper modules. Only `network` outlives the stage."""

    def __init__(self, network: Network, teacher: Teaching, options: Json) -> None:
        super().__init__()
        self.network, self.teacher, self.options = network, teacher, options

    def losses(self, batch: Batch, progress: float) -> Losses:
        """Named, weighted terms. `progress` runs from 0 to 1 over the stage."""
        raise NotImplementedError

    def updates(self) -> list[Update]:
        """Taken in turn on each batch, each with its own optimiser."""
        return [Update(self, self.losses)]

    def logits(self, batch: Batch) -> Tensor:
        logits: Tensor = self.network(batch.images(self.network.size))
        return logits.float()


def method_named(name: str) -> type[Method]:
    module, _, attribute = (METHODS | INIT_METHODS)[name].target.partition(":")
    found: type[Method] = getattr(importlib.import_module(f"kdpipe.methods.{module}"), attribute)
    return found
