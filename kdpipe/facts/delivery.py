"""What is known of the exported files. Most of it is public, as a result's `details`."""

from dataclasses import field

from kdpipe.facts.data import Noted
from kdpipe.facts.training import Scores
from kdpipe.record import ALWAYS, Nothing, Record
from kdpipe.specs.fields import Positive
from kdpipe.specs.model import Gates


class Interface(Record):
    """What a delivered file shows to its caller."""

    channels: int
    fit: str
    opset: int
    input: str
    batch: int | None
    pixel_range: list[float] | None = None


class Timing(Record):
    p50: Positive
    p95: Positive | None = None


class Timings(Record):
    hardware: str
    latency_ms: dict[str, Timing]
    """By architecture."""


class LatencyFacts(Timings, Noted, kw_only=True):
    quiet: bool
    teacher: Timing | None = None


class FileFacts(Scores, kw_only=True):
    """Its own scores are those of the test split."""

    size_mb: float
    architecture: str
    val: Scores
    suffix: str = ".onnx"
    latency: Timing | None = field(default=None, metadata=ALWAYS)


class Candidate(Record):
    model: str
    size: list[int]
    files: dict[str, tuple[float, Timing]]
    """The megabytes and the timing of each precision."""


class Int8Trial(Record, kw_only=True):
    recipe: str = ""
    sha256: str = ""
    size_mb: float = 0.0
    top1: float = field(default=0.0, metadata=ALWAYS)
    loss: float = field(default=1.0, metadata=ALWAYS)
    divergence: float = field(default=0.0, metadata=ALWAYS)


class Int8Search(Int8Trial, kw_only=True):
    """The best trial, if there is any."""

    accurate: bool
    tried: list[Int8Trial] = field(default_factory=list)
    error: str | None = None


class Gain(Record):
    """Over the baseline, with its 95% interval."""

    value: float
    low: float
    high: float


class Gate(Record):
    name: str
    limit: float
    value: float | None
    passed: bool


class Threshold(Record):
    name: str = field(metadata={"alias": "class"})
    wanted: float
    threshold: float
    recall: float
    false_alarms: float


class Confidence(Record):
    temperature: float
    error_before: float
    error_after: float
    thresholds: list[Threshold]


class CrossValidation(Record):
    """How images that taught the delivered model were scored."""

    folds: int
    images: int
    splits: list[str]
    """Those that they stand for."""


class Card(Record):
    """For the model card."""

    names: dict[str, str]
    """How the user spelt each model that could be delivered."""
    size: list[int]
    licences: dict[str, str]


class BundleFacts(Record, kw_only=True):
    precision: str
    why: str
    files: dict[str, FileFacts]
    offered: dict[str, str]
    """The precision of each file in the bundle."""
    checksums: dict[str, str]
    hardware: str
    on_device: bool
    model: str
    accuracy_known: bool
    gates: list[Gate]
    confidence: Confidence
    limits: Gates | None = None
    unbalanced: bool | None = None
    interval: list[float] | None = None
    """Holds the delivered file's accuracy on new images 95 times in 100. Results of 0.1.0 have none of these three."""
    cross_validation: CrossValidation | None = None
    guessed: list[str] = field(default_factory=list)
    """The splits whose scores are agreement with the teacher."""


class ReportFacts(BundleFacts, kw_only=True):
    accuracy: dict[str, float]
    latency_ms: dict[str, float]
    latencies: dict[str, Timing | None]
    host: str
    classes: list[str]
    scores: dict[str, Scores]
    gain: Gain | None
    int8: Int8Search | Nothing
    considered: list[str]
    unreadable: int
    notes: list[str]
