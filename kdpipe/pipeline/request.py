"""A stage on its way from the scheduling process to the one that computes it."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from kdpipe.files import Json
from kdpipe.pipeline.stage import AnyStage
from kdpipe.record import Built, Record, from_json, to_json


class Ranks(Record):
    devices: int
    nodes: int
    master: str | None
    attempt: str = ""


class Request(Record):
    store: str
    id: str
    ingredients: Json
    settings: tuple[str, Json]
    inputs: tuple[str, Json]
    """Each is the name of a type, and a value of it."""
    files: dict[str, str]
    alone: bool
    slot: tuple[int, int] = (0, 1)
    ranks: Ranks | None = None

    @classmethod
    def of(cls, stage: AnyStage, store: Path, files: dict[str, str]) -> "Request":
        places = {name: _each(value, _place) for name, value in vars(stage.inputs).items()}
        settings, inputs = (_name(type(stage.settings)), to_json(stage.settings)), (_name(type(stage.inputs)), places)
        return cls(str(store), stage.id, stage.ingredients, settings, inputs, files, stage.kind.alone)

    def typed_settings(self) -> Any:
        return from_json(resolve_name(self.settings[0]), self.settings[1])

    def typed_inputs(self) -> Any:
        return resolve_name(self.inputs[0])(**{name: _each(value, _built) for name, value in self.inputs[1].items()})


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _place(stage: AnyStage) -> str:
    return f"{_name(stage.facts_type)} {stage.folder}"


def _built(place: str) -> Built[Record]:
    facts_type, _, folder = place.partition(" ")
    return Built(Path(folder), resolve_name(facts_type))


def _each(value: Any, convert: Callable[[Any], object]) -> object:
    if isinstance(value, dict):
        return {name: convert(item) for name, item in value.items()}
    return list(map(convert, value)) if isinstance(value, list) else value and convert(value)
