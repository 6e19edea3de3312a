"""The stages that settle which networks are used."""

import copy
from pathlib import Path

from kdpipe.errors import InputError, some
from kdpipe.files import Json
from kdpipe.pipeline.graph import budget
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs import sizes
from kdpipe.specs.catalog import architecture, family, is_published, model_kind
from kdpipe.specs.model import Paired, Teacher
from kdpipe.specs.user_code import Read, digests

_UNSAID = ("data_mean", "data_std", "mean", "std", "weights", "pretrained", "named", "like_teacher")


def resolve(graph: Graph) -> None:
    spec, defaults, data = graph.spec, graph.defaults, graph.facts["data"]
    common = {"classes": len(data["classes"]), "interface": graph.interface}
    names = {f"teacher{suffix}": asked.model or defaults.effort.teacher for suffix, asked in graph.members.items()}
    wishes = {f"teacher{suffix}": _teacher_wish(graph, suffix, names[f"teacher{suffix}"]) for suffix in graph.members}
    model = _student_model(graph)
    names["student"], size = _automatic(graph, common) if model == "auto" else (model, defaults.student_size(model))
    names |= {f"companion_{number}": name for number, name in enumerate(_companions(graph, names["student"]), 1)}
    for role in names.keys() - wishes.keys():
        own_size = defaults.student_size(names[role]) if spec.method == "projection" else size
        wishes[role] = _student_wish(graph, names[role], own_size, data)
    if spec.init and spec.init.grows:
        wishes["student"] |= {"like_teacher": True, "size": None}
    pairing = {"init": _pairing(spec.init, spec.init.method)} if spec.init and not spec.init.grows else {}
    if "maps" in graph.objective.needs:
        pairing["distill"] = _pairing(spec.distill, spec.method.rpartition(":")[2]) | {"spatial": True}
    _settle(graph, names, wishes, common | {"pairing": pairing, "cuts": spec.method == "rocket"})


def resolve_without_data(graph: Graph) -> None:
    spec, asked = graph.spec, graph.spec.teachers[0]
    assert asked.model
    if model_kind(asked.model) == "source" and not asked.image_size:
        raise InputError("teacher: without images, nothing shows its input size. Give teacher.image_size.")
    student = spec.student.model or sizes.smaller(asked.model) or graph.defaults.effort.student
    names = {"teacher": asked.model, "student": student}
    blank = {"classes": [None, None], "shape": [0, 0, 1], "mean": None, "std": None}
    its = _asked_of(graph, asked, _wish(graph, asked.model, [28 if family(asked.model) == "mlp" else 32] * 2, blank))
    own = _student_wish(graph, student, spec.data.image_size, blank) | {"like_teacher": True, "classes": None}
    _settle(
        graph,
        names,
        {"teacher": its, "student": own},
        {"interface": graph.asked_interface, "pairing": {}, "cuts": False},
    )


def _settle(graph: Graph, names: dict[str, str], wishes: Json, settings: Json) -> None:
    methods = [part for part in graph.objective.parts if "imports" in part]
    settings = (
        settings | wishes | {"roles": list(names)} | ({"user_methods": copy.deepcopy(methods)} if methods else {})
    )
    facts = graph.inputs.settle(Stage("resolve", "resolve:models", settings), graph.settle, graph.stages)
    graph.facts["resolve"], read = facts, dict(facts.get("reads", []))
    for part in methods:
        if found := digests([Read(*each) for each in read[part["method"]]]):
            part["reads"] = found
    for role, name in names.items():
        about, member = graph.about(role), graph.members.get(role.removeprefix("teacher"))
        graph.notes += about.get("notes", [])
        origin = member.origin if member else "pretrained" if wishes[role]["pretrained"] else "from scratch"
        shown = graph.model_names[role] = Path(name).name if model_kind(name) in ("source", "onnx") else name
        (height, width), millions = about["blueprint"]["size"], about["parameters"] / 1e6
        graph.recipe[role] = f"{shown}, {origin}, {height} x {width} px, {millions:.2f}M parameters"
    size, asked_size = graph.about("student")["blueprint"]["size"], graph.spec.data.image_size
    if asked_size and size != asked_size:
        raise InputError(f"A grown student keeps its teacher's input size, {size}. Remove data.image_size.")
    for role in ("student", *(graph.companions if graph.spec.method == "mutual" else ())):
        _check_device_timings(graph, role)


