"""Runs networks over whole splits."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN, Views
from kdpipe.facts.data import Augmentation
from kdpipe.job import Array, Job
from kdpipe.models.network import Network
from kdpipe.training.loop import Validate

Runner = Callable[[Tensor], Tensor]
_VALIDATION_FLOPS = 2e12


def chunk_size(size: tuple[int, int], device: torch.device) -> int:
    """As many images as keep a network's activations near a CPU's caches, or keep a GPU busy."""
    return int(np.clip(600_000 // (size[0] * size[1]), 4, 256)) * (1 if device.type == "cpu" else 8)


def eager(network: Network) -> Runner:
    def run(images: Tensor) -> Tensor:
        with torch.no_grad():
            outputs: Tensor = network(images)
        return outputs

    return run


def logits_of(
    network: Network,
    images: Images,
    rows: Array,
    augmentation: Augmentation = PLAIN,
    view: int = 0,
    change: Callable[[Tensor], Tensor] = lambda rendered: rendered,
) -> Array:
    """For a few images; `store_outputs` is for passes long enough to need resuming."""
    device = network.scale.device
    parts = np.array_split(rows, -(-len(rows) // chunk_size(network.size, device)))
    views = (Views(images.pixels(part), augmentation, part, view) for part in parts)
    batches = (
        change(each.render(network.size, device)).contiguous(memory_format=torch.channels_last) for each in views
    )
    return torch.cat([eager(network)(batch) for batch in batches]).float().cpu().numpy()


def validator(images: Images, flops: int) -> Validate:
    """On as many images as take a few seconds, since no checkpoint is saved meanwhile."""
    count = int(np.clip(_VALIDATION_FLOPS // flops, 100, 2_000))
    rows = np.arange(len(images)) if len(images) <= count else images.sample(count)
    return lambda network: network.label_kind.scores(logits_of(network, images, rows), images.labels[rows])


def store_outputs(
    job: Job,
    path: Path,
    runner: Runner,
    network: Network,
    images: Images,
    label: str,
    augmentation: Augmentation = PLAIN,
    view: int = 0,
    known: Path | None = None,
) -> Array:
    """One view of every image through `runner`, into an .npy file.

    `network` gives the size and the device. `known` may hold the first rows already.
    """
    size, device = network.size, network.scale.device
    done = np.load(known, mmap_mode="r") if known and known.exists() else np.empty(0)

    def block(start: int, stop: int) -> Array:
        if stop <= len(done):
            return np.asarray(done[start:stop])
        rows = np.arange(start, stop)
        return runner(Views(images.pixels(rows), augmentation, rows, view).render(size, device)).cpu().numpy()

    first = block(0, 1)
    return job.rows(
        path, (len(images), *first.shape[1:]), first.dtype, block, label=label, chunk=chunk_size(size, device)
    )
