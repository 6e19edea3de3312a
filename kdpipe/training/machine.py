"""The device, thread count and precision that a stage computes with."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from kdpipe.facts.models import Hardware
from kdpipe.hardware import detect
from kdpipe.job import Job
from kdpipe.models.network import Network
from kdpipe.training import depthwise, mps

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_WORTH_BFLOAT16_FLOPS = 2_000_000


@dataclass(frozen=True)
class Machine:
    device: torch.device
    bfloat16: bool

    @classmethod
    def of(cls, job: Job) -> "Machine":
        """A resumed stage keeps its first attempt's thread count and precision, since both change the rounding.

        Processes that work side by side on this machine divide its cores and GPUs by their `slot`.
        """
        now, (slot, slots) = detect(), job.slot
        now = replace(now, threads=max(1, now.threads // slots))
        if now.device == "cuda":
            torch.cuda.set_device(slot % torch.cuda.device_count())
        first = job.once("machine", Hardware, lambda: now)
        torch.set_num_threads(first.threads if first.device == now.device else now.threads)
        return cls(torch.device(now.device), first.bfloat16 and now.bfloat16)

    def for_cost(self, flops: int) -> "Machine":
        """Small networks lose more to the conversions than bfloat16 gains."""
        return Machine(self.device, self.bfloat16 and flops > _WORTH_BFLOAT16_FLOPS)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def place(self, module: ModuleT) -> ModuleT:
        """Moves a module here, with channels last if its code and the device allow that."""
        module.to(self.device)
        if self.device.type == "mps":
            mps.adapt(module)
            return module
        for part in module.modules():
            if self.device.type == "cpu" and depthwise.suits(part):
                part.__class__ = depthwise.DepthwiseConv
            if isinstance(part, Network):
                part.use_channels_last()
        return module
