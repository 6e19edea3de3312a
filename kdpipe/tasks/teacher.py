"""Stages that make the teacher, and store what it says."""

import numpy as np

from kdpipe.data.images import Images
from kdpipe.data.views import Augmentation, Views
from kdpipe.errors import InputError
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Teaching
from kdpipe.methods.labels import UNSMOOTHED, Labels
from kdpipe.models import checkpoint, weights
from kdpipe.models.build import build, load
from kdpipe.models.network import Blueprint
from kdpipe.report import metrics
from kdpipe.tasks.fitting import fit, publish, training_images, view_labels
from kdpipe.training import checks, preprocessing
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.inference import store_outputs
from kdpipe.training.machine import Machine
from kdpipe.training.targets import head_of, view_file

_ENOUGH_EVIDENCE, _PLENTY_OF_EVIDENCE = 60, 1000


def pretrained(job: Job) -> Json:
    return publish(job, build(Blueprint(**job.settings["blueprint"]), job, pretrained=True))


def trained(job: Job) -> Json:
    network = build(Blueprint(**job.settings["blueprint"]), job, seed=job.settings["schedule"]["seed"])
    return fit(job, Labels(network, Teaching(), UNSMOOTHED), Machine.of(job), Images(job.inputs["data"], "val"))


def from_file(job: Job) -> Json:
    settings = job.settings
    network = build(Blueprint(**settings["blueprint"]), job)
    if settings["weights"]:
        saved = checkpoint.read(job.file(settings["weights"]))
        weights.load_strictly(network.body, weights.find(saved, network.body, settings.get("weights_key")))
    if "data" not in job.inputs:
        return publish(job, network)
    unstated, given = preprocessing.Unstated(**settings["unstated"]), network.blueprint
    network = preprocessing.best(job, network, Images(job.inputs["data"], "val"), unstated)
    found, notes = network.blueprint, []
    if unstated.size or unstated.normalisation or unstated.rivals or found != given:
        order = 'channel_order "bgr", ' * found.bgr
        output = f' Its output "{found.output}" is read.' * bool(found.output)
        notes.append(
            f"The spec leaves open how the teacher's input is prepared. Of the usual ways, image_size {found.size}, "
            f"{order}mean {found.mean} and std {[round(value, 4) for value in found.std]} did best on validation "
            f"images.{output}"
        )
    return publish(job, network, notes=notes)


def targets(job: Job) -> Json:
    settings, network, train = job.settings, load(job, "teacher"), training_images(job)
    val = Images(job.inputs["data"], "val").first(max(_PLENTY_OF_EVIDENCE, 20 * len(settings["columns"])))
    passes = len(train) * settings["views"] + len(val)
    frozen = FrozenTeacher(network, job.context["about"], Machine.of(job), train, passes, job)
    weight, bias = head_of(network, settings["columns"])
    earlier = job.inputs["teacher"]

    features = store_outputs(
        job, job.scratch / "val.npy", frozen.faithful, network, val, "validation images", known=earlier / "val.npy"
    )
    val_logits = features @ weight.T + bias
    logits, labels = val_logits, val.labels
    if len(val) < _ENOUGH_EVIDENCE and settings["origin"] == "weights":
        rows = train.sample(_ENOUGH_EVIDENCE)
        images = Views(train.pixels(rows)).render(network.size, frozen.machine.device)
        more = frozen.faithful(images).cpu().numpy() @ weight.T + bias
        logits, labels = np.concatenate([logits, more]), np.concatenate([labels, train.labels[rows]])
    if not np.isfinite(logits).all():
        raise InputError("The teacher's outputs are NaN or infinite. Check its weights.")
    if settings["check"] and settings["origin"] == "weights":
        checks.refuse_other_order(logits, labels, job.facts("data")["classes"])
    if settings["check"]:
        checks.refuse_near_chance(logits, labels, settings["origin"])
    np.savez(job.out / "head.npz", weight=weight, bias=bias, centre=features.mean(0))

    augmentation = Augmentation(**settings["augmentation"])
    for view, label in enumerate(view_labels(settings["views"])):
        path, known = view_file(job.out, view), view_file(earlier, view)
        store_outputs(
            job, path, lambda images: frozen.fastest(images), network, train, label, augmentation, view, known
        )
    return {
        "val": metrics.quick_scores(val_logits, val.labels),
        "columns": settings["columns"],
        "least_recall": metrics.least_recall(val_logits, val.labels),
        "near_chance": checks.is_near_chance(logits, labels),
        "engine": frozen.engine,
    }


def score(job: Job) -> Json:
    network, test = load(job, "teacher"), Images(job.inputs["data"], "test")
    frozen = FrozenTeacher(network, job.context["about"], Machine.of(job), test, len(test), job)
    weight, bias = head_of(network, job.settings["columns"])
    features = store_outputs(job, job.scratch / "test.npy", frozen.faithful, network, test, "test images")
    np.save(job.out / "test-logits.npy", features @ weight.T + bias)
    if not job.settings.get("may_have_seen_test"):
        return {}
    note = (
        "The teacher's score may be inflated: it was trained elsewhere, perhaps on the test images, which were not set "
        "apart beforehand. For a fair score, give images that it has never seen as data.test."
    )
    return {"may_have_seen_test": True, "notes": [note]}
