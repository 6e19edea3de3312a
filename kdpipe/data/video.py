"""Samples the frames of video clips, and reads the sampled frames as images."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kdpipe.data.items import Item
from kdpipe.device.predict import open_image
from kdpipe.job import Job

_FRAMES_A_SECOND, _MOST_FRAMES = 4, 1000
_CELLS, _LEAST_CHANGE = 24, 12
"""A frame is new if some cell of this grid has changed by so many grey levels. A mean would miss a small object."""
_STRETCHES = 10


class DamagedClipError(Exception):
    pass


@contextlib.contextmanager
def opened(path: str) -> Iterator[Any]:
    """The clip's container."""
    import av

    try:
        # As a file object, and without protocols: a playlist under a clip's name must not open anything else.
        with Path(path).open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise DamagedClipError("it has no pictures")
            yield container
    except (av.FFmpegError, OSError) as error:
        raise DamagedClipError(error.strerror or str(error)) from None


def sample(path: str, into: Path, side: int, job: Job) -> int:
    """Saves a clip's frames as JPEG files in a zip file, at most `side` on the shorter side. Returns how many."""
    kept, last = 0, np.full((_CELLS, _CELLS, 3), -255)
    with opened(path) as container, zipfile.ZipFile(into, "w") as archive:
        for seconds, frame in _evenly_spaced(container, job):
            scale = min(1, side / min(frame.width, frame.height))
            size = {"width": round(scale * frame.width), "height": round(scale * frame.height)}
            image = frame.to_image(**size, interpolation="AREA").rotate(frame.rotation, expand=True)
            cells = np.asarray(image.resize((_CELLS, _CELLS), Image.Resampling.BOX), int)
            if np.abs(cells - last).max() >= _LEAST_CHANGE:
                image.save(content := io.BytesIO(), "JPEG", quality=95)
                archive.writestr(zipfile.ZipInfo(f"{seconds:.2f}"), content.getvalue())
                kept, last = kept + 1, cells
    if not kept:
        raise DamagedClipError("none of its frames can be decoded")
    return kept


def _evenly_spaced(container: Any, job: Job) -> Iterator[tuple[float, Any]]:
    stream = container.streams.video[0]
    stream.thread_type = "AUTO"
    step = max(1 / _FRAMES_A_SECOND, (container.duration or 0) / 1e6 / _MOST_FRAMES)
    start, due = None, 0.0
    for number, frame in enumerate(container.decode(stream)):
        job.save_if_due(lambda: None)
        time = number / float(stream.guessed_rate or 25) if frame.time is None else frame.time
        start = time if start is None else start
        if time - start >= due - 1e-6:
            yield time - start, frame
            due = (int((time - start) / step + 1e-6) + 1) * step


def frames_of(clip: str, digest: str, folder: Path, in_stretches: bool) -> list[Item]:
    """A clip's frames are one group or, with `in_stretches`, several groups that follow each other."""
    if not (path := folder / f"{digest}.zip").exists():  # it is damaged, and was skipped
        return []
    with zipfile.ZipFile(path) as archive:
        times = archive.namelist()
    groups = [f"clip {digest[:16]} {in_stretches * row * _STRETCHES // len(times)}" for row in range(len(times))]
    return [
        Item(f"{clip} at {time} s", "", "", group, partial(_open_frame, path, time))
        for time, group in zip(times, groups, strict=True)
    ]


def _open_frame(path: Path, name: str) -> Image.Image:
    with zipfile.ZipFile(path) as archive:
        return open_image(io.BytesIO(archive.read(name)))
