"""Picks an automatic student from the timed candidates, and says what such timings hold for."""

import importlib.metadata
import platform
import re
from functools import cache
from pathlib import Path

from kdpipe.errors import InputError
from kdpipe.files import Json
from kdpipe.specs.catalog import architecture
from kdpipe.specs.model import Export, Gates

_LATENCY_MARGIN = 1.1  # the trained file must still pass when it is timed again


def pick(measured: Json, gates: Gates, export: Export, device: Json | None) -> tuple[Json, list[str]]:
    """The first candidate that fits, and a line on each one."""
    hardware, options = (device or measured)["hardware"], []
    for candidate in measured["candidates"]:
        files = candidate["files"]
        too_large = gates.max_size_mb and files["float"]["size_mb"] > gates.max_size_mb
        # int8 is counted on for size only: whether it will be accurate enough is not known yet.
        small = "int8" in files and (too_large or export.int8 is True)
        precision = "fp16" if "fp16" in files else "int8" if small else "float"
        name = architecture(candidate["model"], candidate["size"], precision)
        if timing := device["latency_ms"].get(name) if device else files[precision]:
            options.append(candidate | {"name": name, "ms": timing["p50"], "mb": files[precision]["size_mb"]})
    if not options:
        raise InputError(f"export.device_timings has no figures for the candidates. {HOW_TO_TIME_CANDIDATES}")

    def excess(option: Json) -> float:
        return float(
            max(
                _LATENCY_MARGIN * option["ms"] / (gates.max_latency_ms or float("inf")),
                option["mb"] / (gates.max_size_mb or float("inf")),
            )
        )

    chosen = next((option for option in options if excess(option) <= 1), None)
    if chosen is None:
        nearest = min(options, key=excess)
        raise InputError(
            f"No student fits the gates on {hardware}. The nearest is {nearest['name']}, which needs "
            f"max_latency_ms {1.01 * _LATENCY_MARGIN * nearest['ms']:.3g} and max_size_mb {1.01 * nearest['mb']:.3g}."
        )
    lines = [
        f"{option['name']}: {option['ms']:.2f} ms on {hardware}, {option['mb']:.2f} MB; "
        + ("chosen" if option is chosen else "fits, but is less promising" if excess(option) <= 1 else "does not fit")
        for option in options
    ]
    return chosen, lines


HOW_TO_TIME_CANDIDATES = (
    "Remove the setting, run with --until budget, and benchmark the candidates folder on the device."
)


@cache
def timing_conditions() -> Json:
    """What a latency depends on, besides the model."""
    runtimes = ("onnxruntime", "onnxruntime-gpu")
    versions = [found.version for name in runtimes for found in importlib.metadata.distributions(name=name)]
    cpuinfo = Path("/proc/cpuinfo")
    model = re.findall(r"(?m)^(?:model name|CPU part|Model)\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return {
        "processor": [platform.machine(), *sorted(set(model) or [platform.processor()])],
        "onnxruntime": versions[:1],
    }
