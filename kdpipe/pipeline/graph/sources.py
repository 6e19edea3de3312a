"""Lists the spec's image sources, and digests them for a key."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from kdpipe import limits
from kdpipe.data import notes
from kdpipe.data.listing import UNLABELED, WHOLE_SPLIT, Entry, Listing, short_name, standing_for
from kdpipe.data.sources import list_source, list_unlabeled, require_labels
from kdpipe.errors import InputError
from kdpipe.files import Json, digest_of
from kdpipe.pipeline.graph.inputs import Memo
from kdpipe.pipeline.store import Store
from kdpipe.specs.data import Data

T = TypeVar("T")
_READING = {"columns", "splits", "multi_label"}


class Sources:
    def __init__(self, data: Data, store: Store, others: list[str | None], memo: Memo) -> None:
        """`others` are further sources, which may lie inside the main one."""
        self.data, self.store, self._memo = data, store, memo
        self.notes: list[str] = []
        self.kind = ""
        self.left_out: dict[str, list[str]] = {}
        """The names of the files and rows that are not used, by what they are."""
        nested = [data.unlabeled, data.val, data.test, *others]
        self._skip = frozenset([store.root.resolve(), *(Path(path).resolve() for path in nested if path)])

    def _once(self, role: str, path: str, compute: Callable[[], T]) -> T:
        settings = self.data.model_dump_json(include={"path", "val", "test", "class_folders", "labels_from", *_READING})
        return self._memo.once((role, path, settings, self._skip), compute)

    def _list(self, path: str, **changes: object) -> Listing:
        return list_source(Path(path), self.data.model_copy(update=changes), self._skip)

    def _list_as(self, path: str, split: str) -> Listing:
        found = self._list(path, labels_from=None) if self.data.labels_from == "list" else self._list(path)
        if not found.entries:
            require_labels(found, path)
        # A packed file without a split holds class names, or has its splits inside.
        held = {e.split for e in found.entries if e.split or (e.format == "image" and e.label)} - {UNLABELED}
        meant = standing_for(split, held, path) | {UNLABELED}
        kept = {e for e in found.entries if e.split in meant or not (e.split or (e.format == "image" and e.label))}
        found.leave_out(f"other splits of data.{split}", (e.path for e in found.entries if e not in kept))
        found.entries = [
            e._replace(split=split, label=WHOLE_SPLIT if e.format == "parquet" else e.label)
            for e in found.entries
            if e in kept
        ]
        return found

    @cached_property
    def _main(self) -> Listing:
        def listing() -> Listing:
            found = self._list(self.data.path or "")
            require_labels(found, self.data.path or "")
            for split, path in (("val", self.data.val), ("test", self.data.test)):
                if path:
                    found.entries += (other := self._list_as(path, split)).entries
                    found.take_remarks(other)
            return found

        return self._noted(self._once("main", "", listing), self.data.path or "")

    def main(self) -> tuple[Json, Json]:
        labelled = [entry for entry in self._main.entries if not entry.is_unlabeled]
        return self._keyed("main", labelled, self.data.path or "", "labelled")

    def unlabeled_files(self) -> list[str]:
        """The names of the main source's image files that have no label."""
        root = _root(self.data.path or "")
        return [short_name(entry.path, root) for entry in self._main.entries if entry.is_unlabeled]

    def unlabeled(self, in_packs: bool) -> tuple[Json, Json]:
        """`data.unlabeled`, and the main source's unlabelled images. With `in_packs`, its packed files have some."""
        entries = [e for e in self._main.entries if e.is_unlabeled or (in_packs and e.format != "image")]
        if path := self.data.unlabeled:
            entries += self._noted(
                self._once("extra", path, lambda: list_unlabeled(Path(path), self._skip)), path
            ).entries
        return self._keyed("unlabeled", entries, path or self.data.path or "", "unlabeled")

    def test_only(self) -> tuple[Json, Json]:
        """A source's test split or, if it has no splits, all of it. No other image is opened, even to be hashed."""
        path = self.data.test or self.data.path or ""
        found = self._noted(self._once("test", path, lambda: self._list(path)), path)
        require_labels(found, path)
        tested = [entry for entry in found.entries if entry.split in ("test", "") and not entry.is_unlabeled]
        if any(entry.split == "test" for entry in tested):
            tested = [entry for entry in tested if entry.split or entry.format != "image"]
        if not any(entry.label not in ("labels", "names") or entry.format == "image" for entry in tested):
            raise InputError(f"{path} has no labelled test split, and a data-free run may open no other.")
        if not self.data.test and any(entry.format == "image" and not entry.split for entry in tested):
            note = "data.path has no splits, so it is all for testing. If the teacher learnt from it, scores flatter."
            self.notes.append(note)
        if self.data.test:
            tested = [e._replace(split="test", label=WHOLE_SPLIT) if e.format == "parquet" else e for e in tested]
        settings, context = self._keyed("test", tested, path, "test")
        return settings | {"test_only": True}, context

    def teacher_data(self, path: str) -> tuple[Json, Json]:
        found = self._noted(self._once("teacher", path, lambda: self._list(path)), path)
        require_labels(found, path)
        if unlabeled := [short_name(entry.path, _root(path)) for entry in found.entries if entry.is_unlabeled]:
            self.notes.append(notes.left_out("images of teacher.data that have no label", unlabeled))
        return self._keyed("teacher", [entry for entry in found.entries if not entry.is_unlabeled], path, "labelled")

    def _noted(self, listing: Listing, path: str) -> Listing:
        self.kind, root = self.kind or listing.kind, _root(path)
        self.notes += dict.fromkeys(listing.notes)
        # One list may name the images that another leaves out.
        used = {os.path.normpath(entry.path) for entry in listing.entries} if listing.left_out else set()
        for reason, files in listing.left_out.items():
            if names := [short_name(file, root) for file in dict.fromkeys(files) if os.path.normpath(file) not in used]:
                self.left_out[reason] = self.left_out.get(reason, []) + names
                self.notes.append(notes.left_out(reason, names))
        return listing

    def _keyed(self, role: str, entries: list[Entry], path: str, keep: str) -> tuple[Json, Json]:
        """What goes into the key, and the listing for the stage to read. Names and places stay out of the key."""
        return self._once(f"{role} digests", path, lambda: self._digested(entries, _root(path), keep))

    def _digested(self, entries: list[Entry], root: str, keep: str) -> tuple[Json, Json]:
        digest = self.store.digests.of
        rows = [(digest(e.path, limits.IMAGE_FILE_BYTES if e.format == "image" else None), *e) for e in entries]
        rows.sort(key=lambda row: (row[0], row[2:], row[1]))
        reading = self.data.model_dump(include=_READING)
        settings = {
            "images": digest_of([row[0] for row in rows]),
            "labels or splits": digest_of([row[2:] for row in rows]),
        }
        if any(row[-1] == "parquet" for row in rows):
            settings["columns"] = digest_of(reading)
        names = digest_of([short_name(row[1], root) for row in rows])
        return settings, {"source": {"entries": rows, "reading": reading, "root": root, "names": names, "keep": keep}}


def _root(path: str) -> str:
    return path if Path(path).is_dir() else str(Path(path).parent)
