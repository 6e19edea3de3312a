"""The methods that a spec can name, with their settings, known without importing torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from kdpipe.files import Json
from kdpipe.specs.catalog import family
from kdpipe.specs.fields import Count, Positive, Share, TrainableModel, Weight

Need = Literal["nothing", "outputs", "live outputs", "maps", "network", "no data"]
NEEDS_IN_WORDS: dict[Need, str] = {
    "nothing": "no teacher",
    "outputs": "the teacher's outputs",
    "live outputs": "a live teacher",
    "maps": "a live teacher's feature maps",
    "network": "the teacher's weights",
    "no data": "the teacher's weights, and no images",
}
GENERATOR_TERM = "generator: "
"""Begins the name of a loss that trains a generator, and not the student."""


@dataclass(frozen=True)
class Setting:
    """Methods that use the same name share its type and description."""

    kind: Any
    default: Any
    description: str
    shapes_graph: bool = False
    """Whether planning alone reads it."""


@dataclass(frozen=True)
class MethodEntry:
    target: str
    """The class, as `module:name` under kdpipe.methods."""
    summary: str
    needs: Need | Callable[[Json], Need] = "outputs"
    settings: dict[str, Setting] = field(default_factory=dict)
    why_not_added: str = ""
    """Why it can only be a block's main method."""
    why_not_sharded: str = ""
    """Why it cannot train on several devices."""
    is_plain: bool = False
    """Whether it learns from the labels alone, as the baseline does."""
    student: Callable[[str | None, str | None], str | None] = lambda asked, teacher: asked
    """Its student's model, from the spec's and a trainable teacher's. None leaves it to the recipe."""
    companions: Callable[[Json, str, str | None], list[str]] = lambda options, student, asked: []
    """The models that are trained beside the student."""
    companions_compete: bool = False
    """Whether one of them may be delivered."""
    sizes_apart: bool = False
    """Whether they have input sizes of their own."""
    cuts_student: bool = False
    generations: Callable[[Json], int] | None = None
    """How many students teach each other in turn."""
    starts_from_baseline: Callable[[Json], bool] = lambda options: False
    low_precision: bool = False
    pairs_middle: bool = False
    """Whether it pairs one middle layer, and not the last few stages."""
    least_pairs: int = 1
    copies_units: bool = False
    """For growth: new units are copies, and kernels keep their size."""

    def need(self, options: Json) -> Need:
        return self.needs(options) if callable(self.needs) else self.needs


def _temperature(default: float) -> dict[str, Setting]:
    return {"temperature": Setting(Positive, default, "Softens both networks' outputs.")}


def _pairs(default: int) -> dict[str, Setting]:
    return {"pairs": Setting(Count, default, "How many of the deepest pairs of layers are compared.")}


def _generator(width: int, lr: float, one_hot: float, balance: float, activation: float) -> dict[str, Setting]:
    return {
        "generator_width": Setting(Annotated[int, Field(ge=4, le=1024)], width, "The generator's channels."),
        "generator_lr": Setting(Positive, lr, "The generator's peak learning rate."),
        "one_hot": Setting(Weight, one_hot, "Rewards images that the teacher is sure of."),
        "balance": Setting(Weight, balance, "Rewards an even spread of classes."),
        "activation": Setting(Weight, activation, "Rewards images that excite the teacher's features."),
        "statistics": Setting(Weight, 0.3, "Rewards images that match the teacher's batch-norm statistics."),
    } | _temperature(4.0)


_WEIGHT = {"weight": Setting(Weight, 1.0, "Scales every term but the labels'. 1 is the paper's strength.")}
_SOFT = _WEIGHT | _temperature(4.0)
_SOFT |= {"standardise": Setting(bool, False, "Give each image's logits mean 0 and deviation 1 before softening.")}
_KD = _SOFT | {
    "alpha": Setting(Share, 0.9, "The weight of the soft targets; the labels get the rest."),
    "anneal": Setting(bool, False, "FitNets' stage two: in place of alpha, a weight that falls from 4 to 1."),
    "features": Setting(Weight, 0.0, "The weight of matching what the teacher's head reads. On if it is pretrained."),
    "labels_overrule": Setting(
        bool, False, "Trust the label where the teacher contradicts it. On if it is pretrained."
    ),
}
_NOISE = {
    "share": Setting(Share, 0.15, "The share of the images whose targets get noise."),
    "sigma": Setting(Weight, 0.5, "The standard deviation of that noise."),
}
_DECOUPLED = {
    "target_weight": Setting(Weight, 1.0, "The weight of the label's class against all others."),
    "others_weight": Setting(Weight, 2.0, "The weight of the other classes among themselves."),
}
_KERNEL = {"kernel": Setting(Literal["polynomial", "linear", "gaussian"], "polynomial", "Compares channels.")}
_PEERS = {
    "peers": Setting(
        Annotated[list[TrainableModel], Field(min_length=1, max_length=15)],
        None,
        "The models that learn beside the student. By default, one more of its kind.",
        shapes_graph=True,
    )
}
_BOOSTER = {"booster_blocks": Setting(Annotated[int, Field(ge=1, le=32)], 2, "The booster's extra blocks a stage.")}
_PROJECTION = {
    "trainer": Setting(TrainableModel, None, "The ordinary network that learns beside the hashed one.", True)
}
_GENERATIONS = {"generations": Setting(Annotated[int, Field(ge=1, le=32)], 2, "How many students learn in turn.", True)}
_APPRENTICE = {
    "scheme": Setting(Literal["A", "B", "C"], "B", "A trains the teacher too; B does not; C starts from the baseline."),
    "precision": Setting(Literal["ternary", "int4", "int8"], "int4", "Of the hidden layers' weights."),
}
_DAFL = _generator(16, 0.02, 1.0, 5.0, 0.01)
_DATA_FREE = _generator(16, 0.01, 0.5, 5.0, 0.0) | {
    "gap": Setting(Weight, 1.0, "Rewards images on which the student and the teacher differ."),
    "replays": Setting(Annotated[int, Field(ge=1, le=100)], 2, "The student's steps for each of the generator's."),
    "inherit": Setting(bool, True, "A student that is a shallower or thinner teacher starts from its weights."),
}
_OWN_NETWORKS = "it decides which networks are trained"
_ALTERNATES = "it alternates between two networks' updates"
_NO_IMAGES = "it makes its own images"

