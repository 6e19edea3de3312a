"""Turns the user's files into what a key can hold: digests of their content."""

import contextlib
import itertools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from kdpipe.errors import InputError
from kdpipe.files import read_json, write_json
from kdpipe.pipeline.store import Store
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.user_code import UNREADABLE, folder_digest, imports_digest

T = TypeVar("T")
_PUBLISHED = "published.json"


class Memo:
    """What one command has found out already, so that a sweep reads each source once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        known: T = self._known[key]
        return known


class Files:
    def __init__(self, store: Store, memo: Memo) -> None:
        self.store, self.memo = store, memo
        self.paths: dict[str, str] = {}
        """By digest, for the tasks to find them again."""

    def digest(self, path: str, required: bool = True) -> str:
        digest = self.memo.once(("file", path), lambda: self.store.digests.of(path))
        if digest != UNREADABLE:
            self.paths.setdefault(digest, path)
        elif required:
            raise InputError(f"Cannot read {path}.")
        return digest

    @property
    def published(self) -> dict[str, dict[str, str]]:
        """For each published model, its files' digests by path, as this store last saw them. The weights come first."""
        return self.memo.once("published", lambda: read_json(self.store.root / _PUBLISHED))

    def remember_published(self, found: dict[str, dict[str, str]]) -> None:
        """A library's cache may be cleared, which must change no key."""
        for model, digests in found.items():
            before = self.published.get(model, {})
            if list(digests.items()) != list(before.items())[: len(digests)]:
                self.published[model] = digests | before | digests
                with contextlib.suppress(OSError):  # a read-only store can still serve a cached run
                    write_json(self.store.root / _PUBLISHED, self.published)

    def _token(self, path: str) -> str:
        """Equal files in two folders are told apart, since the files beside them may differ."""
        digest = self.digest(path)
        tokens = (f"{digest}+{number}" if number > 1 else digest for number in itertools.count(1))
        return next(token for token in tokens if Path(self.paths.setdefault(token, path)).parent == Path(path).parent)

    def model(self, name: str) -> tuple[str, str]:
        """A model's or method's name with any path replaced by the file's digest, and a digest of what it imports."""
        kind = model_kind(name)
        if kind.is_file and kind.is_published:
            return self._token(name) + ".json", folder_digest(Path(name).parent, self.store.digests.of)
        if not kind.is_code:
            return self._token(name) + Path(name).suffix.lower() if kind.is_file else name, ""
        path, _, factory = name.rpartition(":")
        return f"{self._token(path)}.py:{factory}", self.memo.once(
            ("imports", path), lambda: imports_digest(Path(path))
        )
