"""One run of one spec: lays out its graph, follows what becomes of its stages, and delivers the outputs."""

import contextlib
import html
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kdpipe.driver.outputs import Outputs
from kdpipe.errors import InputError, KdpipeError
from kdpipe.facts.data import DataFacts
from kdpipe.facts.training import NetworkFacts
from kdpipe.files import Json, digest_of
from kdpipe.pipeline import records
from kdpipe.pipeline.builder import Builder, Order
from kdpipe.pipeline.stage import AnyStage, unnumbered
from kdpipe.planning.context import Remarks, Steps
from kdpipe.planning.files import Files
from kdpipe.results import Result, StageResult
from kdpipe.specs.model import Spec
from kdpipe.stages import graph
from kdpipe.stages.budget import BUDGET
from kdpipe.stages.data import DataSettings

Planner = Callable[[Spec, Files, int], Steps[None]]


class Run:
    """With `until` it stops after that stage. `begin` is called before anything is written to the store."""

    def __init__(
        self,
        spec: Spec,
        name: str,
        out: Path,
        builder: Builder,
        files: Files,
        begin: Callable[["Run"], None],
        until: str | None,
        force: Sequence[str],
        planner: Planner = graph.plan,
    ) -> None:
        self.spec, self.planner = spec, planner
        self.outputs = Outputs(out)
        self.builder = builder
        self.store = builder.store
        self.files = files
        self.until, self.force, self.result, self._begin = until, set(force), Result("ok", name), begin
        self.stages: dict[str, AnyStage] = {}
        self.remarks = Remarks()
        self.wanted: list[AnyStage] = []
        """Empty if the layout failed, or went far enough already."""
        self.states: dict[AnyStage, StageResult] = {}
        self._forced: set[AnyStage] = set()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An error ends this run only."""
        try:
            yield
        except (KdpipeError, OSError, MemoryError) as error:
            self.result.ended_by(error)
            self.wanted = []

    def lay_out(self) -> None:
        """Builds only the quick stages, which the rest of the graph depends on."""
        resources = self.builder.resources
        steps = self.planner(self.spec, self.files, resources.devices * resources.nodes)
        for step in steps:
            if isinstance(step, Remarks):
                self.remarks += step
                continue
            self.stages[step.name] = step
            if step.kind.quick and not self._settle(step):
                self.result.notes.append(f"The stages after {step.name} are known once it has run.")
                return
            if step.kind.quick and step.name == self.until:
                if step.kind is BUDGET:
                    self._offer_candidates(step)
                elif isinstance(found := next(steps), Remarks):
                    self.remarks += found
                return
        self._note(stages := list(self.stages.values()))
        if absent := ({self.until or "report"} | self.force) - self.stages.keys():
            raise InputError(f"This spec has no {absent.pop()} stage. It has {', '.join(self.stages)}.")
        last = self.stages[self.until or "report"]
        self.wanted = [stage for stage in stages if not self.until or stage is last or stage in last.ancestors]

    def order(self, stages: list[AnyStage]) -> Order:
        if any(self.states[stage].state == "pending" for stage in stages):
            self._begin(self)
        return Order(self.result.name, stages, self.files.paths)

    def _settle(self, stage: AnyStage) -> bool:
        """Whether the stage is there now. A command that only looks cannot build it."""
        self._note([stage])
        if self.states[stage].state == "pending" and self.builder.hosts:
            self.builder.build([self.order([stage])], side_by_side=False)
            self.take_stock([stage])
        return self.states[stage].state != "pending"

    def _note(self, stages: Sequence[AnyStage]) -> None:
        for stage in (stage for stage in stages if stage not in self.states):
            asked = stage.name in self.force or unnumbered(stage.name) in self.force
            if asked or not self._forced.isdisjoint(stage.needs.values()):
                self._forced.add(stage)
                self.builder.force(stage)
            if self.builder.has(stage):
                self.states[stage] = StageResult(stage.name, "cached", id=stage.id)
                continue
            before = self.builder.earlier_runs.get(self.result.name, {}).get(stage.name)
            reason = "forced" if stage.id in self.builder.doomed else records.why_pending(stage, before, self.store)
            self.states[stage] = StageResult(stage.name, "pending", 0, reason, stage.seconds, stage.id)

    def take_stock(self, stages: Sequence[AnyStage]) -> None:
        """After a build. A stage that several runs share counts as built by the first, and cached for the others."""
        failures = self.builder.failures
        for stage in stages:
            state = self.states[stage]
            if outcome := self.builder.outcomes.pop(stage.id, None):
                state.state, state.seconds = outcome.state, outcome.seconds
            elif state.state == "pending" and (stage.id in failures or self.builder.has(stage)):
                state.state = "failed" if stage.id in failures else "cached"
            if self.builder.curves.folder and self.builder.has(stage) and isinstance(stage.facts, NetworkFacts):
                self.builder.curves.write(self.result.name, stage, stage.facts.history)
        if failed := next((stage for stage in stages if stage.id in failures), None):
            self.result.log = log if (log := self.store.log(failed.id)).exists() else None
            raise failures[failed.id]

    def close(self) -> None:
        result = self.result
        result.stages = list(self.states.values())
        result.recipe = self.remarks.recipe
        result.images = self.remarks.images
        result.details.setdefault("considered", self.remarks.considered)
        result.notes = [*self.remarks.notes, *result.notes]

    def _offer_candidates(self, budget: AnyStage) -> None:
        """Lets the user time an automatic student's candidates on the device."""
        self.result.notes += self.outputs.write(_contents(budget.folder, "candidates/"), ("candidates",))
        self.result.notes.append(
            f"To time the candidates on the device, copy {self.outputs.root / 'candidates'} there."
        )

    def deliver(self, choice: Json) -> None:
        """`choice` holds the values that a sweep gave this run."""
        result, stages = self.result, self.stages
        facts: Json = self.store.facts(stages["report"].id) | {"variant": self._variant(choice)}
        passed = all(gate["passed"] for gate in facts["gates"])
        folder = "bundle" if passed else "rejected"
        result.status = "ok" if passed else "gate_missed"
        result.accuracy, result.latency_ms = facts.pop("accuracy"), facts.pop("latency_ms")
        result.notes, result.details = facts.pop("notes"), facts
        result.model, result.report = self.outputs.root / folder / "student.onnx", self.outputs.root / "report.html"
        files = _contents(stages["bundle"].folder, f"{folder}/")
        files |= _contents(stages["report"].folder, "")
        # The run's name is in no key, so it goes into the page only now.
        files["report.html"] = files["report.html"].replace(b"<!--name-->", html.escape(result.name).encode())
        known = {"stages": [vars(state) for state in self.states.values()], "images": self.remarks.images}
        known |= {"recipe": self.remarks.recipe, "notes": [*self.remarks.notes, *result.notes]}
        files["results.json"] = json.dumps(result.to_json() | known, indent=1).encode()
        result.notes += self.outputs.write(files, (folder, "rejected"))

    def _variant(self, choice: Json) -> Json:
        """For comparing runs: those with the same `settings` differ by their seed alone."""
        spec, data = self.spec, self.stages["data"].settings if "data" in self.stages else None
        images = (
            {"images": data.images, "labels or splits": data.labels, "shares": data.shares}
            if isinstance(data, DataSettings)
            else None
        )
        dealt = self.stages["folds"].facts if "folds" in self.stages else None
        if images and isinstance(dealt, DataFacts) and dealt.folds:
            images["folds"] = dict.fromkeys(dealt.crossed, dealt.folds)
        stated = spec.model_dump(exclude={"name", "seed", "schema_file"}, warnings=False)
        settings = digest_of([stated, spec.method, spec.leaves_method_open, images, sorted(self.files.paths)])
        return {"settings": settings[:24], "data": digest_of(images)[:24], "seed": spec.seed, "choice": choice}


def _contents(folder: Path, prefix: str) -> dict[str, bytes]:
    names = json.loads((folder / "manifest.json").read_bytes())["files"]
    return {prefix + name: (folder / name).read_bytes() for name in names if name != "facts.json"}
