"""A trained student, with all that its file must say."""

from kdpipe.facts.delivery import Interface
from kdpipe.models.network import Network
from kdpipe.record import Record


class Deliverable(Record):
    network: Network
    interface: Interface
    labels: list[str]
    temperature: float = 1.0
    packed: bool = False
    """Whether its weights have low precision, and are to be stored so."""

    @classmethod
    def on_trial(cls, network: Network, interface: Interface) -> "Deliverable":
        return cls(network, interface, [str(number) for number in range(network.blueprint.classes)])
