"""What is known of a set of images."""

from dataclasses import field
from typing import Literal

from kdpipe.record import ALWAYS, Record
from kdpipe.specs.data import Columns

Keep = Literal["labelled", "unlabeled", "test", "all"]


class Noted(Record, kw_only=True):
    """Facts with something to tell the user. The report shows every stage's notes."""

    notes: list[str] = field(default_factory=list)


class Source(Record):
    """A listed source, for a stage to read."""

    rows: list[tuple[str, ...]]
    """Each file's digest, and then its `Entry`."""
    root: str
    keep: Keep
    columns: Columns
    splits: dict[str, Literal["train", "val", "test", "unlabeled", "ignore"]]
    multi_label: bool | None
    frames: str = ""
    """The folder with the sampled frames of its video clips."""


class Sizes(Record):
    """Each is a height and a width."""

    median: list[int]
    smallest: list[int]
    largest: list[int]
    channels: int


class LabelledFacts(Noted, kw_only=True):
    classes: list[str]
    counts: dict[str, list[int]]
    """By split, for each class."""
    images: dict[str, int]
    label_kind: str = "single"
    accuracy_known: bool | None = None
    """Only for generated images: whether the test images among them are real."""
    folds: int = 0
    crossed: list[str] = field(default_factory=list)
    """The splits whose images are training images too. Only models trained without their fold may score them."""
    guessed: list[str] = field(default_factory=list)
    """The splits whose images have no labels. The teacher's answers stand in for them."""

    @property
    def is_generated(self) -> bool:
        return self.accuracy_known is not None

    @property
    def has_test_labels(self) -> bool:
        return self.accuracy_known is not False and "test" not in self.guessed

    @property
    def has_enough_labels(self) -> bool:
        """Whether a network can be trained and validated on the labels alone."""
        return "val" not in self.guessed and all(self.counts["train"])


class DataFacts(LabelledFacts, kw_only=True):
    cut: list[str]
    """The splits that kdpipe made."""
    shape: list[int]
    sizes: Sizes
    pixel_range: list[float] | None
    mean: list[float] | None
    std: list[float] | None
    fingerprint: str
    """Of the pixels, labels and splits."""
    unreadable: list[str]
    leaks: list[str]
    conflicts: list[list[str]]
    look_alike_classes: list[str]
    shared_groups: list[str]
    held_out_groups: list[str]
    turned: int
    unlabeled: list[str]
    """Those in packed files."""
    remarks: list[str]
    pool: int = 0
    """How many unlabelled training images it holds beside the labelled ones, which `images` counts."""


class Augmentation(Record):
    crop: bool = field(default=False, metadata=ALWAYS)
    horizontal: bool = field(default=False, metadata=ALWAYS)
    vertical: bool = field(default=False, metadata=ALWAYS)
    colour: bool = field(default=False, metadata=ALWAYS)
    gentle: bool = False
    """Whether crops keep nearly the whole frame."""


class Effect(Record):
    kept: float
    """The share of its confidence that the worst-hit class keeps under a change."""
    safe: bool


class AugmentFacts(Record):
    balanced_accuracy: float
    error: float
    near_chance: bool
    """Whether the quick model sees too little to show that any change is safe."""
    crop: Effect
    horizontal: Effect
    vertical: Effect
