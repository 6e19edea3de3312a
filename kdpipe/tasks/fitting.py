"""What every training stage does around its method."""

import shutil
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.facts.training import LoopSettings, MethodChoice, NetworkFacts
from kdpipe.job import Array, Job
from kdpipe.methods.base import Method
from kdpipe.models import user_file
from kdpipe.models.build import WEIGHTS, build, save
from kdpipe.models.network import Network
from kdpipe.record import Built
from kdpipe.specs.methods import INIT_METHODS, METHODS
from kdpipe.stages.guesses import GuessInputs
from kdpipe.stages.student import Start, StudentInputs
from kdpipe.stages.teacher import OnTeacher
from kdpipe.training import held_out
from kdpipe.training.inference import validator
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine


def training_images(inputs: OnTeacher | StudentInputs | GuessInputs) -> Images:
    return Images(inputs.data.folder, "train", inputs.unlabeled.folder if inputs.unlabeled else None)


def publish(job: Job, network: Network, *notes: str) -> NetworkFacts:
    save(network, job.out)
    return NetworkFacts(blueprint=network.blueprint, notes=list(notes))


def copy(stage: Built[NetworkFacts], folder: Path) -> NetworkFacts:
    """Publishes another stage's network. Its curves and notes stay that stage's."""
    for name in (WEIGHTS, held_out.FILE) if stage.facts.crossed else (WEIGHTS,):
        shutil.copyfile(stage.folder / name, folder / name)
    return replace(stage.facts, history=[], notes=[])


def fit(
    job: Job,
    settings: LoopSettings,
    method: Method,
    machine: Machine,
    train: Images,
    val: Images | None,
    views: int = 0,
    rows: Array | None = None,
    size: list[int] | None = None,
) -> NetworkFacts:
    """With `views`, the epochs cycle through that many stored ones. With `rows`, only those images teach.

    With `size`, the network is saved for inputs of that size.
    """
    schedule, flops = settings.schedule, settings.workload.model.flops
    # A teacher's outputs are of the images as they are.
    backdrops, machine = settings.backdrops and not (method.teacher.answer or views), machine.for_cost(flops)
    feed = Feed(
        train,
        settings.augmentation,
        schedule.batch_size,
        schedule.seed,
        machine.device,
        views,
        rows,
        job.team,
        backdrops,
        schedule.balance,
    )
    trainer = Trainer(method, feed, schedule, machine, job, settings.workload.has_user_code)
    facts = trainer.run(validator(val, flops) if val else None)
    network = Network(method.network.body, replace(facts.blueprint, size=size)) if size else method.network
    save(network, job.out)
    return replace(facts, blueprint=network.blueprint)


def method_class(choice: MethodChoice, job: Job) -> type[Method]:
    if choice.imports:
        with user_file.opened(choice.method, choice.imports, job, choice.reads) as users:
            return cast(type[Method], users)
    return cast(type[Method], resolve_name(f"kdpipe.methods.{(METHODS | INIT_METHODS)[choice.method].target}"))


def fresh(job: Job, start: Start, seed: int) -> Network:
    return build(start.blueprint, job, start.pretrained, seed)


def view_labels(count: int) -> list[str]:
    return [f"view {view + 1}/{count}" for view in range(count)]
