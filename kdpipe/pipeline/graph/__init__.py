"""Turns a spec into stages. It imports no torch: what needs torch is settled by quick stages, and read back."""

from kdpipe.pipeline.graph import augment, data, delivery, models, student, teacher
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage


def complete(graph: Graph) -> list[Stage]:
    """Every stage, each after those it needs."""
    data.read(graph)
    models.resolve(graph)
    augment.decide(graph)
    data.plan_frames(graph)
    if graph.spec.needs_teacher:
        teacher.plan(graph)
    elif "teacher" in graph.spec.model_fields_set or graph.spec.data.unlabeled:
        graph.notes.append(f'"{graph.spec.distill.method}" needs no teacher, so it and unlabelled images are skipped.')
    student.plan(graph)
    delivery.plan(graph)
    return list(graph.stages.values())
