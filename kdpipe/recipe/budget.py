"""An automatic student: which are tried, and which is picked."""

from typing import NamedTuple

from kdpipe.errors import InputError
from kdpipe.facts.data import DataFacts
from kdpipe.facts.delivery import Candidate, Timings
from kdpipe.recipe.data import TINY_SIDE
from kdpipe.recipe.effort import MOBILENET_V4
from kdpipe.specs.catalog import architecture
from kdpipe.specs.model import Spec

# Each architecture's published ImageNet top-1, and about what each input size costs of it.
_TOP1 = {"timm:efficientnet_lite0.ra_in1k": 75.5, MOBILENET_V4: 73.8, "timm:mobilenetv3_small_100.lamb_in1k": 67.7}
_SIDE_COSTS = {224: 0, 160: 4, 128: 8, 96: 15, 64: 28}
_LAST_RESORTS = ("cifar_resnet20", "cifar_resnet8", "lenet5")
_LATENCY_MARGIN = 1.1  # the trained file must still pass when it is timed again


class Option(NamedTuple):
    candidate: Candidate
    name: str
    ms: float
    mb: float


def candidates(spec: Spec, data: DataFacts) -> list[tuple[str, list[int]]]:
    """Models and input sizes, the most promising first."""
    given, is_tiny = spec.data.image_size, max(data.sizes.median) <= TINY_SIDE
    sides = {0: 0} if given else {side: cost for side, cost in _SIDE_COSTS.items() if side <= 96 or not is_tiny}
    ranked = sorted((cost - top1, model, side) for model, top1 in _TOP1.items() for side, cost in sides.items())
    small = given or (data.sizes.median if is_tiny else [32, 32])
    return [(model, given or [side, side]) for _, model, side in ranked] + [(model, small) for model in _LAST_RESORTS]


def other_precision(spec: Spec) -> str | None:
    counts_on_int8 = spec.export.int8 is True or (spec.export.int8 and spec.gates.max_size_mb)
    return "fp16" if spec.export.fp16 else "int8" if counts_on_int8 else None


def pick(spec: Spec, timed: list[Candidate], hardware: str, device: Timings | None) -> tuple[Option, list[str]]:
    """The first candidate that fits, and a line on each one."""
    gates, options = spec.gates, []
    for candidate in timed:
        too_large = gates.max_size_mb and candidate.files["float"][0] > gates.max_size_mb
        # int8 is counted on for size only: whether it will be accurate enough is not known yet.
        is_int8 = "int8" in candidate.files and (too_large or spec.export.int8 is True)
        precision = "fp16" if "fp16" in candidate.files else "int8" if is_int8 else "float"
        name, (mb, here) = architecture(candidate.model, candidate.size, precision), candidate.files[precision]
        if timing := device.latency_ms.get(name) if device else here:
            options.append(Option(candidate, name, timing.p50, mb))
    if not options:
        raise InputError(
            "export.device_timings has no figures for the candidates. Remove the setting, run with --until budget, "
            "and benchmark the candidates folder on the device."
        )

    def excess(option: Option) -> float:
        latency = _LATENCY_MARGIN * option.ms / (gates.max_latency_ms or float("inf"))
        return max(latency, option.mb / (gates.max_size_mb or float("inf")))

    chosen = next((option for option in options if excess(option) <= 1), None)
    if chosen is None:
        nearest = min(options, key=excess)
        raise InputError(
            f"No student fits the gates on {hardware}. The nearest is {nearest.name}, which needs "
            f"max_latency_ms {1.01 * _LATENCY_MARGIN * nearest.ms:.3g} and max_size_mb {1.01 * nearest.mb:.3g}."
        )
    return chosen, [
        f"{option.name}: {option.ms:.2f} ms on {hardware}, {option.mb:.2f} MB; "
        + ("chosen" if option is chosen else "fits, but is less promising" if excess(option) <= 1 else "does not fit")
        for option in options
    ]
