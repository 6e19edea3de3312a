"""The Luigi task that stands for a stage."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from http.client import HTTPException
from typing import Any, Protocol

import luigi
from luigi.rpc import RPCError
from luigi.task_register import Register

from kdpipe.errors import KdpipeError
from kdpipe.pipeline.stage import AnyStage, unnumbered

UNREACHABLE = (RPCError, OSError, HTTPException)
"""Luigi passes on some of its HTTP client's errors, such as a tunnel's whose far end is down."""
_SECONDS_BETWEEN_REPORTS = 2


class Builder(Protocol):
    """What Luigi's tasks and workers ask of the command that they serve."""

    stopping: threading.Event

    def has(self, stage: AnyStage) -> bool: ...
    def is_wanted(self, stage: AnyStage) -> bool: ...
    def run_of(self, stage: AnyStage) -> str: ...
    def execute(self, stage: AnyStage, tell: Callable[[str, float], None]) -> None: ...
    def interrupt(self) -> None: ...


class StageTask(luigi.Task):
    key = luigi.Parameter()
    of = luigi.Parameter(significant=False)

    stage: AnyStage
    builder: Builder
    upstream: list["StageTask"]
    is_central: bool
    _reported = 0.0

    def requires(self) -> Any:
        return self.upstream

    def complete(self) -> bool:
        return self.builder.has(self.stage)

    def run(self) -> None:
        if self.builder.stopping.is_set():
            raise KeyboardInterrupt
        # The user should hear of a failure now, not after an unrelated hour of training.
        if not self.builder.is_wanted(self.stage):
            raise KdpipeError("Another stage of this run failed.")
        # A central scheduler's "done" may be of another store, or not yet show on this machine. It is asked again.
        if not all(task.complete() for task in self.upstream):
            raise KdpipeError("An input is not in the store yet.")
        self.builder.execute(self.stage, self._report)

    def _report(self, words: str, share: float) -> None:
        if self.is_central and time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            with contextlib.suppress(*UNREACHABLE):  # the work goes on while the scheduler is away
                self.set_status_message(words)  # type: ignore[misc]
                self.set_progress_percentage(round(100 * share))  # type: ignore[misc]
            self._reported = time.monotonic()


@cache
def _family(kind: str) -> Any:
    """The scheduler's page lists tasks by their class's name."""
    return Register(kind, (StageTask,), {"task_namespace": "kdpipe"})


def tasks_for(stages: Sequence[AnyStage], builder: Builder, is_central: bool, timed_last: bool) -> list[StageTask]:
    """`stages` has each stage after those it needs. With `timed_last`, those that must run alone come last."""
    Register.clear_instance_cache()  # or a later build would be handed this one's tasks
    tasks: dict[str, StageTask] = {}
    for position, stage in enumerate(stages):
        task = tasks[stage.id] = _family(unnumbered(stage.name))(key=stage.key, of=builder.run_of(stage))
        task.upstream = [tasks[other.id] for other in stage.needs.values() if other.id in tasks]
        late = timed_last and any(other.kind.alone for other in (stage, *stage.ancestors))
        task.stage, task.builder, task.is_central = stage, builder, is_central
        task.priority = -position - late * len(stages)
    return list(tasks.values())
