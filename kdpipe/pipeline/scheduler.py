"""Builds stages as Luigi tasks, on the embedded scheduler."""

import configparser
import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING
from unittest import mock

from kdpipe.errors import KdpipeError
from kdpipe.pipeline.stage import Stage

if TYPE_CHECKING:
    from kdpipe.pipeline.task import Builder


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
    with (
        mock.patch.object(LuigiConfigParser, "_instance", LuigiConfigParser()),
        mock.patch("luigi.configuration.core._get_default_parser", return_value="cfg"),
        mock.patch.object(logging.getLogger("luigi-interface"), "disabled", True),
    ):
        yield


def build(stages: Sequence[Stage], builder: "Builder") -> None:
    """Builds `stages`, earlier ones first where the graph allows. The first failure ends the build, and is raised."""
    with _without_configuration():
        from luigi.scheduler import Scheduler
        from luigi.worker import Worker

        from kdpipe.pipeline.task import tasks_for

        failures: list[Exception] = []
        tasks = tasks_for(stages, builder, failures)
        with Worker(
            Scheduler(prune_on_get_work=True), no_install_shutdown_handler=True, send_failure_email=False
        ) as worker:
            for task in tasks:
                worker.add(task)
            worker.run()
    if failures:
        raise failures[0]
    # Luigi's own verdict can be "success" for a task that never ran.
    if missing := [stage.name for stage in stages if not builder.is_done(stage)]:
        raise KdpipeError(f"The store changed during the run, and these stages are missing: {', '.join(missing)}.")
