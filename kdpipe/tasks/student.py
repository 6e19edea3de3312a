"""Stages that train the student: stage one, distilling and the baseline."""

import torch

from kdpipe.data.images import Images
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Teaching, method_named
from kdpipe.models import layers
from kdpipe.models.build import build, load
from kdpipe.models.network import Blueprint, Network
from kdpipe.tasks.fitting import fit, training_images
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.machine import Machine
from kdpipe.training.targets import teaching


def _fresh(job: Job) -> Network:
    settings = job.settings
    return build(Blueprint(**settings["blueprint"]), job, settings["pretrained"], settings["schedule"]["seed"])


def initialise(job: Job) -> Json:
    """The teacher runs live, and only as deep as the paired layers: stage one stores nothing."""
    machine = Machine.of(job).for_cost(job.context["flops"])
    pairs = [(layers.Layer(**its), layers.Layer(**own)) for its, own in job.settings["pairs"]]
    teacher = Teaching(network=machine.place(load(job, "teacher")).requires_grad_(False), pairs=pairs)
    return fit(job, method_named(job.settings["method"])(_fresh(job), teacher, {}), machine, val=None)


def train(job: Job) -> Json:
    settings, machine, notes = job.settings, Machine.of(job), []
    network = load(job, "init") if "init" in job.inputs else _fresh(job)
    if settings["pretrained"]:
        layers.freeze_stem(network)
    name, options, views, teacher = settings["method"], settings["options"], settings.get("views"), Teaching()
    if "targets" in job.inputs and _cannot_see(job):
        name, options, views = settings["fallback"]["method"], settings["fallback"]["options"], None
        notes.append(
            "The default teacher cannot tell these classes apart, so the student learnt from the labels alone."
        )
    elif "targets" in job.inputs:
        about, live = job.context["about"], None
        if not views:
            images = training_images(job)
            passes = len(images) * settings["schedule"]["epochs"]
            live = FrozenTeacher(load(job, "teacher"), about, machine, images, passes, job).fastest
        teacher = teaching(job.inputs["targets"], about["has_head"], machine.device, live)
    torch.manual_seed(settings["schedule"]["seed"])  # for the method's own modules, whatever was built before
    method = method_named(name)(network, teacher, options)
    val = Images(job.inputs["frames"], "val")
    return fit(job, method, machine.for_cost(job.context["flops"]), val, views) | {"notes": notes}


def _cannot_see(job: Job) -> bool:
    """Whether the teacher is at chance, or clearly worse than a student trained for a few seconds."""
    fallback, facts = job.settings["fallback"], job.facts("targets")
    if not fallback:
        return False
    return bool(facts["near_chance"] or facts["val"]["balanced_accuracy"] + facts["val"]["error"] < fallback["to_beat"])
