"""Reads a spec file, applies overrides and sweeps, and reports every mistake at once."""

import copy
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kdpipe import limits
from kdpipe.errors import InputError, bullets, did_you_mean
from kdpipe.files import Json, digest_of
from kdpipe.specs.fields import Block
from kdpipe.specs.model import Spec, Sweepable

BlockT = TypeVar("BlockT", bound=Block)
SpecSource = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Project:
    """A spec as read: where it lies, and its runs by the sweep's cell name ("" without a sweep)."""

    base: Path
    name: str
    cells: dict[str, Spec]
    choices: dict[str, Json] = field(default_factory=dict)
    """The values that the sweep gave each cell."""


def load(source: SpecSource, overrides: Mapping[str, Any] | None = None) -> Project:
    if isinstance(source, Mapping):
        base, raw = Path.cwd(), parse(json.dumps(source, default=str), "The spec")
    else:
        path = Path(source).expanduser().absolute()
        base, raw = path.parent, parse(read_bytes(path, limits.SPEC_BYTES), str(path))
        if isinstance(raw, dict):
            raw.setdefault("name", path.stem)
    if not isinstance(raw, dict):
        raise InputError('A spec is one JSON object, such as {"data": {"path": "photos"}}.')
    raw = _with(raw, json.loads(json.dumps(dict(overrides or {}), default=str)))
    if not raw.get("sweep"):
        only = _validate(Spec, raw, base)
        return Project(base, only.name, {"": only})
    # The rest need only be whole once a cell's values are in.
    spec = _validate(Sweepable, {key: raw[key] for key in Sweepable.model_fields if key in raw}, base)
    assert spec.sweep
    limits.refuse_over(math.prod(map(len, spec.sweep.values())), limits.SWEEP_CELLS, "sweep cells")
    keys = sorted(spec.sweep)
    choices = [dict(zip(keys, values, strict=True)) for values in itertools.product(*map(spec.sweep.get, keys))]  # type: ignore[arg-type]
    raw = {key: value for key, value in raw.items() if key != "sweep"}
    named = {_cell_name(choice): choice for choice in choices}
    return Project(
        base, spec.name, {name: _validate(Spec, _with(raw, choice), base) for name, choice in named.items()}, named
    )


def _cell_name(choice: Json) -> str:
    words = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in choice.items())
    return f"{re.sub(r'[^A-Za-z0-9.,=_]+', '_', words)[:80]}-{digest_of(choice)[:6]}"


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            limits.refuse_over(path.stat().st_size, limit, f"bytes in {path}")
            return file.read(limit if not path.is_file() else -1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def parse(text: str | bytes, where: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f'{where}: the key "{repeated[0]}" is given twice.')
        return dict(pairs)

    too_deep = InputError(f"{where} is nested too deeply: the limit is {limits.SPEC_DEPTH} levels.")
    try:
        value = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{where}, line {error.lineno}, column {error.colno}: {_syntax_advice(error)}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise InputError(f"{where} holds a number with too many digits.") from None
    level = [value]
    for _ in range(limits.SPEC_DEPTH + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [child for children in nested for child in children]
    if level:
        raise too_deep
    return value


def _syntax_advice(error: json.JSONDecodeError) -> str:
    before, found = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 1]
    if "escape" in error.msg:
        return f"{error.msg}. Write a backslash twice, or use forward slashes."
    if found in ("/", "#"):
        return "JSON has no comments."
    if found in ("'", "\u201c", "\u201d"):
        return "JSON needs straight double quotes."
    if before == "," and found in ("}", "]"):
        return "Remove the comma before the closing bracket."
    return f"{error.msg}."


def parse_override(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where a value that is not JSON is a string."""
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise InputError(f'--set takes KEY=VALUE, such as distill.epochs=5, not "{text}".')
    try:
        return key, parse(value, f"--set {key}")
    except InputError:
        if value.startswith(("{", "[")):
            raise
        return key, value


def _with(raw: Json, values: Mapping[str, Any]) -> Json:
    changed = copy.deepcopy(raw)
    for dotted, value in values.items():
        limits.refuse_over(dotted.count("."), limits.SPEC_DEPTH, "levels in a dotted path")
        _put(changed, dotted.split("."), copy.deepcopy(value), dotted)
    return changed


def _put(block: Any, path: list[str], value: Any, dotted: str) -> None:
    key: Any = path[0]
    if isinstance(block, list):
        if key not in map(str, range(len(block))):
            raise InputError(f'{dotted}: "{key}" stands in a list. Give a position from 0 to {len(block) - 1} first.')
        key = int(key)
    if len(path) == 1:
        block[key] = value
        return
    if not isinstance(block[key] if isinstance(block, list) else block.get(key), dict | list):
        block[key] = {}
    _put(block[key], path[1:], value, dotted)


def _validate(kind: type[BlockT], raw: Json, base: Path) -> BlockT:
    try:
        return kind.model_validate(raw, context={"base": base})
    except ValidationError as error:
        raise InputError(bullets("The spec has errors:", map(_describe, error.errors()))) from None


def _describe(error: ErrorDetails) -> str:
    location = [str(part) for part in error["loc"] if part != "[key]"]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        known = _keys_at(location[:-1])
        message = f"Unknown key.{did_you_mean(location[-1], known) or ' Choose from ' + ', '.join(known) + '.'}"
    elif error["type"] == "missing":
        message = "This key is required."
    elif error["type"] == "model_type":
        message = f"Give an object, with keys from {', '.join(_keys_at(location))}."
    elif error["type"] != "value_error":
        message += f", not {json.dumps(error['input'], default=str)[:60]}."
        if error["type"] == "literal_error":
            message += did_you_mean(str(error["input"]), re.findall(r"'(\w+)'", error["ctx"]["expected"]))
    return f"{'.'.join(location)}: {message}" if location else message


def _keys_at(location: list[str]) -> list[str]:
    block: type[Block] = Spec
    for part in location:
        if part in block.model_fields:  # or else a position in a list, or an added method's name
            options = [block.model_fields[part].annotation]
            for option in options:
                options += get_args(option)
            block = next(option for option in options if isinstance(option, type) and issubclass(option, Block))
    return [name for name, field in block.model_fields.items() if not field.alias]
