"""The stages from the trained student to the report."""

from collections.abc import Sequence
from dataclasses import field
from typing import cast

from kdpipe.errors import InputError, some
from kdpipe.facts.data import Augmentation, DataFacts, LabelledFacts, Source
from kdpipe.facts.delivery import (
    BundleFacts,
    Card,
    FileFacts,
    Gain,
    Int8Search,
    Interface,
    LatencyFacts,
    ReportFacts,
    Timings,
)
from kdpipe.facts.models import Blueprint
from kdpipe.facts.training import NetworkFacts, Scores
from kdpipe.pipeline.stage import AnyStage, Facts, Inputs, Settings, Stage, StageKind
from kdpipe.planning.context import Models, Planning, Remarks, Steps
from kdpipe.recipe.delivery import formats, needs_int8
from kdpipe.record import UNHASHED, Built, Nothing, Record
from kdpipe.specs.catalog import architecture, family
from kdpipe.specs.model import Gates
from kdpipe.stages.budget import TimingConditions, timing_conditions
from kdpipe.stages.teacher import ScoreFacts


class Trained(Record):
    """What training leaves for delivery."""

    models: Models
    student: Stage[NetworkFacts]
    data: Stage[LabelledFacts]
    frames: AnyStage
    held_out: int
    interface: Interface
    teachers: list[Stage[NetworkFacts]]
    teacher_tests: list[Stage[ScoreFacts]]
    baseline: Stage[NetworkFacts] | None = None
    generations: list[Stage[NetworkFacts]] = field(default_factory=list)
    """Those before the student."""
    unlabeled: Stage[DataFacts] | None = None
    augmentation: Augmentation | None = None
    selected: Stage[NetworkFacts] | None = None
    """The better of the student and the baseline, where that is delivered."""
    size: list[int] | None = None
    """The delivered input size, where it is not the training size."""
    searches_int8: bool = True


class EvaluateInputs(Record):
    frames: Built[Record]
    distill: Built[NetworkFacts]
    baseline: Built[NetworkFacts] | None
    teacher_test: Sequence[Built[ScoreFacts]]
    generations: dict[str, Built[NetworkFacts]]


class EvaluateFacts(Record):
    scores: dict[str, Scores]
    gain: Gain | None
    teacher_gain: Gain | None = None


class ExportSettings(Record):
    interface: Interface
    formats: list[str]
    packed: bool
    calibrated: bool


class ExportInputs(Record):
    data: Built[LabelledFacts]
    frames: Built[Record]
    student: Built[NetworkFacts]


class ExportFacts(Record):
    files: dict[str, FileFacts]
    temperature: float
    parity_gap: float
    blueprint: Blueprint
    packed: bool


class QuantizeSettings(Record):
    max_loss: float
    required: bool
    augmentation: Augmentation | Nothing
    size: list[int]
    flops: int
    thorough: bool
    """Whether slow steps are tried even where they promise little."""


class QuantizeInputs(Record):
    data: Built[LabelledFacts]
    frames: Built[Record]
    export: Built[ExportFacts]
    unlabeled: Built[DataFacts] | None


class QuantizeFacts(Record):
    search: Int8Search
    files: dict[str, FileFacts]


class Exported(Record):
    export: Built[ExportFacts]
    quantize: Built[QuantizeFacts] | None

    @property
    def stages(self) -> dict[str, Built[ExportFacts] | Built[QuantizeFacts]]:
        """By the precisions that they wrote."""
        return {name: stage for stage in (self.export, self.quantize) if stage for name in stage.facts.files}


class LatencyInputs(Exported):
    teacher: Sequence[Built[NetworkFacts]]


class BundleSettings(Record):
    gates: Gates
    int8: bool | str
    device: Timings | None
    card: Card
    interface: Interface


class BundleInputs(Exported):
    latency: Built[LatencyFacts]
    data: Built[LabelledFacts]
    frames: Built[Record]


class ReportSettings(Record):
    graph: dict[str, list[str]]
    file_names: str | None
    recipe: dict[str, str]
    considered: list[str]
    source: Source | None = field(metadata=UNHASHED)


class ReportInputs(Record):
    stages: dict[str, Built[Record]]
    """All that have something to show."""

    def the(self, kind: StageKind[Settings, Inputs, Facts]) -> Built[Facts]:
        return cast(Built[Facts], self.stages[kind.names[0]])

    def find(self, kind: StageKind[Settings, Inputs, Facts]) -> Built[Facts] | None:
        return self.the(kind) if kind.names[0] in self.stages else None


