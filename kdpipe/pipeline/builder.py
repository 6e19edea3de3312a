"""Builds the stages of one command's runs as one graph, on its worker processes."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from kdpipe.errors import KdpipeError
from kdpipe.facts.training import Epoch
from kdpipe.files import Json, require_space
from kdpipe.pipeline import records
from kdpipe.pipeline.curves import Curves
from kdpipe.pipeline.display import Display
from kdpipe.pipeline.host import Host
from kdpipe.pipeline.request import Ranks, Request
from kdpipe.pipeline.resources import Resources
from kdpipe.pipeline.stage import AnyStage
from kdpipe.pipeline.store import Store
from kdpipe.record import from_json
from kdpipe.results import StageResult

if TYPE_CHECKING:
    from kdpipe.pipeline.scheduler import Scheduling


@dataclass
class Order:
    """What one run wants built."""

    run: str
    stages: list[AnyStage]
    """Each after those it needs, built or not."""
    files: dict[str, str]
    failed: bool = False


@dataclass
class Builder:
    """Without `hosts` it only looks."""

    store: Store
    hosts: list[Host]
    display: Display
    resources: Resources = field(default_factory=Resources)

    def __post_init__(self) -> None:
        self.stopping, self.curves = threading.Event(), Curves(self.resources.tensorboard)
        self.outcomes: dict[str, StageResult] = {}
        self.failures: dict[str, Exception] = {}
        self.doomed: set[str] = set()
        """Forced stages that are still to be discarded."""
        self.forced: set[str] = set()
        self._scheduling: Scheduling | None = None
        self._present: set[str] = set()
        self._orders: dict[str, list[Order]] = {}
        self._idle: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in reversed(range(len(self.hosts))):
            self._idle.put(slot)
        self._slots, self._named = 1, False

    @cached_property
    def earlier_runs(self) -> dict[str, Json]:
        return records.last_stages(self.store)

    def has(self, stage: AnyStage) -> bool:
        """A stage that was seen whole is not checked again."""
        if stage.id not in self._present and stage.id not in self.doomed and self.store.has(stage.id):
            self._present.add(stage.id)
        return stage.id in self._present

    def force(self, stage: AnyStage) -> None:
        if stage.id not in self.forced:
            self.forced.add(stage.id)
            self.doomed.add(stage.id)
            self._present.discard(stage.id)

    def build(self, orders: Sequence[Order], side_by_side: bool) -> None:
        """A failure ends every order that has the stage, and is left in `failures`."""
        for order in orders:
            order.failed = any(stage.id in self.failures for stage in order.stages)
        pending: dict[str, AnyStage] = {}
        self._orders = {}
        for order in (order for order in orders if not order.failed):
            for stage in (stage for stage in order.stages if not self.has(stage)):
                pending.setdefault(stage.id, stage)
                self._orders.setdefault(stage.id, []).append(order)
        if not pending:
            return
        # Also those that this command stops short of, which a later one would take for fresh.
        for doomed in sorted(self.doomed) if self.doomed.intersection(pending) else ():
            with self.store.lock(doomed):
                self.store.discard(doomed)
            self.doomed.remove(doomed)
        # Checkpoints go when a stage ends, so one run's needs stand for those of a whole sweep.
        unbegun = (
            [s for s in order.stages if s.id in pending and not self.store.partial(s.id).exists()] for order in orders
        )
        require_space(self.store.root, max(sum(stage.disk for stage in stages) for stages in unbegun))
        self._slots, self._named = len(self.hosts) if side_by_side else 1, len(orders) > 1
        from kdpipe.pipeline.scheduler import Scheduling  # a cached run need not import Luigi

        self._scheduling = self._scheduling or Scheduling(self, self.resources.scheduler, self.display.say)
        self._scheduling.build(list(pending.values()), self._slots)

    def is_wanted(self, stage: AnyStage) -> bool:
        return not all(order.failed for order in self._orders[stage.id])

    def run_of(self, stage: AnyStage) -> str:
        return self._orders[stage.id][0].run

    def interrupt(self) -> None:
        self.stopping.set()
        for host in self.hosts:
            host.interrupt()

    def execute(self, stage: AnyStage, tell: Callable[[str, float], None]) -> None:
        """`tell` is given the progress in words, and as a share."""
        order, slot, started = self._orders[stage.id][0], self._idle.get(), time.monotonic()
        resources, shared = self.resources, len(self._orders[stage.id]) > 1
        request = replace(Request.of(stage, self.store.root, order.files), slot=(slot % self._slots, self._slots))
        if stage.kind.parallel and resources.devices * resources.nodes > 1:
            request = replace(request, ranks=Ranks(resources.devices, resources.nodes, resources.master))
        cell = order.run.partition("/")[2] if self._named and not shared else ""
        outcome = StageResult(stage.name, "failed")
        try:
            with self.display.stage(stage.name, cell) as show:

                def listen(event: Json) -> None:
                    if event["event"] == "curves":
                        self.curves.write(order.run, stage, from_json(list[Epoch], event["history"]))
                    else:
                        tell(show(event), event["done"] / max(1, event["total"]))

                outcome.state = self.hosts[slot].run(request, listen, self.stopping)  # type: ignore[assignment]
            if not self.has(stage):
                raise KdpipeError(f"The store changed during the run, and the {stage.name} stage is missing.")
        except Exception as error:
            if not self.stopping.is_set():
                outcome.state, self.failures[stage.id] = "failed", error
                for each in self._orders[stage.id]:
                    each.failed = True
            raise
        finally:
            self._idle.put(slot)
            outcome.seconds = round(time.monotonic() - started, 2)
            if outcome.state != "failed" or stage.id in self.failures:
                self.outcomes[stage.id] = outcome
                self.display.finished(outcome, cell)
