"""Typed values, and the one place where they become JSON and come back."""

from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar, dataclass_transform

from pydantic import BaseModel, TypeAdapter

from kdpipe.files import read_json

T = TypeVar("T")
ALWAYS = {"always": True}
"""A field's metadata: it is written even while it has its default."""
UNHASHED = {"unhashed": True}
"""A field's metadata: it reaches the task and stays out of the key, as paths and estimates must."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """A dataclass that mypy treats as frozen. The shared methods are written here once, which halves start-up time.

    A field is left out of the JSON while it has its default, so a new field changes no key and breaks no old store.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclass(cls, repr=False, eq=False, kw_only=kw_only)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class Nothing(Record):
    """For a stage without settings, inputs or facts."""


def fields_of(record: Any, hashed: bool = False) -> list[Field[Any]]:
    return [each for each in fields(record) if not (hashed and "unhashed" in each.metadata)]


def to_json(value: Any, hashed: bool = False) -> Any:
    """With `hashed`, only what belongs in a key."""
    if isinstance(value, Record):
        return {
            each.metadata.get("alias", each.name): to_json(content, hashed)
            for each in fields_of(value, hashed)
            if (content := getattr(value, each.name)) != _default(each) or "always" in each.metadata
        }
    if isinstance(value, dict):
        return {key: to_json(item, hashed) for key, item in value.items()}
    if isinstance(value, list) or (isinstance(value, tuple) and value and isinstance(value[-1], Record)):
        return [to_json(item, hashed) for item in value]
    return value.model_dump() if isinstance(value, BaseModel) else value


def _default(each: Field[Any]) -> object:
    return each.default if each.default_factory is MISSING else each.default_factory()


def from_json(kind: type[T], content: object) -> T:
    value: T = _adapter(kind).validate_python(content)  # type: ignore[arg-type]
    return value


_adapter = cache(TypeAdapter)
Facts_co = TypeVar("Facts_co", bound=Record, covariant=True)


class Built(Generic[Facts_co]):
    """A stage as its readers see it: a folder, and what it found."""

    def __init__(self, folder: Path, facts_type: type[Facts_co]) -> None:
        self.folder, self.facts_type = folder, facts_type

    @cached_property
    def facts(self) -> Facts_co:
        return from_json(self.facts_type, read_json(self.folder / "facts.json"))
