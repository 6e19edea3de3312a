"""Quantisation-aware distillation: the float student teaches the integer weights of its rounded int8 file."""

import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.export.qdq_graph import QdqGraph
from kdpipe.facts.models import Blueprint
from kdpipe.methods.base import Losses, Method, Teaching
from kdpipe.models.network import Network

_TEMPERATURE = 2.0
_SHARES_IN_FLOAT = (0.5, 0.85)
_MOST_POINTS_IN_FLOAT = 0.2


def _relative_error(rough: Tensor, exact: Tensor) -> Tensor:
    return (rough - exact).square().mean() / (exact.var(0).mean() + 1e-12)


class Repair(Method):
    def __init__(self, quantised: bytes, unrounded: bytes, size: list[int], channels: int) -> None:
        graph = QdqGraph(quantised, unrounded)
        super().__init__(Network(graph, Blueprint("int8", 0, channels, size, [0.0], [1 / 255])), Teaching(), {})
        self.graphs = graph, QdqGraph(unrounded)

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        images, (rough, exact) = batch.images(self.network.size), self.graphs
        with torch.no_grad():
            taught = exact.values(images)
        rounded = rough.values(images)
        # A few logits say little about where the error arose; the features that the head reads say more.
        return {
            "soft targets": self.label_kind.soft_target_losses(
                rounded["logits"], taught["logits"], _TEMPERATURE
            ).mean(),
            "features": _relative_error(rounded[rough.pooled], taught[exact.pooled]),
        }


@torch.no_grad()
def sensitive_layers(quantised: bytes, unrounded: bytes, images: Tensor) -> list[tuple[str, ...]]:
    """Growing sets of operators around the activations whose rounding does most of the harm."""
    graph = QdqGraph(quantised, unrounded)
    points, exact = graph.rounding_points(), graph.values(images, only="")[graph.pooled]
    harm = {point: float(_relative_error(graph.values(images, point)[graph.pooled], exact)) for point in points}
    worst = sorted(harm, key=lambda point: -harm[point])[: max(1, int(_MOST_POINTS_IN_FLOAT * len(harm)))]
    print("the most harmful roundings:", {point: round(harm[point] / sum(harm.values()), 3) for point in worst})
    sets = []
    for share in _SHARES_IN_FLOAT:
        chosen = [p for i, p in enumerate(worst) if sum(harm[q] for q in worst[:i]) <= share * sum(harm.values())]
        sets.append(tuple(sorted({name for point in chosen for name in points[point]})))
    return list(dict.fromkeys(sets))
