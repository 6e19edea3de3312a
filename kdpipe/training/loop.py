"""The one training loop: batches, schedule, validation, checkpoints and progress."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from kdpipe.data.feed import Source
from kdpipe.errors import KdpipeError
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Method
from kdpipe.models.build import seed_everything
from kdpipe.models.weights import State
from kdpipe.training import checkpoint
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import Schedule, build_optimizers, rate

Validate = Callable[[], Json]
"""Gives at least `balanced_accuracy` and its standard `error`."""

_MOST_VALIDATIONS = 12
_STEPS_BETWEEN_CHECKS = 25  # reading a loss makes a GPU wait


@dataclass
class _Progress:
    step: int = 0
    history: list[Json] = field(default_factory=list)
    best: Json = field(default_factory=dict)
    seconds: float = 0.0
    """Spent on this epoch's steps so far."""


class Trainer:
    def __init__(self, method: Method, source: Source, schedule: Schedule, machine: Machine, job: Job) -> None:
        self.method, self.source, self.schedule, self.machine, self.job = method, source, schedule, machine, job
        machine.place(method)
        self.updates = [(update, build_optimizers(update.module, schedule, machine)) for update in method.updates()]
        self.optimizers = [optimizer for _, optimizers in self.updates for optimizer in optimizers]
        self.steps = schedule.epochs * source.steps
        self.progress = _Progress()
        self.sums: State = {}
        self.best_weights: State = {}

    def run(self, validate: Validate | None = None) -> Json:
        """Trains to the end, from the last checkpoint if there is one, and leaves the chosen weights in place."""
        self._restore()
        resumed_at = self.progress.step
        _set_training(self.method)
        while self.progress.step < self.steps:
            epoch, step = divmod(self.progress.step, self.source.steps)
            started = time.perf_counter()
            self._step(epoch, step)
            self.progress.seconds += time.perf_counter() - started
            self.progress.step += 1
            if self.progress.step % _STEPS_BETWEEN_CHECKS == 0:
                self._require_finite(self.sums)
            if step + 1 == self.source.steps:
                self._end_epoch(epoch + 1, validate)
            self.job.progress(f"epoch {epoch + 1}/{self.schedule.epochs}", self.progress.step, self.steps)
            self.job.save_if_due(self._save)
        self._require_finite(self.method.state_dict())
        kept = self._choose()
        self.method.eval()
        return {"history": self.progress.history, "kept_epoch": kept, "resumed_at_step": resumed_at}

    def _step(self, epoch: int, step: int) -> None:
        # Dropout is addressed like everything else, so a checkpoint needs no generator state.
        seed = (self.schedule.seed * 0x9E3779B1 + self.progress.step) % 2**63
        seed_everything(seed, gpus=self.machine.device.type != "cpu")
        batch = self.source.batch(epoch, step)
        for update, optimizers in self.updates:
            with self.machine.autocast():
                losses = update.losses(batch, self.progress.step / self.steps)
            for optimizer in optimizers:
                optimizer.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = self.schedule.lr * group.get("pace", 1) * rate(self.progress.step, self.steps)
                optimizer.step()
            for name, loss in losses.items():
                self.sums[name] = self.sums.get(name, 0) + loss.detach()

    def _end_epoch(self, epoch: int, validate: Validate | None) -> None:
        self._require_finite(self.sums)
        losses = {name: float(total) / self.source.steps for name, total in sorted(self.sums.items())}
        record: Json = {"epoch": epoch, "losses": losses, "seconds": self.progress.seconds}
        if validate and (self.schedule.epochs - epoch) % -(-self.schedule.epochs // _MOST_VALIDATIONS) == 0:
            self.method.eval()
            record["val"] = validate()
            _set_training(self.method)
            if record["val"]["balanced_accuracy"] > self.progress.best.get("balanced_accuracy", -1):
                self.progress.best = record["val"] | {"epoch": epoch}
                self.best_weights = {key: value.clone() for key, value in self.method.network.state_dict().items()}
        print(record)
        self.progress.history.append(record)
        self.progress.seconds, self.sums = 0.0, {}

    def _choose(self) -> int:
        """The last epoch, unless an earlier one is better on validation by more than noise."""
        best, last = self.progress.best, self.progress.history[-1].get("val")
        if last and best["balanced_accuracy"] - last["balanced_accuracy"] > last["error"]:
            self.method.network.load_state_dict(self.best_weights)
            return int(best["epoch"])
        return self.schedule.epochs

    def _require_finite(self, tensors: dict[str, Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise KdpipeError(
                f"The loss became NaN or infinite by step {self.progress.step}. Lower lr (now {self.schedule.lr:g}), "
                "or check the model's code."
            )

    def _save(self) -> None:
        weights = self.method.state_dict()
        self._require_finite(self.sums | weights)
        parts = {"weights": weights, "sums": self.sums, "best": self.best_weights}
        parts |= {f"optimizer{i}": checkpoint.optimizer_state(each) for i, each in enumerate(self.optimizers)}
        checkpoint.save(self.job.scratch, self.progress.step, parts, vars(self.progress))

    def _restore(self) -> None:
        if saved := checkpoint.load(self.job.scratch):
            parts, notes = saved
            self.method.load_state_dict(parts["weights"])
            self.sums = {name: total.to(self.machine.device) for name, total in parts.get("sums", {}).items()}
            self.best_weights, self.progress = parts.get("best", {}), _Progress(**notes)
            for i, optimizer in enumerate(self.optimizers):
                checkpoint.restore_optimizer(optimizer, parts.get(f"optimizer{i}", {}))
            print(f"resuming at step {self.progress.step} of {self.steps}")


def _set_training(method: nn.Module) -> None:
    """Training mode, except for frozen parts, whose batch-norm statistics must stay as they are."""
    method.train()
    for module in method.modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            module.eval()
