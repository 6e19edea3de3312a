"""Records a training step as a CUDA graph. A small network's step is otherwise spent launching kernels."""

import warnings

import torch
from torch import Tensor

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses
from kdpipe.training.optimizer import Rate
from kdpipe.training.step import Step

_ORDINARY_STEPS = 3  # they make the optimisers' state, and cuDNN's plans


class Replay:
    """A step that waits for the GPU, as when it branches on a value, cannot be recorded and goes on as it is."""

    batch: Batch
    losses: Losses

    def __init__(self, step: Step) -> None:
        self.step, self.stream, self.calls, self.waits = step, torch.cuda.Stream(), 0, False
        self.graph: torch.cuda.CUDAGraph | None = None
        self.progress, self.rate = (torch.zeros((), device=step.machine.device) for _ in range(2))

    def __call__(self, batch: Batch, progress: Tensor, rate: Rate) -> Losses:
        self.calls += 1
        self.progress.copy_(progress)
        self.rate.fill_(rate)
        if self.waits:
            return self.step(batch, self.progress, self.rate)
        if self.graph:
            self.batch.refill(batch)
            self.graph.replay()
            return self.losses
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self._watched(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        if self.calls == _ORDINARY_STEPS and not self.waits:
            self.graph, self.batch = torch.cuda.CUDAGraph(), batch.fetched_only()
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.losses = self.step(self.batch, self.progress, self.rate)
        return losses

    def _watched(self, batch: Batch) -> Losses:
        with warnings.catch_warnings(record=True, action="always") as said:
            torch.cuda.set_sync_debug_mode("warn" if self.calls == _ORDINARY_STEPS else "default")
            try:
                losses = self.step(batch, self.progress, self.rate)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        for warning in said or []:
            if "called a synchronizing" in str(warning.message):
                print(f"no CUDA graph, since {warning.filename}:{warning.lineno} waits for the GPU")
                self.waits = True
        return losses
