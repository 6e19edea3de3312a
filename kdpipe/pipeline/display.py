"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from kdpipe.files import Json
from kdpipe.results import StageResult

_SECONDS_BETWEEN_LINES = 15


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class _Pace:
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
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[Callable[[Json], None]]:
        pace, said_at, waited = _Pace(), time.monotonic(), False

        def as_lines(event: Json) -> None:
            nonlocal said_at, waited
            text, waiting = pace.describe(event), not event["total"]
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES or (waiting and not waited):
                said_at, waited = time.monotonic(), waiting
                self.say(f"{name:<12} {text}")

        if self.quiet or not sys.stderr.isatty():
            self.say(f"{name:<12} started")
            yield as_lines
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = (TextColumn(f"{name:<12}"), BarColumn(24), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("", total=None)
            yield lambda e: bar.update(
                task, description=pace.describe(e), completed=e["done"], total=e["total"] or None
            )

    def finished(self, stage: StageResult) -> None:
        self.say(f"{stage.name:<12} {stage.state} in {duration(stage.seconds)}")
