"""A graph as it is being planned."""

import importlib.metadata
import platform
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from kdpipe.files import Json
from kdpipe.pipeline.graph.inputs import Inputs, device_timings
from kdpipe.pipeline.stage import Stage
from kdpipe.pipeline.store import Store
from kdpipe.specs.model import Spec
from kdpipe.specs.recipe import Recipe

_STEP_COST = 4  # a training step, in forward passes
_TRAINING_BYTES = 52  # for each parameter: the weights, and three checkpoints with the optimiser's state


class Graph:
    """`settle` builds a stage whose facts the rest of the graph depends on."""

    def __init__(self, spec: Spec, store: Store, settle: Callable[[Stage], None]) -> None:
        self.spec, self._store, self._settle = spec, store, settle
        self.inputs = Inputs(spec.data, store, [spec.teacher.data])
        self.stages: dict[str, Stage] = {}
        self.facts: dict[str, Json] = {}
        """Of the stages that have been settled."""
        self.images: dict[str, int] = {}
        self.augmentation: Json = {}
        self.notes = self.inputs.notes
        self.recipe: dict[str, str] = {}
        """What the defaults resolved to, in words."""
        self.model_names: dict[str, str] = {}
        self.considered: list[str] = []

    def add(self, stage: Stage) -> None:
        self.stages[stage.name] = stage

    def settle(self, stage: Stage) -> Json:
        self.add(stage)
        self._settle(stage)
        self.facts[stage.name] = self._store.facts(stage.id)
        return self.facts[stage.name]

    def named(self, *names: str, **roles: Stage | None) -> dict[str, Stage]:
        """Those of these stages that the graph has."""
        found = {name: self.stages.get(name) for name in names} | roles
        return {role: stage for role, stage in found.items() if stage}

    def about(self, role: str) -> Json:
        """What the resolve stage found out about the teacher or the student."""
        return dict(self.facts["resolve"].get(role, {}))

    @cached_property
    def defaults(self) -> Recipe:
        return Recipe(self.spec, self.facts["data"], self.settle(Stage("hardware", "resolve:machine", {})))

    @cached_property
    def device(self) -> Json | None:
        path = self.spec.export.device_timings
        return device_timings(path) if path else None

    @property
    def teacher_data(self) -> str:
        """The name of the stage that a teacher is trained on."""
        return "teacher_data" if "teacher_data" in self.stages else "data"

    @property
    def final_teacher(self) -> Stage | None:
        return self.stages.get("finetune") or self.stages.get("teacher")

    @property
    def frames(self) -> Stage:
        return self.stages.get("frames") or self.stages["data"]

    @property
    def transfer_images(self) -> int:
        """How many images a teacher can teach on."""
        return self.images["train"] + self.images.get("unlabeled", 0)

    @property
    def pretrained_student(self) -> bool:
        return bool(self.stages["resolve"].settings["student"]["pretrained"])

    @cached_property
    def student_schedule(self) -> Json:
        flops, spec = self.about("student")["flops"], self.spec
        return self.defaults.schedule(spec.distill, flops, self.transfer_images, self.pretrained_student, spec.seed)

    @property
    def interface(self) -> Json:
        fixed = self.spec.export.model_dump(include={"opset", "input", "batch"})
        return fixed | {"channels": self.facts["data"]["shape"][2], "fit": self.spec.data.fit}

    def add_training(
        self, name: str, task: str, settings: Json, inputs: dict[str, Stage], uses: dict[str, Stage] | None = None
    ) -> None:
        """A stage that runs the training loop, with its estimates and its line in the recipe."""
        trains_teacher, schedule, teacher = task.startswith("teacher:"), settings["schedule"], self.about("teacher")
        about, needs = teacher if trains_teacher else self.about("student"), inputs | (uses or {})
        images = sum(self.facts[needs[role].name]["images"]["train"] for role in ("data", "unlabeled") if role in needs)
        live = teacher["seconds"] if "teacher" in needs and not trains_teacher else 0
        seconds = schedule["epochs"] * images * (_STEP_COST * about["seconds"] + live)
        context, disk = {"flops": about["flops"], "about": teacher}, _TRAINING_BYTES * about["parameters"]
        settings = settings | {"augmentation": self.augmentation}
        self.add(Stage(name, task, settings, inputs, uses or {}, context, seconds=seconds, disk=disk))
        what = settings.get("method") or f"{settings.get('layers', 'all')} layers"
        line = "{what}, {epochs} epochs, batch {batch_size}, {optimizer} at {lr:g}".format(what=what, **schedule)
        self.recipe[name] = "; ".join(filter(None, [self.recipe.get(name), line]))


def timing_conditions() -> Json:
    """What a latency depends on, besides the model."""
    runtimes = ("onnxruntime", "onnxruntime-gpu")
    versions = [found.version for name in runtimes for found in importlib.metadata.distributions(name=name)]
    cpuinfo = Path("/proc/cpuinfo")
    model = re.findall(r"(?m)^(?:model name|CPU part|Model)\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return {
        "processor": [platform.machine(), *sorted(set(model) or [platform.processor()])],
        "onnxruntime": versions[:1],
    }
