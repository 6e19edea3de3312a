"""A teacher's outputs as a method sees them, from stored views or from a live teacher."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kdpipe.data.feed import Batch
from kdpipe.job import Array
from kdpipe.methods.base import Teaching
from kdpipe.models.network import Network
from kdpipe.training.inference import Runner

_RESIDENT_BYTES = 1 << 27


def view_file(folder: Path, view: int) -> Path:
    return folder / f"view-{view}.npy"


def head_of(network: Network, columns: list[int]) -> tuple[Array, Array]:
    """The weight and bias that turn a frozen teacher's outputs into logits for the data's classes."""
    if head := network.head():
        return head.weight.detach().cpu().numpy()[columns], head.bias.detach().cpu().numpy()[columns]
    selection = np.zeros((len(columns), network.blueprint.classes), np.float32)
    selection[np.arange(len(columns)), columns] = 1
    return selection, np.zeros(len(columns), np.float32)


def teaching(folder: Path, has_head: bool, device: torch.device, live: Runner | None) -> Teaching:
    """`folder` is a targets stage."""
    with np.load(folder / "head.npz") as head:
        weight, bias, centre = (torch.from_numpy(head[name]).to(device) for name in ("weight", "bias", "centre"))
    files = list(folder.glob("view-*.npy"))
    resident = sum(file.stat().st_size for file in files) < _RESIDENT_BYTES
    views = {file: np.load(file) for file in files} if resident else {}

    def stored(batch: Batch) -> Tensor:
        features = np.empty((len(batch.rows), weight.shape[1]), np.float32)
        for number in np.unique(batch.view_numbers):
            path, chosen = view_file(folder, number), batch.view_numbers == number
            features[chosen] = (views[path] if resident else np.load(path, mmap_mode="r"))[batch.rows[chosen]]
        return torch.from_numpy(features)

    def outputs(batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.autocast(device.type, enabled=False):
            features = (live(batch.views) if live else stored(batch)).to(device, non_blocking=True)
            return torch.addmm(bias, features, weight.T), features - centre

    return Teaching(outputs, weight.shape[1] if has_head else 0)
