"""A planner is a generator. It yields stages and remarks, and returns what later planners need.

A quick stage is built when it is yielded, so the planner can read its facts on the next line.
"""

from collections.abc import Generator
from dataclasses import field
from typing import TypeVar

from kdpipe.facts.data import Augmentation, DataFacts
from kdpipe.facts.delivery import Interface, Timings
from kdpipe.facts.models import Hardware, Layer, ModelFacts
from kdpipe.facts.training import MethodChoice, Workload
from kdpipe.pipeline.stage import AnyStage, Facts, Inputs, Settings, Stage, StageKind
from kdpipe.planning.files import Files
from kdpipe.planning.sources import Listed
from kdpipe.recipe.schedules import Learner, Schedules
from kdpipe.record import Record
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.methods import Need
from kdpipe.specs.model import Spec, Teacher

T = TypeVar("T")


class Remarks(Record):
    """What planning has to tell the user."""

    notes: list[str] = field(default_factory=list)
    recipe: dict[str, str] = field(default_factory=dict)
    """What the defaults resolved to, in words."""
    images: dict[str, int] = field(default_factory=dict)
    considered: list[str] = field(default_factory=list)
    listed: Listed | None = None

    def __add__(self, later: "Remarks") -> "Remarks":
        """A line of the recipe that begins with a semicolon goes on from the earlier one."""
        lines = {name: self.recipe[name] + line if line[0] == ";" else line for name, line in later.recipe.items()}
        notes, recipe, images = self.notes + later.notes, self.recipe | lines, self.images | later.images
        return Remarks(notes, recipe, images, self.considered + later.considered, self.listed or later.listed)


Steps = Generator[AnyStage | Remarks, None, T]


class Planning(Record):
    spec: Spec
    files: Files
    devices: int
    device_timings: Timings | None

    def stage(
        self,
        kind: StageKind[Settings, Inputs, Facts],
        settings: Settings,
        inputs: Inputs,
        name: str = "",
        seconds: float = 0.0,
        disk: int = 0,
    ) -> Stage[Facts]:
        return Stage(kind, name or kind.names[0], settings, inputs, self.files.store.folder, seconds, disk)

    def interface(self, channels: int, data: DataFacts | None) -> Interface:
        export = self.spec.export
        return Interface(
            channels, self.spec.data.fit, export.opset, export.input, export.batch, data.pixel_range if data else None
        )


class Objective(Record):
    """What trains the student."""

    methods: list[MethodChoice]
    """The main one first."""
    needs: set[Need]
    words: str
    teachers: list[Teacher]
    """Those of the spec that are used."""

    @property
    def is_live(self) -> bool:
        return bool(self.needs & {"live outputs", "maps"})


class Model(Record):
    name: str
    """As the user knows it."""
    facts: ModelFacts
    pretrained: bool

    @property
    def learner(self) -> Learner:
        return Learner.of(self.facts, self.pretrained)

    def in_words(self, origin: str) -> str:
        height, width = self.facts.blueprint.size
        return f"{self.name}, {origin}, {height} x {width} px, {self.facts.parameters / 1e6:.2f}M parameters"


class Models(Record):
    teachers: list[Model]
    student: Model
    companions: list[Model]
    pairs: dict[str, list[list[Layer]]]
    """By block: the teacher's layer and the student's."""
    methods: list[MethodChoice]
    """The objective's, with the files that they read."""

    @property
    def all(self) -> list[Model]:
        return [*self.teachers, self.student, *self.companions]

    def workload(self, trained: ModelFacts, teachers: list[ModelFacts] | None = None) -> Workload:
        has_files = any(model_kind(model.facts.blueprint.model).is_file for model in self.all)
        return Workload(trained, teachers or [], has_files or any(each.imports for each in self.methods))


class Datasets(Record):
    main: Stage[DataFacts]
    unlabeled: Stage[DataFacts] | None
    of_teachers: list[Stage[DataFacts]]

    @property
    def labelled(self) -> int:
        """How many training images have a label."""
        return self.main.facts.images["train"]

    @property
    def teachable(self) -> int:
        if not self.unlabeled:
            return self.labelled
        return self.labelled + (self.unlabeled.facts.pool or self.unlabeled.facts.images["train"])


class Setup(Record):
    """All that the quick stages have settled, for planning those that train."""

    planning: Planning
    hardware: Hardware
    objective: Objective
    data: Datasets
    models: Models
    frames: AnyStage
    """The held-out images. Until the teachers are planned, they are those of the data stage."""
    augmentation: Augmentation
    rare_detail: bool
    scarce_flaws: bool
    """Whether, besides, few images have any such detail."""
    delivered_size: list[int] | None
    """The student's input size on the device, where it is not the training size."""
    freezes_lower: bool

    @property
    def spec(self) -> Spec:
        return self.planning.spec

    @property
    def schedules(self) -> Schedules:
        return Schedules(
            self.spec,
            self.hardware,
            self.rare_detail,
            self.scarce_flaws,
            self.freezes_lower,
            bool(self.data.main.facts.folds),
        )
