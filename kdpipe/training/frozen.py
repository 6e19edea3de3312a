"""Runs a frozen teacher in the fastest way that keeps its answers.

The choice follows from the processor, the model and the data, never from a stopwatch, so a rerun gives the same bits.
"""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.device.predict import open_session
from kdpipe.export import onnx_file, quantizer
from kdpipe.export.tracing import ExportError, trace
from kdpipe.facts.models import ModelFacts
from kdpipe.job import Job
from kdpipe.models.network import Network
from kdpipe.models.onnx_model import OnnxModel
from kdpipe.training.inference import Runner, chunk_size, eager
from kdpipe.training.machine import Machine

_WORTH_EXPORTING_FLOPS, _WORTH_CASTING_FLOPS = 3e12, 1e11
_LEAST_SIMILARITY = 0.98
_CPU = torch.device("cpu")


class TorchTeacher:
    """Gives the features that the teacher's head reads or, if it has no linear head, its logits."""

    def __init__(self, network: Network, machine: Machine, cast: bool) -> None:
        """With `cast`, in bfloat16 where the machine has it."""
        self.network, self.machine = network.to(machine.device), machine
        self.cast = cast and machine.bfloat16 and not isinstance(network.body, OnnxModel)
        self.engine = "PyTorch, bfloat16" if self.cast else "PyTorch"

    @cached_property
    def in_torch(self) -> Network:
        """To be run inside `precision`."""
        trunk = self.machine.place(self.network.trunk())
        # Weights are cast once; batch norm keeps its statistics exact.
        for module in trunk.body.modules() if self.cast else ():
            if not hasattr(module, "running_mean"):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.bfloat16()
        return trunk

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.machine.device.type, torch.bfloat16, enabled=self.cast)

    def run_in_torch(self, images: Tensor) -> Tensor:
        with self.precision():
            return eager(self.in_torch)(images).float()


class FrozenTeacher(TorchTeacher):
    """For many passes over the same images, which repay an export to ONNX Runtime."""

    def __init__(
        self, network: Network, model: ModelFacts, machine: Machine, train: Images, passes: int, job: Job
    ) -> None:
        """`passes` is the number of images that it will be given."""
        work = 0 if isinstance(network.body, OnnxModel) else model.flops * passes
        super().__init__(network, machine.for_cost(model.flops), work > _WORTH_CASTING_FLOPS)
        self.model, self.train, self.job, self.large = model, train, job, work > _WORTH_EXPORTING_FLOPS

    def faithful(self, images: Tensor) -> Tensor:
        """Never int8."""
        return self._faithful(images)

    def fastest(self, images: Tensor) -> Tensor:
        return self._fastest(images)

    # The runners are slow to prepare, and are not needed where an earlier stage has stored the outputs.
    @cached_property
    def _faithful(self) -> Runner:
        if self.large and not self.cast and self._exported:
            self.engine = "ONNX Runtime"
            return self._session(self._exported)
        return self.run_in_torch

    @cached_property
    def _fastest(self) -> Runner:
        faithful = self._faithful
        # Without convolutions to fuse, int8 gains nothing on bfloat16.
        if not self.large or (self.machine.bfloat16 and not self.model.convolutional) or not self._exported:
            return faithful
        rows = np.arange(min(len(self.train), int(np.clip(4e11 // self.model.flops, 64, 256))))
        parts = np.array_split(rows, 2 * -(-len(rows) // (2 * min(16, chunk_size(self.network.size, _CPU) // 3))))
        views = [Views(self.train.pixels(part)).render(self.network.size, _CPU) for part in parts if len(part)]
        calibration = [{"image": each.contiguous().numpy()} for each in views[::2]]
        try:
            content = quantizer.for_this_machine(
                self._exported, calibration, self.model.convolutional, self.job.scratch
            )
            int8 = self._session(content)
        except ExportError as error:
            print(f"the teacher stays in float: {error}")
            return faithful
        exact, rough = (torch.cat([run(each) for each in views[1::2]]) for run in (faithful, int8))
        # Centred, since the part that all images share would flatter the likeness.
        similarity = float(F.cosine_similarity(exact - exact.mean(0), rough - exact.mean(0)).mean())
        print(f"the int8 teacher's outputs have a cosine similarity of {similarity:.4f} with the float teacher's")
        if not similarity >= _LEAST_SIMILARITY:
            return faithful
        self.engine = f"ONNX Runtime, int8 (similarity {similarity:.3f})"
        return int8

    @cached_property
    def _exported(self) -> bytes | None:
        if self.machine.device != _CPU:
            return None
        images = Views(self.train.pixels(slice(3))).render(self.network.size, _CPU)
        trunk = self.network.trunk().use_channels_last()
        try:
            content = trace(trunk, images[:2], ["features"])
            onnx_file.require_close(self._session(content)(images).numpy(), eager(trunk)(images).numpy())
            return content
        except ExportError as error:
            print(f"the teacher stays in PyTorch: {error}")
            return None

    def _session(self, content: bytes) -> Runner:
        with onnx_file.runtime_errors():
            session = open_session(content, torch.get_num_threads())

        def run(images: Tensor) -> Tensor:
            with onnx_file.runtime_errors():
                return torch.from_numpy(session.run(None, {"image": images.contiguous().numpy()})[0])

        return run
