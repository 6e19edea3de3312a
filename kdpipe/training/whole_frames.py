"""A teacher's features of whole frames, which the store keeps for each image."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from kdpipe.cache import cached_rows
from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.facts.models import ModelFacts
from kdpipe.files import digest_of
from kdpipe.job import Array, Job
from kdpipe.models.network import Network
from kdpipe.record import to_json
from kdpipe.training.frozen import TorchTeacher
from kdpipe.training.inference import chunk_size
from kdpipe.training.machine import Machine

_WORTH_CASTING_FLOPS = 1e8
_REVISION = 1
"""Raise it when the same network comes to give other features."""


class WholeFrames(TorchTeacher):
    """An image's features do not depend on the other images, so a warm cache gives what an empty one would.

    That rules out int8, whose ranges come from the data.
    """

    def __init__(self, network: Network, model: ModelFacts, job: Job) -> None:
        super().__init__(network, Machine.of(job), model.flops > _WORTH_CASTING_FLOPS)
        self.job = job

    def store(self, images: Images, path: Path, label: str) -> Array:
        size, device = self.network.size, self.machine.device
        chunk = chunk_size(size, device)

        def compute(rows: Array) -> Array:
            # A batch of another size may be summed in another order.
            frames = Views(images.pixels(np.resize(rows, chunk))).render(size, device)
            return self.run_in_torch(frames)[: len(rows)].cpu().numpy()

        kind = digest_of([self._trunk_digest, images.shape])
        return cached_rows(self.job, kind, images.digests(), path, compute, label=label, chunk=chunk)

    @cached_property
    def _trunk_digest(self) -> str:
        """Without the head, so that other labels or classes change nothing."""
        blueprint = replace(self.network.blueprint, classes=0, label_kind="single")
        digest = hashlib.sha256(
            digest_of([_REVISION, to_json(blueprint), self.engine, self.machine.device.type]).encode()
        )
        head = self.network.head_name()
        for name, tensor in self.network.body.state_dict().items():
            if name.rpartition(".")[0] != head:
                digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
