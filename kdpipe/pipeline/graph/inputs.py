"""Turns the user's files into what a key can hold: digests of their content."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from kdpipe import limits
from kdpipe.data.listing import Listing
from kdpipe.data.sources import list_source, list_unlabeled
from kdpipe.errors import InputError
from kdpipe.files import Json, digest_of
from kdpipe.pipeline.store import Store
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.load import parse, read_text
from kdpipe.specs.model import Data
from kdpipe.specs.user_code import imports_digest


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


class Inputs:
    def __init__(self, data: Data, store: Store, others: list[str | None]) -> None:
        """`others` are further sources, which may lie inside the main one."""
        self.data, self.store = data, store
        self.files: dict[str, str] = {}
        self.notes: list[str] = []
        self.kind = ""
        nested = [data.unlabeled, data.val, data.test, *others]
        self._skip = frozenset([store.root.resolve(), *(Path(path).resolve() for path in nested if path)])

    def file(self, path: str) -> str:
        digest = self.store.digests.of(path)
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
        return {"model": f"{self.file(path)}.py:{factory}", "imports": imports_digest(Path(path))}

    def _list(self, path: str) -> Listing:
        return list_source(Path(path), self.data.columns.model_dump(), self.data.class_folders, self._skip)

    def main(self) -> tuple[Json, Json]:
        listing = self._list(self.data.path)
        self.kind = listing.kind
        for split, path in (("val", self.data.val), ("test", self.data.test)):
            if path:
                listing.entries += [entry._replace(split=split) for entry in self._list(path).entries]
        return self._keyed(listing, self.data.path)

    def teacher_data(self, path: str) -> tuple[Json, Json]:
        return self._keyed(self._list(path), path)

    def unlabeled(self, path: str) -> tuple[Json, Json]:
        return self._keyed(list_unlabeled(Path(path), self._skip), path)

    def _keyed(self, listing: Listing, path: str) -> tuple[Json, Json]:
        """What goes into the key, and the listing for the stage to read. Names and places stay out of the key."""
        self.notes += listing.notes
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
        return settings, {"source": {"entries": rows, "columns": columns, "root": root}}
