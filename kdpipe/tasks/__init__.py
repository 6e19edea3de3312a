"""The work of each stage: a function from its typed job to its facts."""

from collections.abc import Callable

from kdpipe.job import Job
from kdpipe.pipeline.stage import Facts, Inputs, Settings, StageKind

Task = Callable[[Job[Settings, Inputs]], Facts]


def implements(
    kind: StageKind[Settings, Inputs, Facts],
) -> Callable[[Task[Settings, Inputs, Facts]], Task[Settings, Inputs, Facts]]:
    """Makes mypy hold a task to its declaration."""
    return lambda task: task
