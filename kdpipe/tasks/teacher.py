"""Stages that make the teacher, and store what it says."""

import numpy as np

from kdpipe.data.images import Images
from kdpipe.facts.data import Augmentation
from kdpipe.facts.training import NetworkFacts, TargetsFacts
from kdpipe.job import Array, Job
from kdpipe.labels.single import cautious_recalls
from kdpipe.methods.base import Teaching
from kdpipe.methods.labels import UNSMOOTHED, Labels
from kdpipe.models import checkpoint, weights
from kdpipe.models.build import build, load
from kdpipe.models.network import Network
from kdpipe.record import Nothing
from kdpipe.stages.teacher import TARGETS, TEACHER_TEST, OnTeacher, ScoreFacts, ScoreSettings, TargetsSettings
from kdpipe.tasks import implements, preprocessing
from kdpipe.tasks.fitting import fit, publish, training_images, view_labels
from kdpipe.teachers.pretrained import PRETRAINED, PretrainedSettings
from kdpipe.teachers.trained import TRAINED, TrainedInputs, TrainedSettings
from kdpipe.teachers.weights import FROM_FILE, FileInputs, FileSettings
from kdpipe.training import checks
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.head import Head
from kdpipe.training.held_out import fair_logits
from kdpipe.training.inference import store_outputs
from kdpipe.training.machine import Machine
from kdpipe.training.targets import head_file, head_of, view_file
from kdpipe.training.whole_frames import WholeFrames

_ENOUGH_EVIDENCE, _PLENTY_OF_EVIDENCE = 60, 1000


@implements(PRETRAINED)
def pretrained(job: Job[PretrainedSettings, Nothing]) -> NetworkFacts:
    return publish(job, build(job.settings.blueprint, job, pretrained=True))


@implements(TRAINED)
def trained(job: Job[TrainedSettings, TrainedInputs]) -> NetworkFacts:
    method = Labels(build(job.settings.blueprint, job, seed=job.settings.schedule.seed), Teaching(), UNSMOOTHED)
    train, val = (Images(job.inputs.data.folder, split) for split in ("train", "val"))
    return fit(job, job.settings, method, Machine.of(job), train, val)


@implements(FROM_FILE)
def from_file(job: Job[FileSettings, FileInputs]) -> NetworkFacts:
    settings, unstated, network = job.settings, job.settings.unstated, build(job.settings.blueprint, job)
    if settings.weights:
        saved = checkpoint.read(job.file(settings.weights))
        weights.load_strictly(network.body, weights.find(saved, network.body, settings.weights_key))
    if job.inputs.data:
        network = preprocessing.best(job, network, Images(job.inputs.data.folder, "val"), unstated)
    found = network.blueprint
    if not (
        job.inputs.data and (unstated.size or unstated.normalisation or unstated.rivals or found != settings.blueprint)
    ):
        return publish(job, network)
    order = 'channel_order "bgr", ' if found.bgr else ""
    output = f' Its output "{found.output}" is read.' if found.output else ""
    judged = "gave the steadiest answers" if "val" in job.inputs.data.facts.guessed else "did best on validation images"
    note = (
        f"The spec leaves open how the teacher's input is prepared. Of the usual ways, image_size {found.size}, {order}"
        f"mean {found.mean} and std {[round(value, 4) for value in found.std]} {judged}.{output}"
    )
    return publish(job, network, note)


