"""What is known of a network, before and after it is built."""

from dataclasses import field, replace

from kdpipe.facts.data import Noted
from kdpipe.record import ALWAYS, UNHASHED, Record, to_json


class Hardware(Record):
    device: str
    threads: int
    bfloat16: bool


class Blueprint(Record):
    """All that is needed to build a network again. A user's file is named by its digest."""

    model: str
    classes: int
    channels: int
    size: list[int]
    mean: list[float]
    std: list[float]
    imports: str = field(default="", metadata=ALWAYS)
    """A digest of the local modules that a user's model file imports."""
    channels_last: bool = field(default=True, metadata=ALWAYS)
    """False for code that calls `view` on a feature map, which that faster layout breaks."""
    reads: list[str] = field(default_factory=list)
    """Digests of the other files that a user's model reads."""
    published: str = ""
    """The digest of the published weights that it starts from."""
    bgr: bool = False
    """Whether the body takes blue first. `mean` and `std` are in the body's order."""
    output: str = ""
    """Which of several outputs holds the logits."""
    single_head: bool = False
    """Whether one linear layer replaces a timm model's two averaged heads."""
    label_kind: str = "single"
    revision: str = ""
    """The commit of a model from the Hugging Face hub."""


class Variant(Record):
    """A change to a blueprint that may be the right one, for validation images to decide."""

    mean: list[float] | None = None
    std: list[float] | None = None
    output: str | None = None
    size: list[int] | None = None


def varied(blueprint: Blueprint, variant: Variant) -> Blueprint:
    return replace(blueprint, **to_json(variant))


class ModelRequest(Record, kw_only=True):
    """What planning asks a blueprint to be made from. A `usual_` value holds unless something says otherwise."""

    model: str
    imports: str
    classes: int | None
    channels: int
    usual_size: list[int] | None
    usual_mean: list[float] | None = None
    usual_std: list[float] | None = None
    size: list[int] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    bgr: bool | None = None
    pretrained: bool = False
    weights: str | None = None
    weights_key: str | None = None
    output: str | int | None = None
    has_named_classes: bool = False
    like_teacher: bool = False
    """Whether it takes from the first teacher what is not given here."""
    label_kind: str = "single"
    last_seen: dict[str, str] = field(default_factory=dict, metadata=UNHASHED)
    """Its published files' digests, in case the library's cache has been cleared."""


class ModelFacts(Noted, kw_only=True):
    blueprint: Blueprint
    flops: int
    convolutional: bool
    parameters: int
    has_head: bool
    width: int
    """Of what its head reads."""
    seconds: float = 0.0
    """For one image."""
    licence: str | None = None
    labels: list[str] | None = None
    prepared: bool = False
    """Whether the weights file says how its input is prepared."""
    rivals: list[Variant] = field(default_factory=list)
    reads_text: bool = False
    """Whether it is the image tower of an image-text model."""


class Layer(Record):
    name: str
    shape: list[int]
    """Channels, height and width."""
    rectified: bool
    """Whether its values are never negative."""
    relu: str = field(default="", metadata=ALWAYS)
    """The ReLU module whose output this is, if any."""


class Pairing(Record):
    """How a block's layers are to be paired."""

    block: str
    method: str
    teacher_layers: list[str] | None
    student_layers: list[str] | None
    middle: bool
    """Whether it takes one middle stage, and not the last few."""
    least: int
    spatial: bool
    optional: bool = False
    """Whether a student that is not convolutional goes without."""
