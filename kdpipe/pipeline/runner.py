"""One run of one spec: lays out its graph, follows what becomes of its stages, and delivers the outputs."""

import contextlib
import html
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kdpipe.data import notes
from kdpipe.errors import InputError, KdpipeError
from kdpipe.files import Json, digest_of
from kdpipe.pipeline import records
from kdpipe.pipeline.builder import Builder, Order
from kdpipe.pipeline.graph import complete
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.outputs import Outputs
from kdpipe.pipeline.stage import Stage
from kdpipe.results import Result, StageResult
from kdpipe.specs.model import Spec


class _FarEnoughError(Exception):
    pass


class Run:
    """With `until` it stops after that stage. `begin` is called before anything is written to the store."""

    def __init__(
        self,
        spec: Spec,
        name: str,
        out: Path,
        builder: Builder,
        begin: Callable[["Run"], None],
        until: str | None,
        force: Sequence[str],
    ) -> None:
        self.outputs, self.builder, self.store, self._begin = Outputs(out), builder, builder.store, begin
        self.until, self.force, self.result = until, set(force), Result("ok", name)
        devices = builder.resources.devices * builder.resources.nodes
        self.graph = Graph(spec, self.store, self._settle, builder.memo, devices)
        self.wanted: list[Stage] = []
        """Empty if the layout failed, or went far enough already."""
        self.states: dict[Stage, StageResult] = {}
        self._forced: set[Stage] = set()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An error ends this run only."""
        try:
            yield
        except _FarEnoughError:
            pass
        except (KdpipeError, OSError, MemoryError) as error:
            self.result.ended_by(error)
            self.wanted = []

    def lay_out(self) -> None:
        """Builds only the quick stages that the rest of the graph depends on."""
        stages = complete(self.graph)
        self._note(stages)
        names = {stage.name for stage in stages}
        if absent := ({self.until or "report"} | self.force) - names:
            raise InputError(f"This spec has no {absent.pop()} stage. It has {', '.join(s.name for s in stages)}.")
        last = self.graph.stages[self.until or "report"]
        self.wanted = [stage for stage in stages if not self.until or stage is last or stage in last.ancestors]

    def order(self, stages: list[Stage]) -> Order:
        if any(self.states[stage].state == "pending" for stage in stages):
            self._begin(self)
        return Order(self.result.name, stages, self.graph.inputs.files)

    def _settle(self, stage: Stage) -> None:
        """The planner needs this stage's facts before it can go on."""
        self._note([stage])
        if self.states[stage].state == "pending":
            if not self.builder.hosts:
                self.result.notes.append(f"The stages after {stage.name} are known once it has run.")
                raise _FarEnoughError
            self.builder.build([self.order([stage])], side_by_side=False)
            self.take_stock([stage])
        if stage.name == self.until:
            self.graph.facts[stage.name] = self.store.facts(stage.id)
            if stage.name == "budget":
                self._offer_candidates(stage)
            if stage.name == "data":
                self.result.notes += notes.problems(self.graph.facts["data"])
            raise _FarEnoughError

    def _note(self, stages: Sequence[Stage]) -> None:
        for stage in (stage for stage in stages if stage not in self.states):
            asked = stage.name in self.force or stage.kind in self.force
            if asked or not self._forced.isdisjoint(stage.needs.values()):
                self._forced.add(stage)
                self.builder.force(stage)
            if self.builder.has(stage):
                self.states[stage] = StageResult(stage.name, "cached", id=stage.id)
                continue
            before = self.builder.earlier_runs.get(self.result.name, {}).get(stage.name)
            reason = "forced" if stage.id in self.builder.doomed else records.why_pending(stage, before, self.store)
            self.states[stage] = StageResult(stage.name, "pending", 0, reason, stage.seconds, stage.id)

    def take_stock(self, stages: Sequence[Stage]) -> None:
        """After a build. A stage that several runs share counts as built by the first, and cached for the others."""
        failures = self.builder.failures
        for stage in stages:
            state = self.states[stage]
            if outcome := self.builder.outcomes.pop(stage.id, None):
                state.state, state.seconds = outcome.state, outcome.seconds
            elif state.state == "pending" and (stage.id in failures or self.builder.has(stage)):
                state.state = "failed" if stage.id in failures else "cached"
            if self.builder.curves.folder and self.builder.has(stage):
                self.builder.curves.write(self.result.name, stage, self.store.facts(stage.id).get("history", []))
        if failed := next((stage for stage in stages if stage.id in failures), None):
            self.result.log = log if (log := self.store.log(failed.id)).exists() else None
            raise failures[failed.id]

    def close(self) -> None:
        result = self.result
        result.stages, result.recipe, result.images = list(self.states.values()), self.graph.recipe, self.graph.images
        result.details.setdefault("considered", self.graph.considered)
        result.notes = [*self.graph.notes, *result.notes]

    def _offer_candidates(self, budget: Stage) -> None:
        """Lets the user time an automatic student's candidates on the device."""
        self.result.notes += self.outputs.write(_contents(self.store.folder(budget.id), "candidates/"), ("candidates",))
        self.result.notes.append(
            f"To time the candidates on the device, copy {self.outputs.root / 'candidates'} there."
        )

    def deliver(self, choice: Json) -> None:
        """`choice` holds the values that a sweep gave this run."""
        result, stages = self.result, self.graph.stages
        facts: Json = self.store.facts(stages["report"].id) | {"variant": self._variant(choice)}
        passed = all(gate["passed"] for gate in facts["gates"])
        folder = "bundle" if passed else "rejected"
        result.status = "ok" if passed else "gate_missed"
        result.accuracy, result.latency_ms = facts.pop("accuracy"), facts.pop("latency_ms")
        result.notes, result.details = facts.pop("notes"), facts
        result.model, result.report = self.outputs.root / folder / "student.onnx", self.outputs.root / "report.html"
        files = _contents(self.store.folder(stages["bundle"].id), f"{folder}/")
        files |= _contents(self.store.folder(stages["report"].id), "")
        # The run's name is in no key, so it goes into the page only now.
        files["report.html"] = files["report.html"].replace(b"<!--name-->", html.escape(result.name).encode())
        known = {"stages": [vars(state) for state in self.states.values()], "images": self.graph.images}
        known |= {"recipe": self.graph.recipe, "notes": [*self.graph.notes, *result.notes]}
        files["results.json"] = json.dumps(result.to_json() | known, indent=1).encode()
        result.notes += self.outputs.write(files, (folder, "rejected"))

    def _variant(self, choice: Json) -> Json:
        """For comparing runs: those with the same `settings` differ by their seed alone."""
        spec, data = self.graph.spec, self.graph.stages.get("data")
        images = data and {key: data.settings[key] for key in ("images", "labels or splits", "shares")}
        stated = spec.model_dump(exclude={"name", "seed", "schema_file"}, warnings=False)
        settings = digest_of([stated, spec.method, images, sorted(self.graph.inputs.files)])
        return {"settings": settings[:24], "data": digest_of(images)[:24], "seed": spec.seed, "choice": choice}


def _contents(folder: Path, prefix: str) -> dict[str, bytes]:
    names = json.loads((folder / "manifest.json").read_bytes())["files"]
    return {prefix + name: (folder / name).read_bytes() for name in names if name != "facts.json"}
