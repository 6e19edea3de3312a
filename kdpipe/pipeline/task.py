"""The Luigi task that stands for a stage."""

from collections.abc import Sequence
from typing import Any, Protocol

import luigi
from luigi.task_register import Register

from kdpipe.pipeline.stage import Stage


class Builder(Protocol):
    def is_done(self, stage: Stage) -> bool: ...

    def execute(self, stage: Stage) -> None: ...


class StageTask(luigi.Task):
    name = luigi.Parameter()
    key = luigi.Parameter()

    stage: Stage
    builder: Builder
    upstream: list["StageTask"]
    failures: list[Exception]

    def requires(self) -> Any:
        return self.upstream

    def complete(self) -> bool:
        return self.builder.is_done(self.stage)

    def run(self) -> None:
        if self.failures:
            raise self.failures[0]  # the user should hear of it now, not after an unrelated hour of training
        try:
            self.builder.execute(self.stage)
        except Exception as error:
            self.failures.append(error)
            raise


def tasks_for(stages: Sequence[Stage], builder: Builder, failures: list[Exception]) -> list[StageTask]:
    """`stages` has each stage after those it needs."""
    Register.clear_instance_cache()  # or a later build would be handed this one's tasks
    tasks: dict[str, StageTask] = {}
    for position, stage in enumerate(stages):
        task = tasks[stage.id] = StageTask(name=stage.name, key=stage.key)  # type: ignore[call-arg]
        task.stage, task.builder, task.failures, task.priority = stage, builder, failures, -position
        task.upstream = [tasks[other.id] for other in stage.needs.values() if other.id in tasks]
    return list(tasks.values())
