"""Turns the user's files into what a key can hold: digests of their content."""

import itertools
from collections.abc import Callable, Container, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from kdpipe import limits
from kdpipe.errors import InputError, KdpipeError
from kdpipe.files import Json
from kdpipe.pipeline.stage import Stage
from kdpipe.pipeline.store import Store
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.load import parse, read_text
from kdpipe.specs.user_code import UNREADABLE, Read, file_token, imports_digest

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

    def _digest(self, path: str) -> str:
        return self._memo.once(("file", path), lambda: self.store.digests.of(path))

    def file(self, path: str) -> str:
        if (digest := self._digest(path)) == UNREADABLE:
            raise InputError(f"Cannot read {path}.")
        self.files.setdefault(digest, path)
        return digest

    def _token(self, path: str) -> str:
        """Equal files in two folders are told apart, since the files beside them may differ."""
        digest = self.file(path)
        tokens = (f"{digest}+{number}" if number > 1 else digest for number in itertools.count(1))
        return next(token for token in tokens if Path(self.files.setdefault(token, path)).parent == Path(path).parent)

    def settle(self, stage: Stage, settle: Callable[[Stage], Json], taken: Container[str]) -> Json:
        """For a stage that finds out by running which files a user's model or method reads, and lists them in `reads`.

        While those have changed since, it is asked again with their digests in its key, under a name not yet `taken`.
        """
        while True:
            facts, now, changed = settle(stage), dict(stage.settings.get("reads", {})), []
            for owner, read in ((owner, Read(*each)) for owner, reads in facts.get("reads", []) for each in reads):
                path = str(read.path(Path(self.files[file_token(owner)])))
                digest = now[f"{file_token(owner)}/{read.name}"] = self._digest(path)
                changed += [path] * (digest != read.digest)
                if digest != UNREADABLE:
                    self.file(path)
            if not changed:
                return facts
            if now == stage.settings.get("reads"):
                raise KdpipeError(f"{changed[0]} changed during the run. Run again with --force {stage.kind}.")
            name = next(name for number in itertools.count(2) if (name := f"{stage.kind}_{number}") not in taken)
            stage = replace(stage, name=name, settings=stage.settings | {"reads": now})

    def model(self, name: str) -> Json:
        """A model's name with any path replaced by the file's digest."""
        kind = model_kind(name)
        if kind != "source":
            return {"model": f"{self._token(name)}.onnx" if kind == "onnx" else name, "imports": ""}
        path, _, factory = name.rpartition(":")
        imports = self._memo.once(("imports", path), lambda: imports_digest(Path(path)))
        return {"model": f"{self._token(path)}.py:{factory}", "imports": imports}