@implements(TARGETS)
def targets(job: Job[TargetsSettings, OnTeacher]) -> TargetsFacts:
    settings, network, train = job.settings, load(job.inputs.teacher, job), training_images(job.inputs)
    classes = job.inputs.data.facts.classes
    val = Images(job.inputs.data.folder, "val").first(max(_PLENTY_OF_EVIDENCE, 20 * len(classes)))
    frames, head = WholeFrames(network, settings.model, job), head_of(network, settings.columns)
    features = frames.store(val, job.scratch / "val.npy", "validation images")
    val_logits = fair_logits(job.inputs.teacher, "val", lambda: head.logits(features))
    checks.refuse_not_finite(val_logits)
    if settings.check and (val.labelled or (settings.origin == "weights" and train.labelled >= _ENOUGH_EVIDENCE // 2)):
        _check(job, frames, head, val_logits[: val.labelled], val.labels[: val.labelled])
    _save_heads(job, head, features)

    if settings.views == 1:
        frames.store(train, view_file(job.out, 0), "training images")
    engine = _store_views(job, network, train) if settings.views > 1 else frames.engine
    if not val.labelled:
        return TargetsFacts(None, settings.columns, 0.0, engine)
    val_scores = network.label_kind.scores(val_logits, val.labels)
    least_recall = float(cautious_recalls(val_logits, val.labels).min())
    return TargetsFacts(val_scores, settings.columns, least_recall, engine)


def _check(job: Job[TargetsSettings, OnTeacher], frames: WholeFrames, head: Head, logits: Array, labels: Array) -> None:
    """Given the validation images' logits. Training images count too, if the teacher has not learnt from them here."""
    classes, origin, train = job.inputs.data.facts.classes, job.settings.origin, Images(job.inputs.data.folder, "train")
    if origin == "weights":
        if len(labels) < _ENOUGH_EVIDENCE and len(some := train.only(train.sample(_ENOUGH_EVIDENCE))):
            more = head.logits(frames.store(some, job.scratch / "some.npy", "training images"))
            logits, labels = np.concatenate([logits, more]), np.concatenate([labels, some.labels])
        checks.refuse_other_order(logits, labels, classes)
    checks.refuse_near_chance(frames.network.label_kind.scores(logits, labels), len(classes), origin)


def _store_views(job: Job[TargetsSettings, OnTeacher], network: Network, train: Images) -> str:
    """Returns the engine that ran the teacher. The stage that tuned it may have stored some views already."""
    settings, augmentation = job.settings, Augmentation(**vars(job.settings.augmentation))
    frozen = FrozenTeacher(network, settings.model, Machine.of(job), train, len(train) * settings.views, job)
    for view, label in enumerate(view_labels(settings.views)):
        known = view_file(job.inputs.teacher.folder, view)
        store_outputs(job, view_file(job.out, view), frozen.fastest, network, train, label, augmentation, view, known)
    return frozen.engine


def _save_heads(job: Job[TargetsSettings, OnTeacher], head: Head, features: Array) -> None:
    """The teacher's own and those without each fold, with where its features lie and how widely they vary."""
    heads = {head_file(job.out): head}
    for fold in range(job.inputs.data.facts.folds):
        with np.load(head_file(job.inputs.teacher.folder, fold)) as saved:
            heads[head_file(job.out, fold)] = Head(**saved)
    centre, spread = features.mean(0), np.sqrt(features.var(0).sum() + 1e-12)
    for path, each in heads.items():
        np.savez(path, weight=each.weight, bias=each.bias, centre=centre, spread=spread)


@implements(TEACHER_TEST)
def score(job: Job[ScoreSettings, OnTeacher]) -> ScoreFacts:
    def own() -> Array:
        network, test = load(job.inputs.teacher, job), Images(job.inputs.data.folder, "test")
        test = test.first(job.settings.images or len(test))
        features = WholeFrames(network, job.settings.model, job).store(test, job.scratch / "test.npy", "test images")
        return head_of(network, job.settings.columns).logits(features)

    np.save(job.out / "test-logits.npy", fair_logits(job.inputs.teacher, "test", own))
    note = (
        "The teacher's score may be inflated: it was trained elsewhere, perhaps on the test images, which were not set "
        "apart beforehand. For a fair score, give images that it has never seen as data.test."
    )
    return ScoreFacts(True, notes=[note]) if job.settings.may_have_seen_test else ScoreFacts()
