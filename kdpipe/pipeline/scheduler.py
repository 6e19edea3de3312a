"""Builds stages as Luigi tasks, on the embedded scheduler or on a central one."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from kdpipe.errors import InputError, KdpipeError
from kdpipe.pipeline.stage import AnyStage
from kdpipe.unofficial import luigi_configured

_POLL_SECONDS, _RENEW_SECONDS, _RESTART_SECONDS, _PATIENCE_SECONDS = 0.25, 5, 20, 600
_CONFIGURATION = {
    "core": {"rpc_retry_attempts": "1", "rpc_retry_wait": "0", "rpc_connect_timeout": "10"},
    "worker": {"no_install_shutdown_handler": "true", "send_failure_email": "false", "check_unfulfilled_deps": "false"},
}

with luigi_configured(_CONFIGURATION):
    from luigi.rpc import RemoteScheduler
    from luigi.scheduler import Scheduler
    from luigi.worker import Worker

    from kdpipe.pipeline.task import UNREACHABLE, Builder, StageTask, tasks_for


class _OneAtATime:
    """Luigi's scheduler is not made for threads."""

    def __init__(self, scheduler: object) -> None:
        self._scheduler, self._lock = scheduler, threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._scheduler, name)

        def call(*arguments: Any, **options: Any) -> Any:
            with self._lock:
                return method(*arguments, **options)

        return call


class Scheduling:
    """For one command. `url` is that of a central scheduler."""

    def __init__(self, builder: Builder, url: str | None, say: Callable[[str], None]) -> None:
        self.builder, self.url, self.say = builder, url, say
        self._has_answered, self._first_asked = not url, 0.0

    def build(self, stages: Sequence[AnyStage], workers: int) -> None:
        """Returns when no stage is wanted any more. Each Luigi worker is a thread that waits on a process."""
        with luigi_configured(_CONFIGURATION), ThreadPoolExecutor(workers) as threads:
            tasks = tasks_for(stages, self.builder, bool(self.url), timed_last=bool(self.url) or workers > 1)
            schedulers: list[Any] = (
                [RemoteScheduler(self.url) for _ in range(workers)]
                if self.url
                else [_OneAtATime(Scheduler())] * workers
            )
            self._find(schedulers[0])
            try:
                running = {threads.submit(self._work, tasks, scheduler) for scheduler in schedulers}
                while running:
                    ended, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
                    for thread in ended:
                        thread.result()
            except BaseException:
                self.builder.interrupt()
                raise

    def _find(self, scheduler: Any) -> None:
        """A wrong address looks just like a scheduler that is restarting, so a command allows time for one restart."""
        while not self._has_answered:
            try:
                scheduler.resource_list()
                self._has_answered = True
            except (*UNREACHABLE, ValueError, KeyError):
                if not self._first_asked:
                    self._first_asked = time.monotonic()
                    self.say(f"The scheduler at {self.url} does not answer. Waiting {_RESTART_SECONDS} s for it.")
                if time.monotonic() - self._first_asked >= _RESTART_SECONDS:
                    raise InputError(
                        f"No luigid answers at {self.url}. docs/scaling.md shows how to start one."
                    ) from None
                time.sleep(_POLL_SECONDS)

    def _work(self, tasks: list[StageTask], scheduler: Any) -> None:
        """Luigi's own verdict can be "success" for a task that never ran, so only the store says when to stop."""
        builder, url = self.builder, self.url

        def unfinished() -> list[StageTask]:
            left = [task for task in tasks if builder.is_wanted(task.stage) and not task.complete()]
            return [] if builder.stopping.is_set() else left

        answered, away = time.monotonic(), False
        while left := unfinished():
            try:
                with Worker(scheduler) as worker:
                    renewed = 0.0
                    while left:
                        # Adding tasks again frees a dead worker's, and tells a restarted scheduler of them.
                        if not renewed or (url and time.monotonic() - renewed > _RENEW_SECONDS + len(left) / 20):
                            scheduler.prune()
                            needed = {other for task in left for other in task.upstream}
                            for task in (task for task in left if task not in needed):
                                worker.add(task)
                            renewed = time.monotonic()
                        worker.run()
                        answered, away = time.monotonic(), False
                        if left := unfinished():
                            builder.stopping.wait(_POLL_SECONDS)
            except UNREACHABLE:
                if not away:
                    answered, away = time.monotonic(), True
                    self.say(f"The scheduler at {url} does not answer. Waiting for it.")
                if time.monotonic() - answered > _PATIENCE_SECONDS:
                    raise KdpipeError(f"The scheduler at {url} has not answered for ten minutes.") from None
                builder.stopping.wait(1)
