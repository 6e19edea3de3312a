"""The methods that a spec can name, with their settings, known without importing torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from kdpipe.files import Json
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


@dataclass(frozen=True)
class MethodInfo:
    target: str
    """The class, as `module:name` under kdpipe.methods."""
    summary: str
    needs: Need | Callable[[Json], Need] = "outputs"
    settings: dict[str, Setting] = field(default_factory=dict)
    why_not_added: str = ""
    """Why it can only be a block's main method."""
    why_not_sharded: str = ""
    """Why it cannot train on several devices."""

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
    }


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
    )
}
_BOOSTER = {"booster_blocks": Setting(Annotated[int, Field(ge=1, le=32)], 2, "The booster's extra blocks a stage.")}
_PROJECTION = {"trainer": Setting(TrainableModel, None, "The ordinary network that learns beside the hashed one.")}
_GENERATIONS = {"generations": Setting(Annotated[int, Field(ge=1, le=32)], 2, "How many students learn in turn.")}
_APPRENTICE = {
    "scheme": Setting(Literal["A", "B", "C"], "B", "A trains the teacher too; B does not; C starts from the baseline."),
    "precision": Setting(Literal["ternary", "int4", "int8"], "int4", "Of the hidden layers' weights."),
}
_DAFL = _generator(16, 0.02, 1.0, 5.0, 0.01)
_DATA_FREE = (
    _generator(16, 0.01, 0.5, 5.0, 0.0)
    | _temperature(4.0)
    | {
        "statistics": Setting(Weight, 0.3, "Rewards images that match the teacher's batch-norm statistics."),
        "gap": Setting(Weight, 1.0, "Rewards images on which the student and the teacher differ."),
        "replays": Setting(Annotated[int, Field(ge=1, le=100)], 2, "The student's steps for each of the generator's."),
        "inherit": Setting(bool, True, "A student that is a shallower or thinner teacher starts from its weights."),
    }
)
_OWN_NETWORKS = "it decides which networks are trained"
_ALTERNATES = "it alternates between two networks' updates"
_NO_IMAGES = "it makes its own images"

METHODS = {
    "labels": MethodInfo(
        "labels:Labels",
        "The labels alone.",
        "nothing",
        {"smoothing": Setting(Share, 0.1, "Label smoothing.")},
        "the main method has a label term already",
    ),
    "kd": MethodInfo("kd:SoftTargets", "Soft targets.", settings=_KD),
    "logits": MethodInfo("logits:LogitRegression", "Regression on the logits.", settings=_WEIGHT),
    "noisy": MethodInfo("noisy:NoisyTeacher", "Regression on noisy logits.", settings=_WEIGHT | _NOISE),
    "dkd": MethodInfo("dkd:Decoupled", "Soft targets, the label's class apart.", settings=_SOFT | _DECOUPLED),
    "dist": MethodInfo(
        "dist:Correlations",
        "Correlations of the probabilities.",
        settings=_SOFT,
        why_not_sharded="it correlates over the whole batch",
    ),
    "adversarial": MethodInfo(
        "adversarial:Adversarial", "A discriminator on the logits.", "outputs", _WEIGHT, _ALTERNATES, _ALTERNATES
    ),
    "function_matching": MethodInfo(
        "function_matching:FunctionMatching",
        "Soft targets on mixed images.",
        "live outputs",
        _SOFT | _temperature(1.0),
        "it mixes the images, so they have no label",
    ),
    "attention": MethodInfo("attention:Attention", "Where the activations lie.", "maps", _WEIGHT | _pairs(3)),
    "nst": MethodInfo("nst:Selectivity", "The channels' distribution.", "maps", _WEIGHT | _pairs(1) | _KERNEL),
    "review": MethodInfo("review:Review", "Fused maps of every stage.", "maps", _WEIGHT | _pairs(3)),
    "mutual": MethodInfo("mutual:Mutual", "Peers teach each other.", "nothing", _WEIGHT | _PEERS, _OWN_NETWORKS),
    "rocket": MethodInfo(
        "rocket:Rocket", "A booster shares the lower layers.", "nothing", _WEIGHT | _BOOSTER, _OWN_NETWORKS
    ),
    "projection": MethodInfo(
        "projection:Projection", "A tiny net on hashed pixels.", "nothing", _WEIGHT | _PROJECTION, _OWN_NETWORKS
    ),
    "born_again": MethodInfo(
        "born_again:BornAgain", "Each generation teaches the next.", "outputs", _WEIGHT | _GENERATIONS, _OWN_NETWORKS
    ),
    "apprentice": MethodInfo(
        "apprentice:Apprentice",
        "Low-precision weights.",
        lambda options: "network" if options["scheme"] == "A" else "outputs",
        _WEIGHT | _APPRENTICE,
        _OWN_NETWORKS,
    ),
    "dafl": MethodInfo("dafl:Dafl", "A generator, as in the paper.", "no data", _DAFL, _NO_IMAGES, _ALTERNATES),
    "data_free": MethodInfo(
        "data_free:DataFree", "A generator and a replay pool.", "no data", _DATA_FREE, _NO_IMAGES, _ALTERNATES
    ),
}
INIT_METHODS = {
    "hint": MethodInfo("hint:Hints", "FitNets: one middle layer.", "maps"),
    "fsp": MethodInfo("fsp:FlowOfSolution", "The flow between layers.", "maps"),
    "net2net": MethodInfo("", "Grows the teacher by copying units.", "network"),
    "morphism": MethodInfo("", "Grows the teacher by silent units and larger kernels.", "network"),
}
SETTINGS = {name: setting for info in METHODS.values() for name, setting in info.settings.items()}


def describe_methods() -> list[Json]:
    described = []
    for block, methods in (("distill", METHODS), ("init", INIT_METHODS)):
        for name, info in methods.items():
            defaults = {key: setting.default for key, setting in info.settings.items()}
            about = {"name": name, "block": block, "summary": info.summary, "settings": defaults}
            described.append(about | {"needs": NEEDS_IN_WORDS[info.need(defaults)]})
    return described
