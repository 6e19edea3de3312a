"""A stage: a function, and everything that its result depends on."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from kdpipe.files import Json, digest_of

STAGE_NAMES = (
    "method",
    "hardware",
    "data",
    "unlabeled",
    "teacher_data",
    "budget",
    "resolve",
    "augment",
    "frames",
    "teacher",
    "finetune",
    "targets",
    "init",
    "distill",
    "baseline",
    "generated",
    "teacher_test",
    "evaluate",
    "export",
    "quantize",
    "latency",
    "bundle",
    "report",
)
# Raise a task's revision when the same settings come to give another result. Every task starts at 1.
REVISIONS = dict.fromkeys(
    [
        "data:main",
        "data:extra",
        "resolve:models",
        "resolve:method",
        "teacher:from_file",
        "export:export",
        "export:latency",
        "budget:time_candidates",
        "deliver:bundle",
        "deliver:report",
    ],
    2,
)


def kind_of(name: str) -> str:
    """A stage's name without the number that it has in an ensemble or a chain."""
    return re.sub(r"_\d+\Z", "", name)


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    task: str
    """The function, as `module:name` under kdpipe.tasks."""
    settings: Json
    inputs: dict[str, "Stage"] = field(default_factory=dict)
    uses: dict[str, "Stage"] = field(default_factory=dict)
    """Inputs whose keys stay out of this one, because the settings hold what matters of them."""
    context: Json = field(default_factory=dict)
    alone: bool = False
    """It times things, so nothing else in the store may run beside it."""
    parallel: bool = False
    """Several devices can share its work."""
    seconds: float = 0.0
    disk: int = 0
    """Estimates."""

    @cached_property
    def ingredients(self) -> Json:
        inputs = {role: stage.key for role, stage in self.inputs.items()}
        return {"task": self.task, "revision": REVISIONS.get(self.task, 1), "settings": self.settings, "inputs": inputs}

    @cached_property
    def key(self) -> str:
        return digest_of(self.ingredients)[:24]

    @cached_property
    def kind(self) -> str:
        return kind_of(self.name)

    @cached_property
    def id(self) -> str:
        return f"{self.kind}-{self.key}"

    @property
    def needs(self) -> dict[str, "Stage"]:
        return self.inputs | self.uses

    @cached_property
    def ancestors(self) -> frozenset["Stage"]:
        return frozenset(self.needs.values()).union(*(stage.ancestors for stage in self.needs.values()))
