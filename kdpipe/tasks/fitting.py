"""What every training stage does around its method."""

import importlib
from typing import cast

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import Augmentation
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Method
from kdpipe.models import user_file
from kdpipe.models.build import build, save
from kdpipe.models.network import Blueprint, Network
from kdpipe.specs.methods import INIT_METHODS, METHODS
from kdpipe.training.inference import validator
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import Schedule


def training_images(job: Job) -> Images:
    return Images(job.inputs["data"], "train", job.inputs.get("unlabeled"))


def publish(job: Job, network: Network, **facts: object) -> Json:
    save(network, job.out)
    return {"blueprint": network.blueprint.to_json(), **facts}


def fit(job: Job, method: Method, machine: Machine, val: Images | None, stored_views: int | None = None) -> Json:
    schedule, augmentation = Schedule(**job.settings["schedule"]), Augmentation(**job.settings["augmentation"])
    images, machine = training_images(job), machine.for_cost(job.context["flops"])
    # A teacher's outputs are of the images as they are.
    options: Json = {
        "team": job.team,
        "backdrops": job.settings.get("backdrops") and not (method.teacher.answer or stored_views),
    }
    feed = Feed(images, augmentation, schedule.batch_size, schedule.seed, machine.device, stored_views, **options)
    facts = Trainer(method, feed, schedule, machine, job).run(validator(val, job.context["flops"]) if val else None)
    return publish(job, method.network, **facts)


def method_class(part: Json, job: Job) -> type[Method]:
    """`part` is one of the settings' `methods`."""
    if "imports" in part:
        with user_file.opened(part["method"], part["imports"], job, part.get("reads", [])) as own:
            return cast(type[Method], own)
    module, _, attribute = (METHODS | INIT_METHODS)[part["method"]].target.partition(":")
    return cast(type[Method], getattr(importlib.import_module(f"kdpipe.methods.{module}"), attribute))


def fresh(job: Job, start: Json, seed: int) -> Network:
    return build(Blueprint(**start["blueprint"]), job, start["pretrained"], seed)


def view_labels(count: int) -> list[str]:
    return [f"view {view + 1}/{count}" for view in range(count)]