def _pairing(block: Paired, method: str) -> Json:
    return block.model_dump(include={"teacher_layers", "student_layers"}) | {"method": method}


def _student_model(graph: Graph) -> str:
    spec, asked, first = graph.spec, graph.spec.student.model, graph.spec.teachers[0]
    if spec.init and spec.init.grows:
        return sizes.grown(first.model or graph.defaults.effort.teacher, asked, spec.init.method)
    if spec.method == "projection":
        return asked if asked and family(asked) == "projection" else "projection_net"
    if spec.method == "born_again" and not asked and first.model and not first.is_onnx:
        return first.model
    return asked or graph.defaults.effort.student


def _companions(graph: Graph, student: str) -> list[str]:
    spec, options = graph.spec, graph.objective.options
    if spec.method == "projection":
        ordinary = None if spec.student.model in (student, "auto") else spec.student.model
        if ordinary and not options["trainer"]:
            graph.notes.append(f"projection delivers a {student}, so student.model serves as its trainer.")
        return [options["trainer"] or ordinary or "cifar_resnet8"]
    return options.get("peers") or [student] if spec.method in ("mutual", "rocket") else []


def _wish(graph: Graph, model: str, size: list[int] | None, data: Json) -> Json:
    """What the resolve stage is asked to make a blueprint of."""
    wish: Json = dict.fromkeys(_UNSAID)
    wish |= {"size": size, "usual_size": size, "classes": len(data["classes"]), "channels": data["shape"][2]}
    if not is_published(model):
        wish |= {"data_mean": data["mean"], "data_std": data["std"]}
    return wish | graph.inputs.model(model)


def _student_wish(graph: Graph, model: str, size: list[int] | None, data: Json) -> Json:
    pretrained = is_published(model) and graph.spec.student.pretrained is not False
    return _wish(graph, model, size, data) | {"pretrained": pretrained}


def _teacher_wish(graph: Graph, suffix: str, model: str) -> Json:
    asked, data = graph.members[suffix], graph.facts[graph.teacher_data(suffix)]
    return _asked_of(graph, asked, _wish(graph, model, graph.defaults.teacher_size(asked, model, data), data))


def _asked_of(graph: Graph, asked: Teacher, wish: Json) -> Json:
    wish |= {"size": asked.image_size, "mean": asked.mean, "std": asked.std}
    wish |= {"pretrained": asked.origin == "pretrained", "weights": asked.weights and graph.inputs.file(asked.weights)}
    seldom: Json = {"weights_key": asked.weights_key, "output": asked.output}
    seldom["bgr"] = asked.channel_order and asked.channel_order == "bgr"
    wish |= {key: value for key, value in seldom.items() if value is not None}
    return wish | ({"classes": len(asked.classes), "named": True} if asked.classes else {})


def _automatic(graph: Graph, common: Json) -> tuple[str, list[int]]:
    gates, export = graph.spec.gates, graph.spec.export
    int8 = export.int8 is True or (export.int8 and gates.max_size_mb)
    settings = {
        "candidates": [
            _wish(graph, each["model"], each["size"], graph.facts["data"]) for each in graph.defaults.candidates()
        ],
        "other_precision": "fp16" if export.fp16 else "int8" if int8 else None,
    }
    measured = graph.settle(
        Stage("budget", "budget:time_candidates", common | budget.timing_conditions() | settings, alone=True)
    )
    chosen, graph.considered = budget.pick(measured, gates, export, graph.device)
    graph.recipe["budget"] = f"{chosen['name']}, the most promising that fits of {len(graph.considered)} candidates"
    return chosen["model"], chosen["size"]


def _check_device_timings(graph: Graph, role: str) -> None:
    export, blueprint = graph.spec.export, graph.about(role)["blueprint"]
    precision = "fp16" if export.fp16 else "int8" if export.int8 is True else "float"
    needed = architecture(blueprint["model"], blueprint["size"], precision)
    if graph.device and needed not in graph.device["latency_ms"]:
        raise InputError(
            f'export.device_timings has no figure for "{needed}", only for {some(graph.device["latency_ms"], 3)}. '
            "Run without the setting first, and benchmark that bundle on the device."
        )
