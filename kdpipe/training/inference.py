"""Runs networks over whole splits."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN, Augmentation, Views
from kdpipe.job import Array, Job
from kdpipe.models.network import Network
from kdpipe.report.metrics import quick_scores
from kdpipe.training.loop import Validate

Runner = Callable[[Views], Tensor]
_VALIDATION_FLOPS = 2e12


def chunk_size(size: tuple[int, int]) -> int:
    """As many images as keep a network's activations near the caches."""
    return int(np.clip(600_000 // (size[0] * size[1]), 4, 256))


def eager(network: Network) -> Runner:
    def run(views: Views) -> Tensor:
        with torch.no_grad():
            outputs: Tensor = network(views.render(network.size, network.scale.device))
        return outputs

    return run


def logits_of(
    network: Network, images: Images, rows: Array, augmentation: Augmentation = PLAIN, view: int = 0
) -> Array:
    """For a few images; `store_outputs` is for passes long enough to need resuming."""
    parts = np.array_split(rows, -(-len(rows) // chunk_size(network.size)))
    outputs = [eager(network)(Views(images.pixels(part), augmentation, part, view)) for part in parts]
    return torch.cat(outputs).cpu().numpy()


def validator(network: Network, images: Images, flops: int) -> Validate:
    """On as many images as take a few seconds, since no checkpoint is saved meanwhile."""
    count = int(np.clip(_VALIDATION_FLOPS // flops, 100, 2_000))
    rows = np.arange(len(images)) if len(images) <= count else images.sample(count)
    return lambda: quick_scores(logits_of(network, images, rows), images.labels[rows])


def store_outputs(
    job: Job,
    path: Path,
    runner: Runner,
    size: tuple[int, int],
    images: Images,
    label: str,
    augmentation: Augmentation = PLAIN,
    view: int = 0,
    known: Path | None = None,
) -> Array:
    """One view of every image through `runner`, into an .npy file. `known` may hold the first rows already."""
    done = np.load(known, mmap_mode="r") if known and known.exists() else np.empty(0)

    def block(start: int, stop: int) -> Array:
        if stop <= len(done):
            return np.asarray(done[start:stop])
        rows = np.arange(start, stop)
        return runner(Views(images.pixels(rows), augmentation, rows, view)).float().cpu().numpy()

    shape = (len(images), block(0, 1).shape[1])
    return job.rows(path, shape, np.float32, block, label=label, chunk=chunk_size(size))