ON_LABELS = "labels"


def _trainer(options: Json, student: str, asked: str | None) -> list[str]:
    return [options["trainer"] or (None if asked in (student, "auto") else asked) or "cifar_resnet8"]


METHODS = {
    ON_LABELS: MethodEntry(
        "labels:Labels",
        "The labels alone.",
        "nothing",
        {"smoothing": Setting(Share, 0.1, "Label smoothing.")},
        "the main method has a label term already",
        is_plain=True,
    ),
    "kd": MethodEntry("kd:SoftTargets", "Soft targets.", settings=_KD),
    "logits": MethodEntry("logits:LogitRegression", "Regression on the logits.", settings=_WEIGHT),
    "noisy": MethodEntry("noisy:NoisyTeacher", "Regression on noisy logits.", settings=_WEIGHT | _NOISE),
    "dkd": MethodEntry("dkd:Decoupled", "Soft targets, the label's class apart.", settings=_SOFT | _DECOUPLED),
    "dist": MethodEntry(
        "dist:Correlations",
        "Correlations of the probabilities.",
        settings=_SOFT,
        why_not_sharded="it correlates over the whole batch",
    ),
    "adversarial": MethodEntry(
        "adversarial:Adversarial",
        "A discriminator on the logits.",
        "outputs",
        {"weight": replace(_WEIGHT["weight"], default=None)},  # it depends on the number of classes
        _ALTERNATES,
        _ALTERNATES,
    ),
    "function_matching": MethodEntry(
        "function_matching:FunctionMatching",
        "Soft targets on mixed images.",
        "live outputs",
        _SOFT | _temperature(1.0),
        "it mixes the images, so they have no label",
    ),
    "attention": MethodEntry("attention:Attention", "Where the activations lie.", "maps", _WEIGHT | _pairs(3)),
    "nst": MethodEntry("nst:Selectivity", "The channels' distribution.", "maps", _WEIGHT | _pairs(1) | _KERNEL),
    "review": MethodEntry("review:Review", "Fused maps of every stage.", "maps", _WEIGHT | _pairs(3)),
    "mutual": MethodEntry(
        "mutual:Mutual",
        "Peers teach each other.",
        "nothing",
        _WEIGHT | _PEERS,
        _OWN_NETWORKS,
        companions=lambda options, student, asked: options["peers"] or [student],
        companions_compete=True,
    ),
    "rocket": MethodEntry(
        "rocket:Rocket",
        "A booster shares the lower layers.",
        "nothing",
        _WEIGHT | _BOOSTER,
        _OWN_NETWORKS,
        companions=lambda options, student, asked: [student],
        cuts_student=True,
    ),
    "projection": MethodEntry(
        "projection:Projection",
        "A tiny net on hashed pixels.",
        "nothing",
        _WEIGHT | _PROJECTION,
        _OWN_NETWORKS,
        student=lambda asked, teacher: asked if asked and family(asked) == "projection" else "projection_net",
        companions=_trainer,
        sizes_apart=True,
    ),
    "born_again": MethodEntry(
        "born_again:BornAgain",
        "Each generation teaches the next.",
        "outputs",
        _WEIGHT | _GENERATIONS,
        _OWN_NETWORKS,
        student=lambda asked, teacher: asked or teacher,
        generations=lambda options: options["generations"],
    ),
    "apprentice": MethodEntry(
        "apprentice:Apprentice",
        "Low-precision weights.",
        lambda options: "network" if options["scheme"] == "A" else "outputs",
        _WEIGHT | _APPRENTICE,
        _OWN_NETWORKS,
        starts_from_baseline=lambda options: options["scheme"] == "C",
        low_precision=True,
    ),
    "dafl": MethodEntry("dafl:Dafl", "A generator, after the paper.", "no data", _DAFL, _NO_IMAGES, _ALTERNATES),
    "data_free": MethodEntry(
        "data_free:DataFree", "A generator and a replay pool.", "no data", _DATA_FREE, _NO_IMAGES, _ALTERNATES
    ),
}
INIT_METHODS = {
    "hint": MethodEntry("hint:Hints", "FitNets: one middle layer.", "maps", pairs_middle=True),
    "fsp": MethodEntry("fsp:FlowOfSolution", "The flow between layers.", "maps", least_pairs=2),
    "net2net": MethodEntry("", "Grows the teacher by copying units.", "network", copies_units=True),
    "morphism": MethodEntry("", "Grows the teacher by silent units and larger kernels.", "network"),
}
USER_METHOD = MethodEntry("", "")
"""A user's method asks nothing special of the graph."""
SETTINGS = {name: setting for entry in METHODS.values() for name, setting in entry.settings.items()}


def describe_methods() -> list[Json]:
    described = []
    for block, methods in (("distill", METHODS), ("init", INIT_METHODS)):
        for name, entry in methods.items():
            defaults = {key: setting.default for key, setting in entry.settings.items()}
            row = {"name": name, "block": block, "summary": entry.summary, "settings": defaults}
            described.append(row | {"needs": NEEDS_IN_WORDS[entry.need(defaults)]})
    return described
