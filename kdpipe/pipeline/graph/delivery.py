"""The stages from the trained student to the report."""

from kdpipe.errors import InputError
from kdpipe.files import Json
from kdpipe.pipeline.graph.budget import timing_conditions
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.catalog import family

_PLANNING_STAGES = ("method", "hardware", "budget", "resolve", "augment")


def plan(graph: Graph) -> None:
    spec, export, about, frames = graph.spec, graph.spec.export, graph.about("student"), graph.frames
    student, size, data = graph.stages["distill"], about["blueprint"]["size"], graph.labelled
    packed = spec.method == "apprentice" or family(about["blueprint"]["model"]) == "projection"
    if packed and (export.int8 is True or export.fp16):
        raise InputError("export: this student's weights have low precision already. Leave out int8 and fp16.")

    def add(name: str, task: str, settings: Json, inputs: dict[str, Stage], passes: float) -> None:
        """`passes` is about how many images the student is run on."""
        seconds, disk = 1 + passes * about["seconds"], 8 * about["parameters"]
        graph.add(Stage(name, task, settings, inputs, alone=name == "latency", seconds=seconds, disk=disk))

    held_out = graph.images["val"] + graph.images["test"]
    scored = [name for name, stage in graph.stages.items() if stage.kind in ("teacher_test", "distill", "baseline")]
    add("evaluate", "evaluate:evaluate", {}, graph.named(*scored, frames=frames), held_out)
    settings: Json = {"interface": graph.interface, "fp16": export.fp16, "packed": packed}
    settings["calibrated"] = not spec.is_data_free
    add("export", "export:export", settings, graph.named(data=data, student=student, frames=frames), 2 * held_out)
    if export.int8 and not (export.fp16 or packed):
        settings = {"max_loss": export.max_int8_loss, "required": export.int8 is True}
        settings |= {"augmentation": graph.augmentation, "size": size, "flops": about["flops"]}
        inputs = graph.named("unlabeled", "export", data=data, frames=frames)
        add("quantize", "export:quantize", settings, inputs, 20_000)
    teachers = {f"teacher{suffix}": graph.final_teacher(suffix) for suffix in graph.members}
    add("latency", "export:latency", timing_conditions(), graph.named("export", "quantize") | teachers, 5_000)
    licences = {name: terms for role, name in graph.model_names.items() if (terms := graph.about(role)["licence"])}
    names = {
        graph.about(role)["blueprint"]["model"]: graph.model_names[role] for role in ("student", *graph.companions)
    }
    card = {"names": names, "size": size, "licences": licences}
    settings = {"gates": spec.gates.model_dump(), "int8": export.int8, "device": graph.device}
    settings |= {"about": card, "interface": graph.interface}
    inputs = graph.named("export", "quantize", "latency", data=data, frames=frames)
    add("bundle", "deliver:bundle", settings, inputs, 0)
    _plan_report(graph)


def _plan_report(graph: Graph) -> None:
    shown = {name: stage for name, stage in graph.stages.items() if stage.kind not in _PLANNING_STAGES}
    edges = {name: sorted({other.name for other in stage.needs.values()}) for name, stage in shown.items()}
    context = graph.stages["data"].context if "data" in graph.stages else {}
    settings = {
        "graph": edges | {"report": ["evaluate", "bundle"]},
        "file names": context.get("source", {}).get("names"),
    }
    settings |= {"recipe": graph.recipe, "considered": graph.considered}
    graph.add(Stage("report", "deliver:report", settings, shown, context=context, seconds=2))
