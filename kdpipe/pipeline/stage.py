"""A stage: a task, and everything that its result depends on."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from kdpipe.files import Json, digest_of
from kdpipe.record import Built, Facts_co, Record, fields_of, to_json

Settings = TypeVar("Settings", bound=Record)
Inputs = TypeVar("Inputs", bound=Record)
Facts = TypeVar("Facts", bound=Record)
STAGE_NAMES: set[str] = set()
"""Filled in by the declarations."""


@dataclass(frozen=True)
class StageKind(Generic[Settings, Inputs, Facts]):
    """Declares a task with its types. Inputs are `Built` stages, each alone, in a list or by name."""

    task: str
    """The function, as `module:name` under kdpipe.tasks."""
    names: tuple[str, ...]
    """What its stages may be called. The first is the usual one."""
    settings: type[Settings]
    inputs: type[Inputs]
    facts: type[Facts]
    revision: int = 1
    """Raise it when the same settings come to give another result."""
    quick: bool = False
    """It is built as soon as it is planned, so that planning can read its facts."""
    alone: bool = False
    """It times things, so nothing else in the store may run beside it."""
    parallel: bool = False
    """Several devices can share its work."""

    def __post_init__(self) -> None:
        STAGE_NAMES.update(self.names)


def unnumbered(name: str) -> str:
    """A stage's name without the number that it has in an ensemble or a chain."""
    return re.sub(r"_\d+\Z", "", name)


def numbered(name: str, position: int) -> str:
    """teacher, teacher_2, teacher_3 and so on."""
    return f"{name}_{position + 1}" if position else name


class Stage(Built[Facts_co]):
    """`seconds` and `disk` are estimates."""

    def __init__(
        self,
        kind: StageKind[Any, Any, Facts_co],
        name: str,
        settings: Record,
        inputs: Record,
        locate: Callable[[str], Path],
        seconds: float = 0.0,
        disk: int = 0,
    ) -> None:
        self.kind, self.name, self.settings, self.inputs = kind, name, settings, inputs
        self.seconds, self.disk, self.needs = seconds, disk, _by_role(inputs, hashed=False)
        keys = {role: stage.key for role, stage in _by_role(inputs, hashed=True).items()}
        self.ingredients: Json = {"task": kind.task, "revision": kind.revision, "inputs": keys}
        self.ingredients["settings"] = to_json(settings, hashed=True)
        self.key: str = digest_of(self.ingredients)[:24]
        self.id = f"{unnumbered(name)}-{self.key}"
        super().__init__(locate(self.id), kind.facts)

    @cached_property
    def ancestors(self) -> frozenset["AnyStage"]:
        return frozenset(self.needs.values()).union(*(stage.ancestors for stage in self.needs.values()))


AnyStage = Stage[Record]


def _by_role(inputs: Record, hashed: bool) -> dict[str, AnyStage]:
    roles: dict[str, AnyStage] = {}
    for field in fields_of(inputs, hashed):
        value = getattr(inputs, field.name)
        if isinstance(value, list):
            roles |= {numbered(field.name, position): stage for position, stage in enumerate(value)}
        elif value:
            roles |= value if isinstance(value, dict) else {field.name: value}
    return roles
