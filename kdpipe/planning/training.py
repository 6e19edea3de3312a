"""Plans any stage that runs the training loop."""

from typing import TypeVar

from kdpipe.errors import InputError
from kdpipe.facts.training import LoopSettings, NetworkFacts
from kdpipe.pipeline.stage import Inputs, Stage, StageKind
from kdpipe.planning.context import Planning, Remarks, Steps

Settings = TypeVar("Settings", bound=LoopSettings)
_STEP_COST = 4  # a training step, in forward passes
_TRAINING_BYTES = 52  # for each parameter: the weights, and three checkpoints with the optimiser's state


def plan_training(
    planning: Planning,
    kind: StageKind[Settings, Inputs, NetworkFacts],
    name: str,
    settings: Settings,
    inputs: Inputs,
    *,
    images: int,
    words: str = "labels, {}",
    networks: int = 1,
    live: bool = False,
) -> Steps[Stage[NetworkFacts]]:
    """`words` is its line in the recipe, with {} for the schedule. With `live`, the teachers run at every step."""
    schedule, workload = settings.schedule, settings.workload
    if schedule.batch_size < 2 * planning.devices:
        raise InputError(f"{name}: a batch of {schedule.batch_size} is too small for {planning.devices} devices.")
    step = _STEP_COST * networks * workload.model.seconds + live * sum(each.seconds for each in workload.teachers)
    disk = _TRAINING_BYTES * workload.model.parameters
    yield (stage := planning.stage(kind, settings, inputs, name, schedule.epochs * images * step, disk))
    shown = f"{schedule.epochs} epochs, batch {schedule.batch_size}, {schedule.optimizer} at {schedule.lr:g}"
    yield Remarks(recipe={name: words.replace("{}", shown)})
    return stage
