"""The store: plain folders, one a stage, each published by one rename. docs/store.md gives the format."""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from kdpipe.errors import InputError
from kdpipe.files import TEMPORARY_SUFFIX, Json, file_digest, read_json, write_json
from kdpipe.pipeline.digests import Digests, signature

FORMAT_VERSION = 1
STAGE_ID = re.compile(r"[a-z_0-9]+-[0-9a-f]{24}")
_MARKER = "kdpipe-store-v"


class Store:
    def __init__(self, root: Path) -> None:
        self.root, self.cache = root, root / "cache"
        if root.exists() and not root.is_dir():
            raise InputError(f"The store {root} is a file, not a folder.")
        names = [path.name for path in root.iterdir() if path.name[0] != "."] if root.exists() else []
        versions = [name.removeprefix(_MARKER) for name in names if name.startswith(_MARKER)]
        if versions and versions != [str(FORMAT_VERSION)]:
            raise InputError(f"The store {root} has format {versions[0]}, from a newer kdpipe. Upgrade kdpipe.")
        if set(names) - {"lost+found"} and not versions and not self._has_stages():
            raise InputError(
                f"{root} holds other files and is not a kdpipe store. Give --store an empty or new folder."
            )

    def _has_stages(self) -> bool:
        return any(STAGE_ID.fullmatch(path.parent.name) for path in self.root.glob("stages/*/manifest.json"))

    def create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        if not (marker := self.root / f"{_MARKER}{FORMAT_VERSION}").exists():
            marker.touch()
        for name in ("stages", "partial", "locks", "logs", "runs"):
            (self.root / name).mkdir(exist_ok=True)

    @cached_property
    def digests(self) -> Digests:
        return Digests(self.root / "digests.json")

    def folder(self, stage: str) -> Path:
        return self.root / "stages" / stage

    def partial(self, stage: str) -> Path:
        return self.root / "partial" / stage

    def log(self, stage: str) -> Path:
        return self.root / "logs" / f"{stage}.log"

    def manifest(self, stage: str) -> Json:
        return read_json(self.folder(stage) / "manifest.json")

    def facts(self, stage: str) -> Json:
        return read_json(self.folder(stage) / "facts.json")

    def has(self, stage: str) -> bool:
        """Whether the stage is published, with every file as it was written."""
        try:
            files = self.manifest(stage)["files"]
            return "facts.json" in files and all(self._intact(self.folder(stage) / n, f) for n, f in files.items())
        except (KeyError, TypeError, AttributeError, OSError):
            return False

    def _intact(self, path: Path, written: Json) -> bool:
        return bool(signature(path.stat()) == written["signature"] or self.digests.of(path) == written["sha256"])

    def publish(self, stage: str, record: Json) -> None:
        """The caller holds the stage's lock."""
        out, files = self.partial(stage) / "out", {}
        for path in sorted(out.iterdir()):
            if path.name.endswith(TEMPORARY_SUFFIX) or path.name == "manifest.json":
                path.unlink()
                continue
            with path.open("r+b") as file:
                os.fsync(file.fileno())
            files[path.name] = {"sha256": file_digest(path), "signature": signature(path.stat())}
        write_json(out / "manifest.json", record | {"files": files})
        self.discard(stage, also=list(files))
        out.rename(self.folder(stage))
        shutil.rmtree(self.partial(stage), ignore_errors=True)

    def discard(self, stage: str, also: list[str] | None = None) -> None:
        """Deletes a stage's own files, and sets aside any others. The caller holds the stage's lock."""
        folder = self.folder(stage)
        if folder.is_symlink():
            folder.unlink()
        if not folder.exists():
            return
        listed = self.manifest(stage).get("files")
        ours = {"manifest.json", *(also or []), *(listed if isinstance(listed, dict) else [])}
        for path in sorted(folder.iterdir(), key=lambda path: path.name == "manifest.json"):
            if path.name in ours and not path.is_dir():
                path.unlink()
        if any(folder.iterdir()):
            (self.root / "set-aside").mkdir(exist_ok=True)
            folder.rename(self.root / "set-aside" / f"{stage}-{uuid.uuid4().hex[:6]}")
        else:
            folder.rmdir()

    def lock(self, name: str) -> FileLock:
        """An operating-system lock, which ends with its holder."""
        return FileLock(self.root / "locks" / f"{name}.lock")

    def is_held(self, name: str) -> bool:
        if not (self.root / "locks" / f"{name}.lock").exists():
            return False
        try:
            with self.lock(name).acquire(timeout=0):
                return False
        except Timeout:
            return True

    def held(self, pattern: str) -> list[str]:
        return [path.stem for path in self.root.glob(f"locks/{pattern}.lock") if self.is_held(path.stem)]

    @contextlib.contextmanager
    def claim(self, stage: str, alone: bool, waiting: Callable[[], None]) -> Iterator[None]:
        """Makes the caller the stage's only writer and, with `alone`, the only stage running in this store."""
        ours, quiet = self.lock(stage), self.lock("quiet")
        with contextlib.ExitStack() as held:
            while not ours.is_locked:
                with contextlib.suppress(Timeout), quiet.acquire(timeout=0.2):
                    held.enter_context(ours.acquire(timeout=0))
                    if alone:
                        held.enter_context(quiet.acquire())
                if not ours.is_locked:
                    waiting()
                    time.sleep(0.1)
            while alone and any(name != stage and STAGE_ID.fullmatch(name) for name in self.held("*-*")):
                waiting()
                time.sleep(0.2)
            yield
