"""A graph as it is being planned."""

from collections.abc import Callable
from functools import cached_property

from kdpipe.errors import InputError
from kdpipe.files import Json
from kdpipe.pipeline.graph.inputs import Inputs, Memo, device_timings
from kdpipe.pipeline.graph.objective import Objective, settle_objective
from kdpipe.pipeline.graph.sources import Sources
from kdpipe.pipeline.stage import Stage
from kdpipe.pipeline.store import Store
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.model import Spec, Teacher, Training
from kdpipe.specs.recipe import Recipe

_STEP_COST = 4  # a training step, in forward passes
_TRAINING_BYTES = 52  # for each parameter: the weights, and three checkpoints with the optimiser's state


class Graph:
    """`settle` builds a stage whose facts the rest of the graph depends on. A sweep's graphs share `memo`."""

    def __init__(self, spec: Spec, store: Store, settle: Callable[[Stage], None], memo: Memo, devices: int) -> None:
        self.spec, self._store, self._settle, self.memo, self.devices = spec, store, settle, memo, devices
        self.inputs = Inputs(store, memo)
        self.sources = Sources(spec.data, store, [each.data for each in spec.teachers], memo)
        self.stages: dict[str, Stage] = {}
        self.facts: dict[str, Json] = {}
        """Of the stages that have been settled."""
        self.images: dict[str, int] = {}
        self.augmentation: Json = {}
        self.rare_detail = False
        """Whether a rare class seems to differ by a small detail, as flawed parts do."""
        self.notes = self.sources.notes
        self.recipe: dict[str, str] = {}
        """What the defaults resolved to, in words."""
        self.model_names: dict[str, str] = {}
        self.considered: list[str] = []

    def add(self, stage: Stage) -> None:
        self.stages[stage.name] = stage

    def settle(self, stage: Stage) -> Json:
        self.add(stage)
        self._settle(stage)
        self.facts[stage.name] = self.memo.once(stage.id, lambda: self._store.facts(stage.id))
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
        return Recipe(self.spec, self.facts.get("data", {}), self.settle(Stage("hardware", "resolve:machine", {})))

    @cached_property
    def device(self) -> Json | None:
        path = self.spec.export.device_timings
        return device_timings(path) if path else None

    @cached_property
    def objective(self) -> Objective:
        return settle_objective(self)

    @property
    def needs_teacher(self) -> bool:
        return bool(self.objective.needs or self.spec.init)

    @cached_property
    def members(self) -> dict[str, Teacher]:
        """The teachers that come from the spec, by the suffix of their stages' names."""
        first_generation = self.spec.method == "born_again" and not (self.spec.teachers[0].model or self.spec.init)
        asked = self.spec.teachers if self.needs_teacher and not first_generation else []
        return {f"_{number}" if number > 1 else "": each for number, each in enumerate(asked, 1)}

    @property
    def teachers(self) -> dict[str, Json]:
        """Facts about each teacher, by suffix. Without a teacher from the spec, it is a student."""
        return {suffix: self.about(f"teacher{suffix}") for suffix in self.members} or {"": self.about("student")}

    @property
    def companions(self) -> list[str]:
        return [role for role in self.model_names if role.startswith("companion")]

    @property
    def has_own_code(self) -> bool:
        """Whether a user's Python file or an ONNX teacher takes part in a training step."""
        models = (self.about(role)["blueprint"]["model"] for role in self.model_names)
        own_models = any(model_kind(model) in ("source", "onnx") for model in models)
        return own_models or any("imports" in part for part in self.objective.parts)

    def teacher_data(self, suffix: str) -> str:
        """The name of the stage that a teacher is trained on."""
        return f"teacher_data{suffix}" if f"teacher_data{suffix}" in self.stages else "data"

    def final_teacher(self, suffix: str = "") -> Stage:
        return self.stages.get(f"finetune{suffix}") or self.stages[f"teacher{suffix}"]

    @property
    def labelled(self) -> Stage:
        """The stage with the images that the student is calibrated and scored on."""
        return self.stages.get("generated") or self.stages["data"]

    @property
    def frames(self) -> Stage:
        return self.stages.get("generated") or self.stages.get("frames") or self.stages["data"]

    @property
    def channels(self) -> int:
        """Of the delivered file's input."""
        if self.spec.is_data_free:
            return int(self.about("teacher")["blueprint"]["channels"])
        return int(self.facts["data"]["shape"][2])

    @property
    def transfer_images(self) -> int:
        """How many images a teacher can teach on."""
        return self.images["train"] + self.images.get("unlabeled", 0)

    @property
    def pretrained_student(self) -> bool:
        return bool(self.stages["resolve"].settings["student"]["pretrained"])

    def schedule(self, asked: Training, images: int, share: float = 1) -> Json:
        """For a stage that trains the student."""
        about = self.about("student")
        return self.defaults.schedule(asked, about, images, self.pretrained_student, self.spec.seed, share)

    @property
    def student_images(self) -> int:
        """Only a method that has a teacher can use unlabelled images."""
        return self.transfer_images if self.objective.needs else self.images["train"]

    @cached_property
    def student_schedule(self) -> Json:
        return self.schedule(self.spec.distill, self.student_images)

    @property
    def asked_interface(self) -> Json:
        return self.spec.export.model_dump(include={"opset", "input", "batch"}) | {"fit": self.spec.data.fit}

    @property
    def interface(self) -> Json:
        pixel_range = self.facts.get("data", {}).get("pixel_range")
        return (
            self.asked_interface | {"channels": self.channels} | ({"pixel_range": pixel_range} if pixel_range else {})
        )

    def add_training(
        self,
        name: str,
        task: str,
        settings: Json,
        inputs: dict[str, Stage],
        about: Json,
        what: str = "labels",
        uses: dict[str, Stage] | None = None,
        teachers: dict[str, Json] | None = None,
    ) -> None:
        """A stage that runs the training loop on the network that `about` describes, and its line in the recipe."""
        schedule, needs, teachers = settings["schedule"], inputs | (uses or {}), teachers or self.teachers
        if schedule["batch_size"] < 2 * self.devices:
            raise InputError(f"{name}: a batch of {schedule['batch_size']} is too small for {self.devices} devices.")
        images = sum(self.facts[needs[role].name]["images"]["train"] for role in ("data", "unlabeled") if role in needs)
        live = sum(each["seconds"] for each in teachers.values()) if "needs" in settings and "teacher" in needs else 0
        trained = about["seconds"] * (1 + len(settings.get("companions", [])))
        seconds, disk = (
            schedule["epochs"] * images * (_STEP_COST * trained + live),
            _TRAINING_BYTES * about["parameters"],
        )
        context = {"flops": about["flops"], "about": about, "teachers": teachers, "own_code": self.has_own_code}
        settings = settings | {"augmentation": self.augmentation} | ({"backdrops": True} if self.rare_detail else {})
        self.add(Stage(name, task, settings, inputs, uses or {}, context, parallel=True, seconds=seconds, disk=disk))
        what = f"{settings['layers']} layers" if "layers" in settings else what
        line = "{what}, {epochs} epochs, batch {batch_size}, {optimizer} at {lr:g}".format(what=what, **schedule)
        self.recipe[name] = "; ".join(filter(None, [self.recipe.get(name), line]))
