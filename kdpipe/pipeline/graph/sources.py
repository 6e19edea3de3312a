"""Lists the spec's image sources, and digests them for a key."""

from collections.abc import Callable
from pathlib import Path

from kdpipe import limits
from kdpipe.data.listing import Listing, short_name, standing_for
from kdpipe.data.sources import list_source, list_unlabeled
from kdpipe.errors import InputError
from kdpipe.files import Json, digest_of
from kdpipe.pipeline.graph.inputs import Memo
from kdpipe.pipeline.store import Store
from kdpipe.specs.data import Data


class Sources:
    def __init__(self, data: Data, store: Store, others: list[str | None], memo: Memo) -> None:
        """`others` are further sources, which may lie inside the main one."""
        self.data, self.store, self._memo = data, store, memo
        self.notes: list[str] = []
        self.kind = ""
        nested = [data.unlabeled, data.val, data.test, *others]
        self._skip = frozenset([store.root.resolve(), *(Path(path).resolve() for path in nested if path)])

    def _list(self, path: str) -> Listing:
        return list_source(Path(path), self.data.columns.model_dump(), self.data.class_folders, self._skip)

    def _list_as(self, path: str, split: str) -> Listing:
        found = self._list(path)
        # A packed file without a split holds class names, or has its splits inside.
        meant = standing_for(split, {e.split for e in found.entries if e.split or e.format == "image"}, path)
        kept = [e for e in found.entries if e.split in meant or not (e.split or e.format == "image")]
        return Listing(found.kind, [entry._replace(split=split) for entry in kept], found.notes)

    def main(self) -> tuple[Json, Json]:
        def listing() -> Listing:
            found = self._list(self.data.path or "")
            for split, path in (("val", self.data.val), ("test", self.data.test)):
                if path:
                    found.entries += (other := self._list_as(path, split)).entries
                    found.notes += other.notes
            return found

        return self._keyed("main", listing, self.data.path or "")

    def test_only(self) -> tuple[Json, Json]:
        """A source's test split or, if it has no splits, all of it. No other image is opened, even to be hashed."""
        path = self.data.test or self.data.path or ""

        def listing() -> Listing:
            found = self._list(path)
            tested = [entry for entry in found.entries if entry.split == "test" or not entry.split]
            if any(entry.split == "test" for entry in tested):
                tested = [entry for entry in tested if entry.split or entry.format != "image"]
            if not any(entry.label not in ("labels", "names") or entry.format == "image" for entry in tested):
                raise InputError(f"{path} has no test split, and a data-free run may open no other.")
            unsplit = not self.data.test and any(entry.format == "image" and not entry.split for entry in tested)
            note = "data.path has no splits, so it is all for testing. If the teacher learnt from it, scores flatter."
            return Listing(found.kind, tested, found.notes + [note] * unsplit)

        settings, context = self._keyed("test", listing, path)
        return settings | {"test_only": True}, {"source": context["source"] | {"test_only": True}}

    def teacher_data(self, path: str) -> tuple[Json, Json]:
        return self._keyed("teacher", lambda: self._list(path), path)

    def unlabeled(self, path: str) -> tuple[Json, Json]:
        return self._keyed("unlabeled", lambda: list_unlabeled(Path(path), self._skip), path)

    def _keyed(self, role: str, list_it: Callable[[], Listing], path: str) -> tuple[Json, Json]:
        """What goes into the key, and the listing for the stage to read. Names and places stay out of the key."""
        reading = self.data.model_dump_json(include={"val", "test", "columns", "class_folders"})
        listing, settings, context = self._memo.once(
            (role, path, reading, self._skip), lambda: self._digested(list_it(), path)
        )
        self.notes += listing.notes
        self.kind = self.kind or listing.kind
        return settings, context

    def _digested(self, listing: Listing, path: str) -> tuple[Listing, Json, Json]:
        digest = self.store.digests.of
        rows = [(digest(e.path, limits.IMAGE_FILE_BYTES if e.format == "image" else None), *e) for e in listing.entries]
        rows.sort(key=lambda row: (row[0], row[2:], row[1]))
        columns = self.data.columns.model_dump()
        settings = {
            "images": digest_of([row[0] for row in rows]),
            "labels or splits": digest_of([row[2:] for row in rows]),
        }
        if any(row[-1] == "parquet" for row in rows):
            settings["columns"] = digest_of(columns)
        root = path if Path(path).is_dir() else str(Path(path).parent)
        names = digest_of([short_name(row[1], root) for row in rows])
        return listing, settings, {"source": {"entries": rows, "columns": columns, "root": root, "names": names}}
