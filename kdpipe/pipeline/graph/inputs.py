"""Turns the user's files into what a key can hold: digests of their content."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from kdpipe import limits
from kdpipe.errors import InputError
from kdpipe.files import Json
from kdpipe.pipeline.store import Store
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.load import parse, read_text
from kdpipe.specs.user_code import imports_digest

T = TypeVar("T")


class _Timing(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)
    p50: PositiveFloat
    p95: PositiveFloat


class _DeviceTimings(BaseModel):
    model_config = ConfigDict(defer_build=True)
    hardware: str
    latency_ms: dict[str, _Timing]


def device_timings(path: str) -> Json:
    content = parse(read_text(Path(path), limits.SPEC_BYTES), path)
    try:
        return _DeviceTimings.model_validate(content).model_dump()
    except ValidationError:
        raise InputError(f"export.device_timings: {path} was not written by `predict.py --benchmark`.") from None


class Memo:
    """What one command has found out already, so that a sweep reads each source once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        known: T = self._known[key]
        return known


class Inputs:
    def __init__(self, store: Store, memo: Memo) -> None:
        self.store, self._memo = store, memo
        self.files: dict[str, str] = {}

    def file(self, path: str) -> str:
        digest = self._memo.once(("file", path), lambda: self.store.digests.of(path))
        if digest == "unreadable":
            raise InputError(f"Cannot read {path}.")
        self.files[digest] = path
        return digest

    def model(self, name: str) -> Json:
        """A model's name with any path replaced by the file's digest."""
        kind = model_kind(name)
        if kind != "source":
            return {"model": f"{self.file(name)}.onnx" if kind == "onnx" else name, "imports": ""}
        path, _, factory = name.rpartition(":")
        imports = self._memo.once(("imports", path), lambda: imports_digest(Path(path)))
        return {"model": f"{self.file(path)}.py:{factory}", "imports": imports}
