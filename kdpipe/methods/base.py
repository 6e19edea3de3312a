"""What the training loop asks of a method."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from kdpipe.data.batch import Batch
from kdpipe.facts.models import Layer
from kdpipe.files import Json
from kdpipe.models.network import Network
from kdpipe.models.taps import Outputs, Tap
from kdpipe.specs.methods import Need

Losses = dict[str, Tensor]
_NEW_HEAD_LR_SCALE = 5.0
"""A pretrained network's new head starts from zero, and has much farther to go than the rest."""


@dataclass
class Teaching:
    """A frozen teacher. It is no module, so it cannot end up in an optimiser, a checkpoint or training mode."""

    answer: Callable[[Batch], Outputs] | None = None
    """For a batch's views, stored or live. Its logits are in the data's class order."""
    feature_width: int = 0
    """0 if it has no linear head, whose input the features are."""
    pairs: list[tuple[Layer, Layer]] = field(default_factory=list)
    """Matching layers: the teacher's, then the student's."""
    before_relu: bool = False
    """Whether its maps are taken before a layer's closing ReLU."""
    network: Network | None = None
    columns: list[int] = field(default_factory=list)
    """For a method that needs the network itself: which of its outputs stands for each class."""

    def __call__(self, batch: Batch) -> Outputs:
        """It runs once a batch, however many methods ask."""
        answer = self.answer
        assert answer, "the method did not say that it needs a teacher"
        return batch.once("teacher", lambda: answer(batch))


@dataclass(frozen=True)
class Update:
    """One optimiser step on a batch: the sum of `losses` trains `module`."""

    module: nn.Module
    losses: Callable[[Batch, Tensor], Losses]
    schedule: Json = field(default_factory=dict)
    """Where it departs from the stage's optimiser and rate."""
    steady: bool = False
    """Whether its rate stays at the peak, without warm-up or decay."""


def warm_up(progress: Tensor) -> Tensor:
    """From 0 to 1 over the first twelfth of a stage: the common benchmark's 20 epochs of 240."""
    return (12 * progress).clamp(max=1)


class Method(nn.Module):
    """Owns the networks it trains and any helper modules. Only `network` outlives the stage."""

    needs: ClassVar[Need] = "outputs"
    settings: ClassVar[dict[str, Any]] = {}
    """For a user's method; the built-in ones are described in specs/methods.py."""
    wants_maps_before_relu: ClassVar[bool] = False

    def __init__(self, network: Network, teacher: Teaching, options: Json, companions: list[Network] | None = None):
        """`companions` are further networks that the spec asks to be trained beside the student."""
        super().__init__()
        self.network, self.teacher, self.options, self.label_kind = network, teacher, options, network.label_kind
        self.companions: Any = nn.ModuleList(companions)
        self.added: Any = nn.ModuleList()
        self.lr_scales: dict[nn.Module, float] = {}
        """Modules that learn faster or slower than the stage's rate."""
        self._tap = Tap(network, [layer for _, layer in teacher.pairs])
        self.feature_width = self._tap.head.in_features if self._tap.head else 0
        self.build()

    def build(self) -> None:
        """Makes any helper modules."""

    def unsettle_head(self, network: Network) -> None:
        """Gives a new head of zeros small random weights."""
        if (head := network.head()) and not head.weight.any():
            self.lr_scales[head] = _NEW_HEAD_LR_SCALE
            nn.init.normal_(head.weight, std=0.01)

    def lr_scale_of(self) -> Callable[[nn.Parameter], float]:
        """Each parameter's share of the stage's rate."""
        scales: dict[nn.Parameter, float] = {}
        for module, scale in self.lr_scales.items():
            scales |= {parameter: scale * scales.get(parameter, 1) for parameter in module.parameters()}
        return lambda p: scales.get(p, 1.0) * (_NEW_HEAD_LR_SCALE if p.ndim == 2 and not p.any() else 1)

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        """Named, weighted terms. `progress` runs from 0 to 1 over the stage."""
        raise NotImplementedError

    def student(self, batch: Batch) -> Outputs:
        """It runs once a batch, however many methods ask."""
        return batch.once("student", lambda: self._tap(batch.images(self.network.size)))

    def label_loss(self, batch: Batch) -> Tensor:
        return self.label_kind.label_losses(self.student(batch).logits, batch.labels).mean()

    def objective(self, batch: Batch, progress: Tensor) -> Losses:
        """Its own losses, and those of the added methods. Only its own may use the labels' name."""
        terms: Losses = {}
        for method in (self, *self.added):
            for name, loss in method.losses(batch, progress).items():
                if name != "labels":
                    terms[name] = terms.get(name, 0) + method.options.get("weight", 1.0) * loss
                elif method is self:
                    terms[name] = loss
        return terms

    def updates(self) -> list[Update]:
        """Taken in turn on each batch. Each module has its own optimiser."""
        return [Update(self, self.objective)]

    def candidates(self) -> list[Network]:
        """The networks that could be delivered; validation picks one."""
        return [self.network]

    def finish(self) -> None:
        """Turns `network` into what is saved."""
