"""The stage that times the candidates for an automatic student."""

import importlib.metadata
import platform
import re
from functools import cache
from pathlib import Path

from kdpipe.facts.delivery import Candidate, Interface
from kdpipe.facts.models import ModelRequest
from kdpipe.pipeline.stage import StageKind
from kdpipe.planning.context import Planning, Remarks, Steps
from kdpipe.recipe import budget
from kdpipe.record import Nothing, Record


class TimingConditions(Record):
    """What a latency depends on, besides the model."""

    processor: list[str]
    onnxruntime: list[str]


class BudgetSettings(Record):
    candidates: list[ModelRequest]
    other_precision: str | None
    interface: Interface
    conditions: TimingConditions


class BudgetFacts(Record):
    hardware: str
    candidates: list[Candidate]


BUDGET = StageKind(
    "budget:time_candidates", ("budget",), BudgetSettings, Nothing, BudgetFacts, 3, quick=True, alone=True
)


def plan(planning: Planning, candidates: list[ModelRequest], interface: Interface) -> Steps[Candidate]:
    spec, device = planning.spec, planning.device_timings
    settings = BudgetSettings(candidates, budget.other_precision(spec), interface, timing_conditions())
    yield (stage := planning.stage(BUDGET, settings, Nothing()))
    chosen, lines = budget.pick(spec, stage.facts.candidates, (device or stage.facts).hardware, device)
    words = f"{chosen.name}, the most promising that fits of {len(lines)} candidates"
    yield Remarks(recipe={"budget": words}, considered=lines)
    return chosen.candidate


@cache
def timing_conditions() -> TimingConditions:
    runtimes = ("onnxruntime", "onnxruntime-gpu")
    versions = [found.version for name in runtimes for found in importlib.metadata.distributions(name=name)]
    cpuinfo = Path("/proc/cpuinfo")
    model = re.findall(r"(?m)^(?:model name|CPU part|Model)\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return TimingConditions([platform.machine(), *sorted(set(model) or [platform.processor()])], versions[:1])
