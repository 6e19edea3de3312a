"""One training step: each of a method's updates, in turn."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kdpipe.data.batch import Batch
from kdpipe.facts.training import Schedule
from kdpipe.job import Team
from kdpipe.methods.base import Losses, Method, Update
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import Rate, build_optimizers


class _Objective(nn.Module):
    """DistributedDataParallel synchronises what one call of a module computes."""

    def __init__(self, update: Update) -> None:
        super().__init__()
        self.module, self.forward = update.module, update.losses


class Step:
    def __init__(self, method: Method, schedule: Schedule, machine: Machine, team: Team) -> None:
        self.machine, self.team, self.updates = machine, team, method.updates()
        if team.size > 1:
            # Looking for unused parameters also keeps the buckets fixed, and so the order of the sums.
            (update,) = self.updates
            shared = DistributedDataParallel(_Objective(update), find_unused_parameters=True)
            self.updates = [replace(update, losses=shared)]
        lr_scale = method.lr_scale_of()
        schedules = {update.module: replace(schedule, **update.schedule) for update in self.updates}
        self._of = {module: build_optimizers(module, each, machine, lr_scale) for module, each in schedules.items()}
        self.optimizers = [optimizer for optimizers in self._of.values() for optimizer in optimizers]

    def __call__(self, batch: Batch, progress: Tensor, rate: Rate) -> Losses:
        """`rate` is the share of the peak learning rate."""
        found: Losses = {}
        for update in self.updates:
            optimizers = self._of[update.module]
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            for optimizer in optimizers:
                optimizer.zero_grad()
            with self.machine.autocast():
                losses = update.losses(batch, progress)
            terms = torch.stack([loss.float() for loss in losses.values()]) * batch.weight
            # Another update's weights need no gradient from this one.
            trained = [p for group in groups for p in group["params"]] if len(self._of) > 1 else None
            terms.sum().backward(inputs=trained)
            for group in groups:
                group["lr"] = group["peak"] * (1 if update.steady else rate)
            for optimizer in optimizers:
                optimizer.step()
            terms = terms.detach()
            if self.team.size > 1:
                torch.distributed.all_reduce(terms.div_(self.team.size))
            found.update(zip(losses, terms, strict=True))
        return found
