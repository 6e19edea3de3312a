"""Settles which methods train the student, with which settings, and what they need of a teacher."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kdpipe.errors import InputError, did_you_mean
from kdpipe.files import Json
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.methods import METHODS, SETTINGS, MethodInfo, Setting
from kdpipe.specs.model import MethodSettings
from kdpipe.specs.recipe import method_defaults

if TYPE_CHECKING:
    from kdpipe.pipeline.graph.state import Graph


@dataclass
class Objective:
    parts: list[Json] = field(default_factory=list)
    """Each method's `method` and `options`, the main one first."""
    needs: set[str] = field(default_factory=set)
    words: list[str] = field(default_factory=list)

    @property
    def options(self) -> Json:
        options: Json = self.parts[0]["options"]
        return options

    @property
    def is_live(self) -> bool:
        return bool(self.needs & {"live outputs", "maps"})


def settle_objective(graph: "Graph") -> Objective:
    distill, objective = graph.spec.distill, Objective()
    asked: dict[str, MethodSettings] = {graph.spec.method: distill, **distill.add}
    for name, block in asked.items():
        info, identity = (METHODS[name], {"method": name}) if name in METHODS else _users_own(graph, name)
        options = _options(graph, name, info, block)
        need = info.need(options)
        objective.parts.append(identity | {"options": options})
        objective.needs |= {need} - {"nothing"}
        shown = [f"{key} {value:g}" for key, value in options.items() if type(value) is float and value not in (0, 1)]
        objective.words.append(name.rpartition(":")[2] + (f" ({', '.join(shown)})" if shown else ""))
        _check(graph, name, info, need)
    if distill.views not in (None, "live") and objective.is_live:
        graph.notes.append("The teacher runs at every step to give its feature maps, so distill.views is not used.")
    if len(graph.spec.teachers) > 1 and (graph.spec.init or graph.spec.method == "born_again"):
        name = graph.spec.init.method if graph.spec.init else "born_again"
        raise InputError(f"{name} needs a single teacher, not an ensemble.")
    return objective


def _users_own(graph: "Graph", name: str) -> tuple[MethodInfo, Json]:
    file = graph.inputs.model(name)
    identity = {"method": file["model"], "imports": file["imports"]}
    number = sum(stage.kind == "method" for stage in graph.stages.values())
    stage = Stage(f"method_{number + 1}" if number else "method", "resolve:method", identity)
    said = graph.inputs.settle(stage, graph.settle, graph.stages)
    settings = {key: Setting(type(value), value, "") for key, value in said["settings"].items()}
    alternates = "it takes several updates a step" if said["own_updates"] else ""
    if alternates and name != graph.spec.method:
        raise InputError(f"distill.add: {name} can only be the main method, since {alternates}.")
    return MethodInfo("", "", said["needs"], settings | {"weight": SETTINGS["weight"]}, "", alternates), identity


def _options(graph: "Graph", name: str, info: MethodInfo, block: MethodSettings) -> Json:
    given = {key: value for key in SETTINGS if (value := getattr(block, key)) is not None}
    # Not refused, so that one spec can be run or swept with several methods.
    if unused := [key for key in given if key not in info.settings]:
        graph.notes.append(f"{name} has no use for {', '.join(unused)}.")
    for key, value in block.settings.items():
        if name in METHODS or key not in info.settings:
            hint = " A built-in method's settings stand beside its name." if name in METHODS else ""
            raise InputError(f'settings: {name} has no "{key}" there.{hint or did_you_mean(key, info.settings)}')
        kind = info.settings[key].kind
        if type(value) not in (kind, int if kind is float else kind) and kind is not type(None):
            raise InputError(f"settings.{key}: {name} wants {kind.__name__}, not {type(value).__name__}.")
    defaults = {key: setting.default for key, setting in info.settings.items()}
    if name in METHODS:
        defaults |= method_defaults(graph.spec, {key: given[key] for key in given if key in info.settings})
    return {key: (defaults | given | block.settings)[key] for key in info.settings}


def _check(graph: "Graph", name: str, info: MethodInfo, need: str) -> None:
    spec = graph.spec
    if need in ("maps", "network", "no data"):
        if len(spec.teachers) > 1:
            raise InputError(f"{name} works on the inside of a single teacher, so it cannot use an ensemble.")
        if spec.teachers[0].is_onnx:
            raise InputError(f"{name} works on the inside of the teacher, and an ONNX file gives outputs only.")
    if need == "maps" and spec.method == "born_again":
        raise InputError(f"{name} pairs the layers of one teacher, and born_again has another in each generation.")
    if need == "live outputs" and spec.distill.views not in (None, "live"):
        raise InputError(f"{name} shows the teacher new images at every step, so distill.views cannot be stored.")
    if graph.devices > 1 and info.why_not_sharded:
        raise InputError(f"{name} cannot train on several devices, since {info.why_not_sharded}. Leave out --devices.")
