"""Turns a spec into stages. It imports no torch: what needs torch is settled by quick stages, and read back."""

from kdpipe.pipeline.graph import augment, data, data_free, delivery, models, student, teacher
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage


def complete(graph: Graph) -> list[Stage]:
    """Every stage, each after those it needs."""
    if "no data" in graph.objective.needs:
        data_free.plan(graph)
    else:
        data.read(graph)
        models.resolve(graph)
        augment.decide(graph)
        data.plan_frames(graph)
        teacher.plan(graph)
        student.plan(graph)
    delivery.plan(graph)
    return list(graph.stages.values())
