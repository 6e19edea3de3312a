"""Lists the spec's image sources, and digests them for a key."""

import os
from collections.abc import Callable
from dataclasses import field
from pathlib import Path

from kdpipe import limits
from kdpipe.data import notes
from kdpipe.data.listing import UNLABELED, WHOLE_SPLIT, Entry, Listing, short_name, standing_for
from kdpipe.data.sources import list_source, list_unlabeled, require_labels
from kdpipe.errors import InputError
from kdpipe.facts.data import Keep, Source
from kdpipe.files import digest_of
from kdpipe.planning.files import Files, T
from kdpipe.record import UNHASHED, Record
from kdpipe.specs.model import Spec

_READING = {"columns", "splits", "multi_label"}


class Content(Record, kw_only=True):
    """What a key holds of a source. Names and places stay out of it."""

    images: str
    labels: str = field(metadata={"alias": "labels or splits"})
    columns: str | None = None
    clips: str | None = None
    """The key of the stage that sampled its video clips."""
    source: Source = field(metadata=UNHASHED)


class Listed(Record):
    content: Content
    kind: str
    names: str
    """A digest of the files' names."""
    notes: list[str]
    left_out: dict[str, list[str]]
    unlabeled: list[Entry]

    @property
    def unlabeled_names(self) -> list[str]:
        return [short_name(entry.path, self.content.source.root) for entry in self.unlabeled]


class Sources:
    def __init__(self, spec: Spec, files: Files) -> None:
        self.data, self.files = spec.data, files
        nested = [spec.data.unlabeled, spec.data.val, spec.data.test, *(each.data for each in spec.teachers)]
        self._skip = frozenset([files.store.root.resolve(), *(Path(path).resolve() for path in nested if path)])

    def _once(self, role: str, path: str | None, compute: Callable[[], T]) -> T:
        settings = self.data.model_dump_json(include={"path", "val", "test", "class_folders", "labels_from", *_READING})
        return self.files.memo.once((role, path, settings, self._skip), compute)

    def _list(self, path: str) -> Listing:
        found = list_source(Path(path), self.data, self._skip)
        require_labels(found, path)
        return found

    def _list_as(self, path: str, split: str) -> Listing:
        data = self.data.model_copy(update={"labels_from": None}) if self.data.labels_from == "list" else self.data
        if not (found := list_source(Path(path), data, self._skip)).entries:
            require_labels(found, path)
        # A packed file without a split holds class names, or has its splits inside.
        held = {e.split for e in found.entries if e.split or (e.format == "image" and e.label)} - {UNLABELED}
        meant = standing_for(split, held, path) | {UNLABELED}
        kept = {e for e in found.entries if e.split in meant or not (e.split or (e.format == "image" and e.label))}
        found.leave_out(f"other splits of data.{split}", (e.path for e in found.entries if e not in kept))
        found.entries = [_as_split(entry, split) for entry in found.entries if entry in kept]
        return found

    def _labelled(self, path: str | None) -> Listing:
        found = self._list(path) if path else Listing("images")
        for split, other_path in (("val", self.data.val), ("test", self.data.test)):
            if other_path:
                found.entries += (other := self._list_as(other_path, split)).entries
                found.take_remarks(other)
        return found

    def main(self, path: str) -> Listed:
        return self._once("main", path, lambda: self._digested(self._labelled(path), path, "labelled"))

    def pooled(self) -> Listed:
        """The labelled and the unlabelled images as one source."""

        def listed() -> Listed:
            found = self._labelled(self.data.path)
            if path:
                other = list_unlabeled(Path(path), self._skip)
                named = {os.path.normpath(entry.path) for entry in found.entries}
                found.entries += [entry for entry in other.entries if os.path.normpath(entry.path) not in named]
                found.take_remarks(other)
            return self._digested(found, self.data.path or path or "", "all")

        return self._once("pooled", path := self.data.unlabeled, listed)

    def labels_so_far(self) -> list[Entry]:
        """Those of data.path alone."""
        return (
            [entry for entry in self._list(self.data.path).entries if not entry.is_unlabeled] if self.data.path else []
        )

    def unlabeled(self, main: Listed, in_packs: bool) -> Listed:
        """`data.unlabeled`, and the main source's unlabelled images. With `in_packs`, its packed files have some."""

        def listed() -> Listed:
            found = list_unlabeled(Path(path), self._skip) if path else Listing("images")
            packs = (Entry(*row[1:]) for row in main.content.source.rows if in_packs and row[-1] != "image")
            found.entries += [*main.unlabeled, *packs]
            return self._digested(found, path or main.content.source.root, "unlabeled")

        return self._once("unlabeled", path := self.data.unlabeled, listed)

    def test_only(self, path: str) -> Listed:
        """A source's test split or, if it has no splits, all of it. No other image is opened, even to be hashed."""

        def listed() -> Listed:
            found = self._list(path)
            tested = [entry for entry in found.entries if entry.split in ("test", "") and not entry.is_unlabeled]
            if any(entry.split == "test" for entry in tested):
                tested = [entry for entry in tested if entry.split or entry.format != "image"]
            if not any(entry.label not in ("labels", "names") or entry.format == "image" for entry in tested):
                raise InputError(f"{path} has no labelled test split, and a data-free run may open no other.")
            if not self.data.test and any(entry.format == "image" and not entry.split for entry in tested):
                found.notes.append(
                    "data.path has no splits, so it is all for testing. If the teacher learnt from it, scores flatter."
                )
            found.entries = [_as_split(e, "test") if self.data.test and e.format == "parquet" else e for e in tested]
            return self._digested(found, path, "test")

        return self._once("test", path, listed)

    def teacher_data(self, path: str) -> Listed:
        return self._once("teacher", path, lambda: self._digested(self._list(path), path, "labelled"))

    def _digested(self, listing: Listing, path: str, keep: Keep) -> Listed:
        root, digest = path if Path(path).is_dir() else str(Path(path).parent), self.files.store.digests.of
        keeps_unlabeled = keep in ("unlabeled", "all")
        unlabeled = [entry for entry in listing.entries if entry.is_unlabeled and not keeps_unlabeled]
        entries = (entry for entry in listing.entries if keeps_unlabeled or not entry.is_unlabeled)
        rows = [(digest(e.path, limits.IMAGE_FILE_BYTES if e.format == "image" else None), *e) for e in entries]
        rows.sort(key=lambda row: (row[0], row[2:], row[1]))
        has_columns = any(row[-1] == "parquet" for row in rows)
        content = Content(
            images=digest_of([row[0] for row in rows]),
            labels=digest_of([row[2:] for row in rows]),
            columns=digest_of(self.data.model_dump(include=_READING)) if has_columns else None,
            source=Source(list(rows), root, keep, self.data.columns, self.data.splits, self.data.multi_label),
        )
        # One list may name the images that another leaves out.
        used = {os.path.normpath(entry.path) for entry in listing.entries} if listing.left_out else set()
        left_out = {
            reason: names
            for reason, files in listing.left_out.items()
            if (names := [short_name(f, root) for f in dict.fromkeys(files) if os.path.normpath(f) not in used])
        }
        said = [*dict.fromkeys(listing.notes), *(notes.left_out(*each) for each in left_out.items())]
        names_digest = digest_of([short_name(row[1], root) for row in rows])
        return Listed(content, listing.kind, names_digest, said, left_out, unlabeled)


def _as_split(entry: Entry, split: str) -> Entry:
    return entry._replace(split=split, label=WHOLE_SPLIT if entry.format == "parquet" else entry.label)
