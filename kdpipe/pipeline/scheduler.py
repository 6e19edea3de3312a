"""Builds stages as Luigi tasks, on the embedded scheduler or on a central one."""

import configparser
import contextlib
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any
from unittest import mock

from kdpipe.errors import InputError, KdpipeError
from kdpipe.pipeline.builder import Builder
from kdpipe.pipeline.stage import Stage

if TYPE_CHECKING:
    from kdpipe.pipeline.task import StageTask

_POLL_SECONDS, _RENEW_SECONDS, _PATIENCE_SECONDS = 0.25, 5, 600
_RESTART_SECONDS = 20
_CONFIGURATION = {
    "core": {"rpc_retry_attempts": "1", "rpc_retry_wait": "0", "rpc_connect_timeout": "10"},
    "worker": {"no_install_shutdown_handler": "true", "send_failure_email": "false", "check_unfulfilled_deps": "false"},
}


@contextlib.contextmanager
def _without_configuration() -> Iterator[None]:
    """Luigi reads luigi.cfg from several places, even on import, and has no switch against that."""
    with (
        mock.patch.object(configparser.RawConfigParser, "read", return_value=[]),
        mock.patch.dict(os.environ, {"LUIGI_CONFIG_PARSER": "cfg"}),
        warnings.catch_warnings(action="ignore"),
    ):
        os.environ.pop("LUIGI_CONFIG_PATH", None)
        from luigi.configuration import LuigiConfigParser

    # A program that uses Luigi itself keeps its own configuration, or reads it when it first asks.
    if LuigiConfigParser._instance and not LuigiConfigParser._instance.sections():
        LuigiConfigParser._instance = None
    own = LuigiConfigParser()
    own.read_dict(_CONFIGURATION)
    with (
        mock.patch.object(LuigiConfigParser, "_instance", own),
        mock.patch("luigi.configuration.core._get_default_parser", return_value="cfg"),
        mock.patch.object(logging.getLogger("luigi-interface"), "disabled", True),
    ):
        yield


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


def build(stages: Sequence[Stage], builder: Builder, workers: int) -> None:
    """Returns when no stage is wanted any more. Each Luigi worker is a thread that waits on a process."""
    url = builder.resources.scheduler
    with _without_configuration():
        from luigi.rpc import RemoteScheduler
        from luigi.scheduler import Scheduler

        from kdpipe.pipeline.task import tasks_for

        tasks = tasks_for(stages, builder, timed_last=bool(url) or workers > 1)
        schedulers: list[Any] = (
            [RemoteScheduler(url) for _ in range(workers)] if url else [_OneAtATime(Scheduler())] * workers
        )
        if url:
            _find(schedulers[0], builder, url)
        with ThreadPoolExecutor(workers) as threads:
            try:
                running = {threads.submit(_work, tasks, builder, scheduler, url) for scheduler in schedulers}
                while running:
                    ended, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
                    for thread in ended:
                        thread.result()
            except BaseException:
                builder.interrupt()
                raise


def _find(scheduler: Any, builder: Builder, url: str) -> None:
    """A wrong address looks just like a scheduler that is restarting, so each command allows time for one restart."""
    from kdpipe.pipeline.task import UNREACHABLE

    while not builder.scheduler_found:
        try:
            scheduler.resource_list()
            builder.scheduler_found = True
        except (*UNREACHABLE, ValueError, KeyError):
            if builder.scheduler_first_asked is None:
                builder.scheduler_first_asked = time.monotonic()
                builder.display.say(f"The scheduler at {url} does not answer. Waiting {_RESTART_SECONDS} s for it.")
            if time.monotonic() - builder.scheduler_first_asked >= _RESTART_SECONDS:
                raise InputError(f"No luigid answers at {url}. docs/scaling.md shows how to start one.") from None
            time.sleep(_POLL_SECONDS)


def _work(tasks: list["StageTask"], builder: Builder, scheduler: Any, url: str | None) -> None:
    """Luigi's own verdict can be "success" for a task that never ran, so only the store says when to stop."""
    from luigi.worker import Worker

    from kdpipe.pipeline.task import UNREACHABLE

    def unfinished() -> list["StageTask"]:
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
                builder.display.say(f"The scheduler at {url} does not answer. Waiting for it.")
            if time.monotonic() - answered > _PATIENCE_SECONDS:
                raise KdpipeError(f"The scheduler at {url} has not answered for ten minutes.") from None
            builder.stopping.wait(1)
