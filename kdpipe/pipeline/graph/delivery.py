"""The stages from the trained student to the report."""

from kdpipe.data.listing import short_name
from kdpipe.files import Json, digest_of
from kdpipe.pipeline.graph.state import Graph, timing_conditions
from kdpipe.pipeline.stage import Stage

_PLANNING_STAGES = ("hardware", "budget", "resolve", "augment")


def plan(graph: Graph) -> None:
    export, about, frames = graph.spec.export, graph.about("student"), graph.frames
    student, size = graph.stages["distill"], about["blueprint"]["size"]

    def add(name: str, task: str, settings: Json, inputs: dict[str, Stage], passes: float) -> None:
        """`passes` is about how many images the student is run on."""
        seconds, disk = 1 + passes * about["seconds"], 8 * about["parameters"]
        graph.add(Stage(name, task, settings, inputs, alone=name == "latency", seconds=seconds, disk=disk))

    held_out = graph.images["val"] + graph.images["test"]
    add(
        "evaluate",
        "evaluate:evaluate",
        {},
        graph.named("teacher_test", "baseline", student=student, frames=frames),
        held_out,
    )
    settings: Json = {"interface": graph.interface, "fp16": export.fp16}
    add("export", "export:export", settings, graph.named("data", student=student, frames=frames), 2 * held_out)
    if export.int8 and not export.fp16:
        settings = {"max_loss": export.max_int8_loss, "required": export.int8 is True}
        settings |= {"augmentation": graph.augmentation, "size": size, "flops": about["flops"]}
        add("quantize", "export:quantize", settings, graph.named("data", "unlabeled", "export", frames=frames), 20_000)
    timed = graph.named("export", "quantize", teacher=graph.final_teacher)
    add("latency", "export:latency", timing_conditions(), timed, 5_000)
    licences = {name: graph.about(role)["licence"] for role, name in graph.model_names.items()}
    card = {"student": graph.model_names["student"], "size": size, "licences": {k: v for k, v in licences.items() if v}}
    settings = {"gates": graph.spec.gates.model_dump(), "int8": export.int8, "device": graph.device}
    settings |= {"about": card, "interface": graph.interface}
    add("bundle", "deliver:bundle", settings, graph.named("data", "export", "quantize", "latency", frames=frames), 0)
    _plan_report(graph)


def _plan_report(graph: Graph) -> None:
    shown = {name: stage for name, stage in graph.stages.items() if name not in _PLANNING_STAGES}
    edges = {name: sorted({other.name for other in stage.needs.values()}) for name, stage in shown.items()}
    context = graph.stages["data"].context
    names = [short_name(row[1], context["source"]["root"]) for row in context["source"]["entries"]]
    settings = {"graph": edges | {"report": ["evaluate", "bundle"]}, "file names": digest_of(names)}
    settings |= {"recipe": graph.recipe, "considered": graph.considered}
    graph.add(Stage("report", "deliver:report", settings, shown, context=context, seconds=2))
