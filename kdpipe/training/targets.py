"""A teacher's outputs as a method sees them: from stored views or live, from one teacher or an ensemble."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.data.images import Images
from kdpipe.data.views import upload
from kdpipe.files import Json
from kdpipe.job import Array, Job
from kdpipe.methods.base import Teaching
from kdpipe.models.build import load
from kdpipe.models.layers import Layer
from kdpipe.models.network import Network
from kdpipe.models.taps import Outputs, Tap
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.machine import Machine

_RESIDENT_BYTES = 1 << 27
Answer = Callable[[Batch], Outputs]


def view_file(folder: Path, view: int) -> Path:
    return folder / f"view-{view}.npy"


class StoredViews:
    """Reads a folder's view files by batch. Large ones stay on the disk."""

    def __init__(self, folder: Path) -> None:
        self.files = [view_file(folder, view) for view in range(len(list(folder.glob("view-*.npy"))))]
        small = sum(file.stat().st_size for file in self.files) < _RESIDENT_BYTES
        self.resident = [np.load(file) for file in self.files] if small else []

    def _rows(self, view: int, rows: Array) -> Array:
        values: Array = (self.resident[view] if self.resident else np.load(self.files[view], mmap_mode="r"))[rows]
        return values

    def seen(self, batch: Batch) -> Tensor:
        order = np.argsort(batch.view_numbers, kind="stable")
        parts = [self._rows(view, batch.rows[batch.view_numbers == view]) for view in np.unique(batch.view_numbers)]
        return upload(np.concatenate(parts)[np.argsort(order)], batch.device)

    def mean(self, batch: Batch) -> Tensor:
        return upload(np.mean([self._rows(view, batch.rows) for view in range(len(self.files))], 0), batch.device)


def head_of(network: Network, columns: list[int]) -> tuple[Array, Array]:
    """The weight and bias that turn a frozen teacher's outputs into logits for the data's classes."""
    if head := network.head():
        return head.weight.detach().cpu().numpy()[columns], head.bias.detach().cpu().numpy()[columns]
    selection = np.zeros((len(columns), network.blueprint.classes), np.float32)
    selection[np.arange(len(columns)), columns] = 1
    return selection, np.zeros(len(columns), np.float32)


def teaching(job: Job, machine: Machine, images: Images, before_relu: bool = False) -> Teaching:
    """From the stage's `teacher` and `targets` inputs, which are numbered in an ensemble."""
    settings, members = job.settings, job.context["teachers"]
    pairs = [(Layer(**its), Layer(**own)) for its, own in settings["pairs"]]
    tapped = [its for its, _ in pairs]
    answers = [_member(job, suffix, about, machine, images, tapped, before_relu) for suffix, about in members.items()]

    def answer(batch: Batch) -> Outputs:
        with torch.no_grad(), torch.autocast(machine.device.type, enabled=False):
            first, *others = each = [member(batch) for member in answers]
            if not others:
                return first
            return Outputs(torch.stack([o.logits for o in each]).mean(0), torch.cat([o.features for o in each], 1))

    has_heads = all(about["has_head"] for about in members.values())
    teacher = Teaching(answer, sum(about["width"] for about in members.values()) * has_heads, pairs, before_relu)
    if "network" in settings["needs"]:
        teacher.network, teacher.columns = load(job, "teacher"), job.facts("targets")["columns"]
    return teacher


def _member(
    job: Job, suffix: str, about: Json, machine: Machine, images: Images, layers: list[Layer], before_relu: bool
) -> Answer:
    folder, average = job.inputs.get(f"targets{suffix}"), job.settings.get("view_average", 0)
    if folder:
        with np.load(folder / "head.npz") as head:
            weight, bias, centre = (upload(head[name], machine.device) for name in ("weight", "bias", "centre"))

    def outputs(features: Tensor, read: Tensor, maps: list[Tensor]) -> Outputs:
        return Outputs(torch.addmm(bias, read, weight.T), features - centre, maps)

    if folder and job.settings["views"]:
        views = StoredViews(folder)

        def stored(batch: Batch) -> Outputs:
            seen = batch.fetch(views.seen)
            return outputs(seen, seen.lerp(batch.fetch(views.mean), average) if average else seen, [])

        return stored
    passes = len(images) * job.settings["schedule"]["epochs"]
    frozen = FrozenTeacher(load(job, f"teacher{suffix}"), about, machine, images, passes, job)
    if not layers:
        run = frozen.fastest
        return lambda batch: outputs(features := run(batch.images(frozen.network.size)), features, [])
    with frozen.precision():
        tap = Tap(frozen.in_torch, layers, before_relu)

    def tapped(batch: Batch) -> Outputs:
        with frozen.precision():
            seen = tap(batch.images(frozen.network.size), only_maps=not folder)  # stage one needs no more
        return outputs(seen.logits, seen.logits, seen.maps) if folder else seen

    return tapped
