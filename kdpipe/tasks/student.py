"""Stages that train the student: stage one, distilling and the baseline."""

from dataclasses import replace

import torch

from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Method, Teaching
from kdpipe.models import growth, layers
from kdpipe.models.build import build, load
from kdpipe.models.network import Network
from kdpipe.tasks.fitting import fit, fresh, method_class, publish, training_images
from kdpipe.training.machine import Machine
from kdpipe.training.targets import teaching

_SURE_RECALL = 0.95
_COMPANION_SEEDS = 1 << 26


def assemble(job: Job, network: Network, machine: Machine, parts: list[Json], taught: bool) -> Method:
    """The main method, with its teacher, its companions and the added methods."""
    kinds, seed = [method_class(part, job) for part in parts], job.settings["schedule"]["seed"]
    before_relu = any(kind.wants_maps_before_relu for kind in kinds)
    teacher = teaching(job, machine, training_images(job), before_relu) if taught else Teaching()
    starts = job.settings.get("companions", [])
    companions = [fresh(job, start, seed + number * _COMPANION_SEEDS) for number, start in enumerate(starts, 1)]
    for companion, start in zip(companions, starts, strict=True):
        if start["pretrained"]:
            layers.freeze_stem(companion)
    torch.manual_seed(seed)  # for the methods' own modules, whatever was built before
    # Placed first, since a method may wrap layers that placing would have replaced by faster ones.
    method = kinds[0](machine.place(network), teacher, parts[0]["options"], companions)
    method.added.extend(
        kind(network, teacher, part["options"]) for kind, part in zip(kinds[1:], parts[1:], strict=True)
    )
    for added in method.added:
        method.paces |= added.paces
    method.paces |= {companion: start["pace"] for companion, start in zip(companions, starts, strict=True)}
    return method


def initialise(job: Job) -> Json:
    """The teacher runs live, and only as deep as the paired layers: stage one stores nothing."""
    machine, network = Machine.of(job), fresh(job, job.settings, job.settings["schedule"]["seed"])
    return fit(job, assemble(job, network, machine, job.settings["methods"], taught=True), machine, val=None)


def grow(job: Job) -> Json:
    settings, teacher, train = job.settings, load(job, "teacher"), Images(job.inputs["data"], "train")
    own = {key: settings["blueprint"][key] for key in ("model", "classes")}
    student = build(replace(teacher.blueprint, **own), job, seed=settings["seed"])
    images = Views(train.pixels(train.sample(256))).render(teacher.size, torch.device("cpu"))
    growth.grow(teacher, student, settings["columns"], settings["method"] == "net2net", images)
    return publish(job, student)


def train(job: Job) -> Json:
    blind = _cannot_see(job)
    job = _on_labels_alone(job) if blind else job
    settings, machine = job.settings, Machine.of(job)
    network = load(job, "init") if "init" in job.inputs else fresh(job, settings, settings["schedule"]["seed"])
    if settings["pretrained"]:
        layers.freeze_stem(network)
    parts, taught = settings["methods"], "targets" in job.inputs
    method = assemble(job, network, machine, parts, taught)
    facts = fit(job, method, machine, Images(job.inputs["frames"], "val"), settings["views"] if taught else None)
    notes = [
        "The default teacher cannot be shown to tell these classes apart, so the student learnt from the labels alone."
    ] * blind
    if peer := facts["val"]["candidate"]:
        notes.append(f"Peer {peer} did better on validation images than the student, and is delivered in its place.")
    return facts | {"notes": notes, "distilled": "init" in job.inputs or [p["method"] for p in parts] != ["labels"]}


def _on_labels_alone(job: Job) -> Job:
    """The fallback's method and schedule, without the teacher and the images that only it could teach on."""
    inputs = {role: folder for role, folder in job.inputs.items() if role not in ("targets", "unlabeled")}
    return replace(job, settings=job.settings | job.settings["fallback"], inputs=inputs)


def _cannot_see(job: Job) -> bool:
    """Whether the teacher is at chance, unsure of a rare detail, or worse than a student trained for a few seconds."""
    if not (fallback := job.settings.get("fallback")):
        return False
    facts = job.facts("targets")
    if fallback["rare_detail"] and facts["least_recall"] < _SURE_RECALL:
        return True
    return bool(facts["near_chance"] or facts["val"]["balanced_accuracy"] + facts["val"]["error"] < fallback["to_beat"])
