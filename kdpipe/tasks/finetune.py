"""Adapts a teacher to the data's classes."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from kdpipe.data.batch import Batch
from kdpipe.data.images import Images
from kdpipe.errors import InputError, some
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Array, Job
from kdpipe.methods.base import Losses, Method, Teaching
from kdpipe.methods.labels import UNSMOOTHED, Labels
from kdpipe.models import halves, layers, weights
from kdpipe.models.build import build, load
from kdpipe.models.network import Network
from kdpipe.stages.teacher import FINETUNE, FinetuneSettings, OnTeacher, TuningSettings
from kdpipe.tasks import implements
from kdpipe.tasks.fitting import fit, publish, training_images, view_labels
from kdpipe.training import held_out
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.head import Head, fit_head, fit_heads_by_fold, install
from kdpipe.training.inference import store_outputs
from kdpipe.training.machine import Machine
from kdpipe.training.targets import StoredViews, head_file, view_file
from kdpipe.training.whole_frames import WholeFrames

_MOST_STORED_BYTES = 4e9
_SOFTENING, _SMOOTHING = 3, 0.05


@implements(FINETUNE)
def finetune(job: Job[FinetuneSettings, OnTeacher]) -> NetworkFacts:
    machine, source, classes = Machine.of(job), load(job.inputs.teacher, job), len(job.inputs.data.facts.classes)
    network = build(replace(source.blueprint, classes=classes), job)
    lost = weights.load_all_but_head(network.body, source.body.state_dict(), classes)
    del source
    note = f"Besides the teacher's head, these depend on the number of classes, and start afresh: {some(lost)}."
    return replace(_adapt(job, network, machine), notes=[note] if lost else [])


def _adapt(job: Job[FinetuneSettings, OnTeacher], network: Network, machine: Machine) -> NetworkFacts:
    settings = job.settings
    train, val = training_images(job.inputs), Images(job.inputs.data.folder, "val")
    if isinstance(settings, TuningSettings) and settings.layers == "last":
        joint = layers.before_last_blocks(network)
        layers.freeze_until(network, joint)
        if network.head() and 2 * np.prod(joint.shape) * len(train) * settings.views <= _MOST_STORED_BYTES:
            return _last_blocks_on_stored_views(cast(Job[TuningSettings, OnTeacher], job), network, joint.name, machine)
    if layer := network.head():
        install(_new_head(job, network), layer)
    elif settings.layers == "head":
        raise InputError('finetune.layers: this teacher does not end in a linear layer. Use "all".')
    if not isinstance(settings, TuningSettings):
        return replace(publish(job, network), crossed=job.inputs.data.facts.crossed)
    return fit(job, settings, Labels(network.cpu(), Teaching(), UNSMOOTHED), machine, train, val)


def _new_head(job: Job[FinetuneSettings, OnTeacher], network: Network) -> Head:
    """Fitted on one pass over the whole frames."""
    data, classes = job.inputs.data.facts, network.blueprint.classes
    train, val = training_images(job.inputs), Images(job.inputs.data.folder, "val")
    frames = WholeFrames(network, job.settings.model, job)
    features = frames.store(train, job.scratch / "train.npy", "training images")
    if not data.folds:
        val_features = frames.store(val, job.scratch / "val.npy", "validation images")
        return fit_head([features], train.labels, val_features, val.labels, classes)
    head, others, logits = fit_heads_by_fold(features, train.labels, train.folds, classes)
    np.save(job.out / held_out.FILE, logits)
    for fold, other in enumerate(others):
        np.savez(head_file(job.out, fold), **other._asdict())
    return head


class _OnStoredViews(Method):
    def __init__(self, network: Network, upper: nn.Module, stored: StoredViews) -> None:
        super().__init__(network, Teaching(), {})
        # Held as a function, since its modules are registered already, as the network's.
        self.upper, self.stored = upper.__call__, stored

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        logits = self.upper(batch.fetch(self.stored.seen).view(torch.bfloat16).float()).float()
        return {"labels": self.label_kind.label_losses(logits, batch.labels, _SMOOTHING).mean()}


def _last_blocks_on_stored_views(
    job: Job[TuningSettings, OnTeacher], network: Network, joint: str, machine: Machine
) -> NetworkFacts:
    """The frozen part sees each view once. Its outputs are kept as bfloat16, which NumPy holds as int16."""
    train, val, folder = training_images(job.inputs), Images(job.inputs.data.folder, "val"), job.scratch / "joint"
    lower, upper = halves.cut(network.to(machine.device), joint)
    passes, head = len(train) * job.settings.views, network.head()
    assert head
    frozen = FrozenTeacher(Network(lower, network.blueprint), job.settings.model, machine, train, passes, job)

    def halved(images: Tensor) -> Tensor:
        return frozen.faithful(images).bfloat16().contiguous().view(torch.int16)

    folder.mkdir(exist_ok=True)
    stored = [
        store_outputs(job, view_file(folder, view), halved, network, train, label, job.settings.augmentation, view)
        for view, label in enumerate(view_labels(job.settings.views))
    ]
    stored_val = store_outputs(job, folder / "val.npy", halved, network, val, "validation images")

    def features(sources: list[Array], into: Path, label: str) -> list[Array]:
        """What the head reads, from stored views."""
        _, trunk = halves.cut(network.trunk(), joint)

        def of(source: Array, path: Path) -> Array:
            def block(start: int, stop: int) -> Array:
                joined = torch.from_numpy(np.array(source[start:stop])).view(torch.bfloat16).to(machine.device)
                with torch.no_grad(), frozen.machine.autocast():
                    return np.asarray(trunk(joined.float()).float().cpu())

            return job.rows(path, (len(source), head.in_features), np.float32, block, label=label, chunk=32)

        return [of(source, view_file(into, view)) for view, source in enumerate(sources)]

    (before := job.scratch / "before").mkdir(exist_ok=True)
    *views, val_features = features([*stored, stored_val], before, "a first head")
    fitted = fit_head(views, train.labels, val_features, val.labels, head.out_features)
    # Softened, or the training images, which it gets right already, would give no gradient.
    install(fitted.softened(_SOFTENING), head)
    method = _OnStoredViews(network, upper, StoredViews(job.team.share(lambda: folder)))
    facts = fit(job, job.settings, method, machine, train, val, job.settings.views)
    features(stored, job.out, "the tuned teacher's features")
    return facts
