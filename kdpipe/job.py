"""What a stage's code is given: its settings, its inputs, a place to write, and ways to resume."""

import contextlib
import json
import math
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import TypeVar

from kdpipe.errors import KdpipeError
from kdpipe.facts.training import Epoch
from kdpipe.files import Json, file_digest, read_json, require_space, write_json
from kdpipe.record import from_json, to_json

Array = NDArray[Any]
T = TypeVar("T")
Settings_co = TypeVar("Settings_co", covariant=True, default=object)
Inputs_co = TypeVar("Inputs_co", covariant=True, default=object)


class Team:
    """The processes that build one stage together. Only the first one's files are kept."""

    rank, size = 0, 1

    def share(self, compute: Callable[[], T]) -> T:
        """The first computes, and all get the result."""
        return compute()

    def gather(self, value: T) -> list[T]:
        """Everyone's value for the first, and nothing for the others."""
        return [value]


ALONE = Team()


@dataclass
class Job(Generic[Settings_co, Inputs_co]):
    out: Path
    """Everything left here is published."""
    scratch: Path
    """Kept between attempts, and dropped on success."""
    settings: Settings_co
    inputs: Inputs_co
    files: dict[str, str] = field(default_factory=dict)
    """The user's files, by the digest under which the settings name them."""
    slot: tuple[int, int] = (0, 1)
    """Which of how many processes that share this machine."""
    cache: Path = Path()
    """The store's folder for `cached_rows`."""
    progress: Callable[[str, int, int], None] = lambda label, done, total: None
    curves: Callable[[list[Epoch]], None] = lambda history: None
    team: Team = ALONE
    stopping: threading.Event = field(default_factory=threading.Event)
    _saved_at: float = field(default_factory=time.monotonic)

    def file(self, digest: str) -> Path:
        path = Path(self.files[digest])
        if file_digest(path) != digest:
            raise KdpipeError(f"{path} changed during the run.")
        return path

    def part(self, name: str) -> Self:
        """For a piece of the work that has checkpoints and outputs of its own. They are not published."""
        (folder := self.scratch / name).mkdir(exist_ok=True)

        def progress(label: str, done: int, total: int) -> None:
            self.progress(f"{name}, {label}", done, total)

        return replace(self, out=folder, scratch=folder, progress=progress, curves=lambda history: None)

    def save_if_due(self, save: Callable[[], None], now: bool = False) -> None:
        """Calls `save` every few seconds, and once more before an interrupt ends the stage."""
        interval = float(os.environ.get("KDPIPE_CHECKPOINT_SECONDS", 12))
        stopping = self.stopping.is_set()
        if not self.team.rank and (now or stopping or time.monotonic() - self._saved_at >= interval):
            save()
            self._saved_at = time.monotonic()
        if stopping:
            raise KeyboardInterrupt

    def once(self, name: str, kind: type[T], compute: Callable[[], T]) -> T:
        """A step's result, computed by the first attempt that gets this far."""
        path = self.scratch / f"{name}.json"

        def known() -> T:
            with contextlib.suppress(OSError, ValueError):
                return from_json(kind, json.loads(path.read_bytes()))
            write_json(path, to_json(result := compute()))
            return result

        return self.team.share(known)

    def rows(
        self,
        path: Path,
        shape: Sequence[int],
        dtype: DTypeLike,
        compute: Callable[[int, int], Array],
        *,
        label: str,
        chunk: int = 64,
    ) -> Array:
        """Fills an .npy file with `compute(start, stop)`, going on from where an earlier attempt stopped."""
        total, dtype = shape[0], np.dtype(dtype)
        marker = self.scratch / f"{path.parent.name}-{path.name}.progress"
        state = self.team.share(lambda: _verified(path, read_json(marker)))
        stride = chunk * self.team.size

        def blocks() -> Iterator[bytes]:
            for first in range(state.get("rows", 0), total, stride):
                start = first + chunk * self.team.rank
                part = np.asarray(compute(start, min(start + chunk, total)) if start < total else [], dtype)
                yield from filter(None, self.team.gather(part.tobytes()))

        if self.team.rank:
            deque(blocks(), maxlen=0)
        else:
            self._write_rows(path, marker, state, shape, dtype, blocks(), label)
        filled: Array = np.load(self.team.share(lambda: path), mmap_mode="r")
        return filled

    def _write_rows(
        self,
        path: Path,
        marker: Path,
        state: Json,
        shape: Sequence[int],
        dtype: "np.dtype[Any]",
        blocks: Iterator[bytes],
        label: str,
    ) -> None:
        total, row_bytes = shape[0], math.prod(shape[1:]) * dtype.itemsize
        require_space(path.parent, total * row_bytes - state.get("bytes", 0))
        # Plain writes, not a writable map: on a full disk a map raises SIGBUS.
        with path.open("r+b" if state else "w+b") as file:
            if not state:
                header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": tuple(shape)}
                np.lib.format.write_array_header_1_0(file, header)
                file.seek(0)
                state = {"rows": 0, "crc": zlib.crc32(file.read()), "bytes": file.tell()}
            file.truncate(file.seek(state["bytes"]))

            def save() -> None:
                file.flush()
                os.fsync(file.fileno())
                write_json(marker, state)

            for block in blocks:
                stop = state["rows"] + len(block) // row_bytes
                file.write(block)
                state = {"rows": stop, "crc": zlib.crc32(block, state["crc"]), "bytes": file.tell()}
                self.progress(label, stop, total)
                self.save_if_due(save, now=stop == total)


def _verified(path: Path, state: Json) -> Json:
    """`state` if the file really begins with the bytes that it describes."""
    if state.keys() != {"rows", "crc", "bytes"} or not path.exists():
        return {}
    crc = 0
    with path.open("rb") as file:
        while block := file.read(min(1 << 22, state["bytes"] - file.tell())):
            crc = zlib.crc32(block, crc)
    return state if crc == state["crc"] else {}
