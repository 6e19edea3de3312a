"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from kdpipe.files import Json
from kdpipe.results import StageResult

_SECONDS_BETWEEN_LINES = 15


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class _TimeLeft:
    """Time left, from the rate since this piece of work began or resumed."""

    def __init__(self) -> None:
        self._first, self._last, self._since = {"done": 0, "total": -1}, 0, 0.0

    def describe(self, event: Json) -> str:
        if event["total"] != self._first["total"] or event["done"] < self._last:
            self._first, self._since = event, time.monotonic()
        self._last, gained = event["done"], event["done"] - self._first["done"]
        if not gained:
            return str(event["label"])
        left = (time.monotonic() - self._since) / gained * (event["total"] - event["done"])
        return f"{event['label']}, {event['done'] / event['total']:.0%}, {duration(left)} left"


class Display:
    """Several stages may show at once, each from its own thread. `cell` names a sweep's run."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet, self._lock = quiet, threading.RLock()
        self._bars: Any = None

    def say(self, line: str) -> None:
        if not self.quiet:
            with self._lock:
                print(line, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def stage(self, name: str, cell: str) -> Iterator[Callable[[Json], str]]:
        """Yields a function that shows a progress event, and returns it in words."""
        time_left, said_at, waited = _TimeLeft(), time.monotonic(), False

        def as_lines(event: Json) -> str:
            nonlocal said_at, waited
            text, waiting = time_left.describe(event), not event["total"]
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES or (waiting and not waited):
                said_at, waited = time.monotonic(), waiting
                self.say(_line(name, text, cell))
            return text

        def as_bar(event: Json) -> str:
            text = time_left.describe(event)
            self._bars.update(row, description=f"{text}  {cell}", completed=event["done"], total=event["total"] or None)
            return text

        if self.quiet or not sys.stderr.isatty():
            self.say(_line(name, "started", cell))
            yield as_lines
            return
        with self._lock:
            self._bars = self._bars or _started_bars()
            row = self._bars.add_task(cell, total=None, stage=name)
        try:
            yield as_bar
        finally:
            with self._lock:
                self._bars.remove_task(row)
                if not self._bars.tasks:
                    self._bars.stop()
                    self._bars = None

    def finished(self, stage: StageResult, cell: str) -> None:
        self.say(_line(stage.name, f"{stage.state} in {duration(stage.seconds)}", cell))


def _line(name: str, text: str, cell: str) -> str:
    return f"{name:<12} {text}" + (f"  [{cell}]" if cell else "")


def _started_bars() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (TextColumn("{task.fields[stage]:<12}"), BarColumn(24), TextColumn("{task.description}", markup=False))
    bars = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
    bars.start()
    return bars