EVALUATE = StageKind("evaluate:evaluate", ("evaluate",), Nothing, EvaluateInputs, EvaluateFacts, revision=2)
EXPORT = StageKind("export:export", ("export",), ExportSettings, ExportInputs, ExportFacts, revision=2)
QUANTIZE = StageKind("quantize:quantize", ("quantize",), QuantizeSettings, QuantizeInputs, QuantizeFacts, revision=3)
LATENCY = StageKind(
    "export:latency", ("latency",), TimingConditions, LatencyInputs, LatencyFacts, revision=2, alone=True
)
BUNDLE = StageKind("deliver:bundle", ("bundle",), BundleSettings, BundleInputs, BundleFacts, revision=3)
REPORT = StageKind("deliver:report", ("report",), ReportSettings, ReportInputs, ReportFacts, revision=3)


def plan(planning: Planning, trained: Trained) -> Steps[None]:
    spec, export, models = planning.spec, planning.spec.export, trained.models
    student, data, frames = models.student.facts, trained.data, trained.frames
    packed = spec.entry.low_precision or family(student.blueprint.model) == "projection"
    if packed and (export.int8 is True or export.fp16):
        raise InputError("export: this student's weights have low precision already. Leave out int8 and fp16.")
    size = trained.size or student.blueprint.size
    _check_device_timings(planning, student.blueprint.model, size)
    for rival in models.companions if spec.entry.companions_compete else ():
        _check_device_timings(planning, rival.facts.blueprint.model, rival.facts.blueprint.size)

    def stage(
        kind: StageKind[Settings, Inputs, Facts], settings: Settings, inputs: Inputs, passes: int
    ) -> Stage[Facts]:
        """`passes` is about how many images the student is run on."""
        return planning.stage(kind, settings, inputs, seconds=1 + passes * student.seconds, disk=8 * student.parameters)

    scored = EvaluateInputs(
        frames, trained.student, trained.baseline, trained.teacher_tests, {s.name: s for s in trained.generations}
    )
    yield stage(EVALUATE, Nothing(), scored, trained.held_out)
    written = ExportSettings(trained.interface, formats(spec), packed, calibrated=not spec.is_data_free)
    delivered = ExportInputs(data, frames, trained.selected or trained.student)
    yield (exported := stage(EXPORT, written, delivered, 2 * trained.held_out))
    quantized = None
    if export.int8 and trained.searches_int8 and not (export.fp16 or packed):
        search = QuantizeSettings(
            export.max_int8_loss,
            export.int8 is True,
            trained.augmentation or Nothing(),
            size,
            student.flops,
            needs_int8(spec),
        )
        yield (quantized := stage(QUANTIZE, search, QuantizeInputs(data, frames, exported, trained.unlabeled), 20_000))
    yield (latency := stage(LATENCY, timing_conditions(), LatencyInputs(exported, quantized, trained.teachers), 5_000))
    names = {model.facts.blueprint.model: model.name for model in (models.student, *models.companions)}
    card = Card(names, size, {model.name: model.facts.licence for model in models.all if model.facts.licence})
    bundled = BundleSettings(spec.gates, export.int8, planning.device_timings, card, trained.interface)
    yield stage(BUNDLE, bundled, BundleInputs(exported, quantized, latency, data, frames), 0)


def _check_device_timings(planning: Planning, model: str, size: list[int]) -> None:
    export, device = planning.spec.export, planning.device_timings
    precision = "fp16" if export.fp16 else "int8" if export.int8 is True else "float"
    if device and (needed := architecture(model, size, precision)) not in device.latency_ms:
        raise InputError(
            f'export.device_timings has no figure for "{needed}", only for {some(device.latency_ms, 3)}. '
            "Run without the setting first, and benchmark that bundle on the device."
        )


def plan_report(planning: Planning, steps: list[AnyStage | Remarks]) -> Stage[ReportFacts]:
    """`steps` are all those before it."""
    stages = (step for step in steps if isinstance(step, Stage))
    shown = {stage.name: stage for stage in stages if not stage.kind.quick or stage.facts_type is DataFacts}
    said = sum((step for step in steps if isinstance(step, Remarks)), Remarks())
    graph = {name: sorted({other.name for other in stage.needs.values()}) for name, stage in shown.items()}
    names, source = (said.listed.names, said.listed.content.source) if said.listed else (None, None)
    settings = ReportSettings(graph | {"report": ["evaluate", "bundle"]}, names, said.recipe, said.considered, source)
    return planning.stage(REPORT, settings, ReportInputs(dict(shown)), seconds=2)
