"""How a network is trained, and how that went."""

from dataclasses import field

from kdpipe.facts.data import Augmentation, Noted
from kdpipe.facts.models import Blueprint, ModelFacts
from kdpipe.files import Json
from kdpipe.record import UNHASHED, Record


class Schedule(Record):
    epochs: int
    batch_size: int
    optimizer: str
    lr: float
    weight_decay: float
    seed: int
    average: float | None = None
    """The last share of the steps, over which the weights are averaged."""
    balance: float = 1.0
    """The power of a class's weight by which its images are drawn."""
    least_lead: float = 1.0
    """By how many standard errors an earlier epoch must beat the last one to be kept."""


class MethodChoice(Record):
    method: str
    options: Json
    imports: str | None = None
    """Only for a user's method: a digest of the local modules that it imports."""
    reads: list[str] = field(default_factory=list)


class Workload(Record):
    """What a step costs and runs, from which a task picks its precision and speed-ups."""

    model: ModelFacts
    teachers: list[ModelFacts]
    has_user_code: bool


class LoopSettings(Record, kw_only=True):
    """The part of a stage's settings that the training loop reads."""

    schedule: Schedule
    augmentation: Augmentation
    backdrops: bool = False
    workload: Workload = field(metadata=UNHASHED)


class Scores(Record, kw_only=True):
    top1: float
    balanced_accuracy: float
    """What validation maximises."""
    error: float
    """Its standard error."""
    top5: float | None = None
    recall: list[float | None] = field(default_factory=list)
    agreement: float | None = None
    may_be_inflated: bool = False
    images: int | None = None
    """How many images it was scored on, if not the whole split."""


class Validation(Scores, kw_only=True):
    candidate: int
    epoch: int | None = None


class Epoch(Record):
    epoch: int
    losses: dict[str, float]
    seconds: float
    val: Validation | None = None


class NetworkFacts(Noted, kw_only=True):
    """Of any stage that saves a network."""

    blueprint: Blueprint
    history: list[Epoch] = field(default_factory=list)
    resumed_at_step: int | None = None
    kept_epoch: int | None = None
    val: Validation | None = None
    distilled: bool | None = None
    crossed: list[str] = field(default_factory=list)
    """The splits that it has learnt from. The stage holds logits for them, from networks trained fold by fold."""


class TargetsFacts(Record):
    val: Scores | None
    columns: list[int]
    least_recall: float
    engine: str
