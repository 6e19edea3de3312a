"""The stages that settle which networks are used."""

from pathlib import Path

from kdpipe.errors import InputError, some
from kdpipe.files import Json
from kdpipe.pipeline.graph import budget
from kdpipe.pipeline.graph.state import Graph, timing_conditions
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.catalog import architecture, model_kind
from kdpipe.specs.recipe import is_published


def resolve(graph: Graph) -> None:
    spec, defaults = graph.spec, graph.defaults
    common = {"classes": len(graph.facts["data"]["classes"]), "interface": graph.interface}
    names = {"teacher": spec.teacher.model or defaults.effort.teacher}
    model = spec.student.model or defaults.effort.student
    names["student"], size = _automatic(graph, common) if model == "auto" else (model, defaults.student_size(model))
    pretrained = is_published(names["student"]) and spec.student.pretrained is not False
    settings = {
        "student": _wish(graph, names["student"], size) | {"pretrained": pretrained},
        "teacher": _teacher_wish(graph, names["teacher"]) if spec.needs_teacher else None,
        "init": spec.init and spec.init.model_dump(include={"method", "teacher_layers", "student_layers"}),
    }
    graph.settle(Stage("resolve", "resolve:models", common | settings))
    origins = {"teacher": spec.teacher.origin, "student": "pretrained" if pretrained else "from scratch"}
    for role, name in names.items():
        if about := graph.about(role):
            shown = graph.model_names[role] = Path(name).name if model_kind(name) in ("source", "onnx") else name
            (height, width), millions = about["blueprint"]["size"], about["parameters"] / 1e6
            graph.recipe[role] = f"{shown}, {origins[role]}, {height} x {width} px, {millions:.2f}M parameters"
    _check_device_timings(graph)


def _wish(graph: Graph, model: str, size: list[int], source: str = "data") -> Json:
    """What the resolve stage is asked to make a blueprint of."""
    data = graph.facts[source]
    wish: Json = dict.fromkeys(("data_mean", "data_std", "mean", "std", "weights", "pretrained", "named"))
    wish |= {"size": size, "usual_size": size, "classes": len(data["classes"]), "channels": data["shape"][2]}
    if not is_published(model):
        wish |= {"data_mean": data["mean"], "data_std": data["std"]}
    return wish | graph.inputs.model(model)


def _teacher_wish(graph: Graph, model: str) -> Json:
    asked, source = graph.spec.teacher, graph.teacher_data
    wish = _wish(graph, model, graph.defaults.teacher_size(model, graph.facts[source]), source)
    wish |= {"size": asked.image_size, "mean": asked.mean, "std": asked.std}
    wish |= {"pretrained": asked.origin == "pretrained", "weights": asked.weights and graph.inputs.file(asked.weights)}
    return wish | ({"classes": len(asked.classes), "named": True} if asked.classes else {})


def _automatic(graph: Graph, common: Json) -> tuple[str, list[int]]:
    gates, export = graph.spec.gates, graph.spec.export
    int8 = export.int8 is True or (export.int8 and gates.max_size_mb)
    settings = {
        "candidates": [_wish(graph, each["model"], each["size"]) for each in graph.defaults.candidates()],
        "other_precision": "fp16" if export.fp16 else "int8" if int8 else None,
    }
    measured = graph.settle(Stage("budget", "resolve:budget", common | timing_conditions() | settings, alone=True))
    chosen, graph.considered = budget.pick(measured, gates, export, graph.device)
    graph.recipe["budget"] = f"{chosen['name']}, the most promising that fits of {len(graph.considered)} candidates"
    return chosen["model"], chosen["size"]


def _check_device_timings(graph: Graph) -> None:
    export, blueprint = graph.spec.export, graph.about("student")["blueprint"]
    precision = "fp16" if export.fp16 else "int8" if export.int8 is True else "float"
    needed = architecture(blueprint["model"], blueprint["size"], precision)
    if graph.device and needed not in graph.device["latency_ms"]:
        raise InputError(
            f'export.device_timings has no figure for "{needed}", only for {some(graph.device["latency_ms"], 3)}. '
            "Run without the setting first, and benchmark that bundle on the device."
        )
