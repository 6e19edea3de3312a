"""Adapts a teacher to the data's classes."""

from dataclasses import replace
from pathlib import Path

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
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.head import fit_head
from kdpipe.training.inference import Runner, store_outputs
from kdpipe.training.machine import Machine
from kdpipe.training.targets import StoredViews, view_file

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
    if settings.layers == "last":
        joint = layers.before_last_blocks(network)
        layers.freeze_until(network, joint)
        if network.head() and 2 * np.prod(joint.shape) * len(train) * settings.views <= _MOST_STORED_BYTES:
            return _last_blocks_on_stored_views(job, network, joint.name, machine)
    if head := network.head():
        frozen = FrozenTeacher(network, job.settings.model, machine, train, len(train) * settings.views, job)
        # A head-only teacher's features are final, so they are kept for the targets stage.
        folder = job.out if settings.layers == "head" else job.scratch
        *views, held_out = _store_views(job, folder, frozen.fastest, frozen.faithful, network)
        head.weight.data, head.bias.data = fit_head(views, train.labels, held_out, val.labels, head.out_features)
        del frozen
    elif settings.layers == "head":
        raise InputError('finetune.layers: this teacher does not end in a linear layer. Use "all".')
    if not isinstance(settings, TuningSettings):
        return publish(job, network)
    return fit(job, settings, Labels(network.cpu(), Teaching(), UNSMOOTHED), machine, train, val)


def _store_views(
    job: Job[FinetuneSettings, OnTeacher], folder: Path, quick: Runner, exact: Runner, network: Network
) -> list[Array]:
    """Each view of the training images, and then the validation images."""
    train, augmentation = training_images(job.inputs), job.settings.augmentation
    views = [
        store_outputs(job, view_file(folder, view), quick, network, train, label, augmentation, view)
        for view, label in enumerate(view_labels(job.settings.views))
    ]
    val = Images(job.inputs.data.folder, "val")
    return [*views, store_outputs(job, folder / "val.npy", exact, network, val, "validation images")]


class _OnStoredViews(Method):
    def __init__(self, network: Network, upper: nn.Module, stored: StoredViews) -> None:
        super().__init__(network, Teaching(), {})
        # Held as a function, since its modules are registered already, as the network's.
        self.upper, self.stored = upper.__call__, stored

    def losses(self, batch: Batch, progress: Tensor) -> Losses:
        logits = self.upper(batch.fetch(self.stored.seen).view(torch.bfloat16).float()).float()
        return {"labels": self.label_kind.label_losses(logits, batch.labels, _SMOOTHING).mean()}


def _last_blocks_on_stored_views(
    job: Job[FinetuneSettings, OnTeacher], network: Network, joint: str, machine: Machine
) -> NetworkFacts:
    """The frozen part sees each view once. Its outputs are kept as bfloat16, which NumPy holds as int16."""
    train, val, folder = training_images(job.inputs), Images(job.inputs.data.folder, "val"), job.scratch / "joint"
    lower, upper = halves.cut(network.to(machine.device), joint)
    passes, head = len(train) * job.settings.views, network.head()
    assert head and isinstance(job.settings, TuningSettings)
    frozen = FrozenTeacher(Network(lower, network.blueprint), job.settings.model, machine, train, passes, job)

    def halved(images: Tensor) -> Tensor:
        return frozen.faithful(images).bfloat16().contiguous().view(torch.int16)

    folder.mkdir(exist_ok=True)
    stored = _store_views(job, folder, halved, halved, network)

    def features(into: Path, label: str) -> list[Array]:
        """What the head reads, from the stored views."""
        _, trunk = halves.cut(network.trunk(), joint)

        def of(source: Array, name: str) -> Array:
            def block(start: int, stop: int) -> Array:
                joined = torch.from_numpy(np.array(source[start:stop])).view(torch.bfloat16).to(machine.device)
                with torch.no_grad(), frozen.machine.autocast():
                    return np.asarray(trunk(joined.float()).float().cpu())

            return job.rows(into / name, (len(source), head.in_features), np.float32, block, label=label, chunk=32)

        names = [*(view_file(into, view).name for view in range(len(stored) - 1)), "val.npy"]
        return [of(source, name) for source, name in zip(stored, names, strict=True)]

    (before := job.scratch / "before").mkdir(exist_ok=True)
    *views, held_out = features(before, "a first head")
    fitted = fit_head(views, train.labels, held_out, val.labels, head.out_features)
    # Softened, or the training images, which it gets right already, would give no gradient.
    head.weight.data, head.bias.data = (part.to(machine.device) / _SOFTENING for part in fitted)
    method = _OnStoredViews(network, upper, StoredViews(job.team.share(lambda: folder)))
    facts = fit(job, job.settings, method, machine, train, val, job.settings.views)
    features(job.out, "the tuned teacher's features")
    return facts
