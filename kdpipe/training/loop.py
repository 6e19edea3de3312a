"""The one training loop: batches, schedule, validation, checkpoints and progress."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from kdpipe.data.feed import Source
from kdpipe.errors import KdpipeError
from kdpipe.facts.training import Epoch, NetworkFacts, Schedule, Scores, Validation
from kdpipe.job import Job
from kdpipe.methods.base import Method
from kdpipe.models.build import seed_everything
from kdpipe.models.network import Network
from kdpipe.models.weights import State
from kdpipe.record import Nothing, from_json, to_json
from kdpipe.training import checkpoint
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import rate
from kdpipe.training.replay import Replay
from kdpipe.training.step import Step
from kdpipe.unofficial import foreach

Validate = Callable[[Network], Scores]

_MOST_VALIDATIONS = 12
_STEPS_BETWEEN_CHECKS = 50  # reading a loss makes a GPU wait


@dataclass
class _Progress:
    step: int = 0
    history: list[Epoch] = field(default_factory=list)
    best: Validation | Nothing = field(default_factory=Nothing)
    seconds: float = 0.0
    """Spent on this epoch's steps so far."""


class Trainer:
    def __init__(
        self,
        method: Method,
        source: Source,
        schedule: Schedule,
        machine: Machine,
        job: Job,
        has_user_code: bool = False,
    ) -> None:
        self.method, self.source, self.schedule, self.machine, self.job = method, source, schedule, machine, job
        self.step = Step(machine.place(method), schedule, machine, job.team)
        # A user's code may make choices in Python, which a recording would freeze.
        replays = machine.device.type == "cuda" and job.team.size == 1 and not has_user_code
        self._take_step = Replay(self.step) if replays and not os.environ.get("KDPIPE_NO_CUDA_GRAPHS") else self.step
        self.steps = schedule.epochs * source.steps
        self.progress = _Progress()
        self.sums: State = {}
        self.best_weights: State = {}
        self.mean_weights: State = {}

    def run(self, validate: Validate | None = None) -> NetworkFacts:
        """Trains to the end, from the last checkpoint if there is one, and leaves the chosen weights in place."""
        self._restore()
        resumed_at = self.progress.step
        set_training(self.method)
        while self.progress.step < self.steps:
            epoch, step = divmod(self.progress.step, self.source.steps)
            started = time.perf_counter()
            self._step(epoch, step)
            self.progress.step += 1
            self._average()
            if self.progress.step % _STEPS_BETWEEN_CHECKS == 0 or step + 1 == self.source.steps:
                self._require_finite(self.sums)
            self.progress.seconds += time.perf_counter() - started
            if step + 1 == self.source.steps:
                self._end_epoch(epoch + 1, validate)
            self.job.progress(f"epoch {epoch + 1}/{self.schedule.epochs}", self.progress.step, self.steps)
            self.job.save_if_due(self._save)
        self._require_finite(self.method.state_dict())
        kept = self._choose()
        self.method.eval().finish()
        return NetworkFacts(
            blueprint=self.method.network.blueprint,
            history=self.progress.history,
            resumed_at_step=resumed_at,
            kept_epoch=kept.epoch if kept else self.schedule.epochs,
            val=kept,
        )

    def _step(self, epoch: int, step: int) -> None:
        # Dropout is addressed like everything else, so a checkpoint needs no generator state. The CPU's reads 32 bits.
        address = self.progress.step * self.job.team.size + self.job.team.rank
        seed_everything(((self.schedule.seed + 1) * 0x9E3779B1 + address) % 2**63, self.machine.device.type)
        progress = torch.full((), self.progress.step / self.steps, device=self.machine.device)
        losses = self._take_step(self.source.batch(epoch, step), progress, rate(self.progress.step, self.steps))
        for name, loss in losses.items():
            self.sums[name] = self.sums.get(name, 0) + loss

    def _average(self) -> None:
        count = self.progress.step - round(self.steps * (1 - (self.schedule.average or 0)))
        if count < 1:
            return
        weights = {key: value for key, value in self.method.state_dict().items() if value.is_floating_point()}
        self.mean_weights = self.mean_weights or {key: value.clone() for key, value in weights.items()}
        foreach("lerp_")([self.mean_weights[key] for key in weights], list(weights.values()), 1 / count)
        if self.progress.step == self.steps:
            self.method.load_state_dict(self.mean_weights, strict=False)

    def _end_epoch(self, epoch: int, validate: Validate | None) -> None:
        losses = {name: float(total) / self.source.steps for name, total in sorted(self.sums.items())}
        val, best = None, self.progress.best
        if validate and (self.schedule.epochs - epoch) % -(-self.schedule.epochs // _MOST_VALIDATIONS) == 0:
            candidates = self.method.eval().candidates()
            with self.machine.autocast():
                scores = self.job.team.share(
                    lambda: [Validation(**vars(validate(each)), candidate=n) for n, each in enumerate(candidates)]
                )
            set_training(self.method)
            val = max(scores, key=lambda score: score.balanced_accuracy)
            if isinstance(best, Nothing) or val.balanced_accuracy > best.balanced_accuracy:
                self.progress.best = replace(val, epoch=epoch)
                self.best_weights = {
                    key: value.clone() for key, value in candidates[val.candidate].state_dict().items()
                }
        self.progress.history.append(Epoch(epoch, losses, self.progress.seconds, val))
        print(to_json(self.progress.history[-1]))
        self.job.curves(self.progress.history)
        self.progress.seconds, self.sums = 0.0, {}

    def _choose(self) -> Validation | None:
        """The last epoch, unless an earlier one is better on validation by more than noise."""
        best, last = self.progress.best, self.progress.history[-1].val
        if not last or isinstance(best, Nothing):
            return None
        is_earlier = best.balanced_accuracy - last.balanced_accuracy > self.schedule.least_lead * last.error
        kept = best if is_earlier else replace(last, epoch=self.schedule.epochs)
        self.method.network = self.method.candidates()[kept.candidate]
        if is_earlier:
            self.method.network.load_state_dict(self.best_weights)
        return kept

    def _require_finite(self, tensors: dict[str, Tensor]) -> None:
        if tensors and not torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).all():
            raise KdpipeError(
                f"The loss became NaN or infinite by step {self.progress.step}. Lower lr (now {self.schedule.lr:g}), "
                "or check the model's code."
            )

    def _save(self) -> None:
        weights = self.method.state_dict()
        self._require_finite(self.sums | weights)
        parts = {"weights": weights, "sums": self.sums, "best": self.best_weights, "mean": self.mean_weights}
        parts |= {f"optimizer{i}": checkpoint.optimizer_state(each) for i, each in enumerate(self.step.optimizers)}
        checkpoint.save(self.job.scratch, self.progress.step, parts, to_json(vars(self.progress)))

    def _restore(self) -> None:
        if saved := self.job.team.share(lambda: checkpoint.load(self.job.scratch)):
            parts, notes = saved
            self.method.load_state_dict(parts["weights"])
            self.sums, self.mean_weights = (
                {key: value.to(self.machine.device) for key, value in parts.get(name, {}).items()}
                for name in ("sums", "mean")
            )
            self.best_weights, self.progress = parts.get("best", {}), from_json(_Progress, notes)
            for i, optimizer in enumerate(self.step.optimizers):
                checkpoint.restore_optimizer(optimizer, parts.get(f"optimizer{i}", {}))
            print(f"resuming at step {self.progress.step} of {self.steps}")


def set_training(method: nn.Module) -> None:
    """Training mode, except for frozen parts, whose batch-norm statistics must stay as they are."""
    method.train()
    for module in method.modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            module.eval()
