"""One run of one spec: plans the graph, builds what is missing, and delivers the outputs."""

import contextlib
import html
import json
import time
from collections.abc import Sequence
from pathlib import Path

from kdpipe.errors import InputError, KdpipeError, explain
from kdpipe.files import require_space
from kdpipe.pipeline import records
from kdpipe.pipeline.display import Display
from kdpipe.pipeline.graph import complete
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.host import Host
from kdpipe.pipeline.outputs import Outputs
from kdpipe.pipeline.stage import Stage
from kdpipe.pipeline.store import Store
from kdpipe.results import Result, StageResult
from kdpipe.specs.model import Spec


class _FarEnoughError(Exception):
    pass


class Run:
    """Without a `host` it only looks. With `until` it stops after that stage."""

    def __init__(
        self,
        spec: Spec,
        name: str,
        store: Store,
        out: Path,
        host: Host | None,
        display: Display,
        until: str | None = None,
        force: Sequence[str] = (),
        forced_already: set[str] | None = None,
    ) -> None:
        self.store, self.outputs, self.host, self.display = store, Outputs(out), host, display
        self.until, self.force = until, set(force)
        self._forced_already = set() if forced_already is None else forced_already  # by a sweep's earlier cells
        self.result = Result("ok", name)
        self.graph = Graph(spec, store, self._settle)
        self._before = records.last_stages(store, name)
        self._states: dict[Stage, StageResult] = {}
        self._forced: set[Stage] = set()
        self._recording = self._present = False
        self._writing = contextlib.ExitStack()

    def plan(self) -> Result:
        """Builds only the quick stages that the rest of the graph depends on."""
        return self._guarded(build=False)

    def build(self) -> Result:
        self._recording = True
        return self._guarded(build=True)

    def _guarded(self, build: bool) -> Result:
        result = self.result
        with self._writing:
            try:
                self._go(build)
            except _FarEnoughError:
                pass
            except (KdpipeError, OSError, MemoryError) as error:
                result.status, result.error = "invalid" if isinstance(error, InputError) else "failed", explain(error)
            except KeyboardInterrupt:
                result.status = "interrupted"
            result.stages = list(self._states.values())
            result.recipe, result.images = self.graph.recipe, self.graph.images
            result.details.setdefault("considered", self.graph.considered)
            result.notes = [*self.graph.notes, *result.notes]
            with contextlib.suppress(OSError):  # a read-only store can still serve a cached run
                self._record(result.status)
            if self.host and (self.store.root / "stages").is_dir():
                self.store.digests.save()
        return result

    def _go(self, build: bool) -> None:
        if build:
            self.outputs.check()
            if self.store.root.exists():
                with contextlib.suppress(OSError):
                    self._start_writing()
        stages = complete(self.graph)
        self._note(stages)
        if absent := ({self.until or "report"} | self.force) - {stage.name for stage in stages}:
            raise InputError(f"This spec has no {absent.pop()} stage. It has {', '.join(s.name for s in stages)}.")
        if build:
            last = next(stage for stage in stages if stage.name == (self.until or "report"))
            self._build([stage for stage in stages if stage is last or stage in last.ancestors or not self.until])
        if build and last.name == "report":
            self._deliver({stage.name: self.store.folder(stage.id) for stage in stages}, last)

    def _start_writing(self) -> None:
        if not self._present:
            self.store.create()
            self._writing.enter_context(records.present(self.store))
            self._present = True

    def _settle(self, stage: Stage) -> None:
        """The planner needs this stage's facts before it can go on."""
        self._note([stage])
        if self.host is None and self._states[stage].state == "pending":
            self.result.notes.append(f"The stages after {stage.name} are known once it has run.")
            raise _FarEnoughError
        self._build([stage])
        if stage.name == self.until:
            if stage.name == "budget":
                self._offer_candidates(stage)
            raise _FarEnoughError

    def _note(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if stage in self._states:
                continue
            if stage.name in self.force or self._forced.intersection(stage.needs.values()):
                self._forced.add(stage)
            if stage in self._forced and stage.id not in self._forced_already:
                self._forced_already.add(stage.id)
                self._states[stage] = StageResult(stage.name, "pending", 0, "forced", stage.seconds)
            elif self.store.has(stage.id):
                self._states[stage] = StageResult(stage.name, "cached")
            else:
                reason = records.why_pending(stage, self._before.get(stage.name), self.store)
                self._states[stage] = StageResult(stage.name, "pending", 0, reason, stage.seconds)

    def _build(self, stages: Sequence[Stage]) -> None:
        pending = [stage for stage in stages if self._states[stage].state == "pending"]
        if not pending:
            return
        self._start_writing()
        self._record("running")
        for stage in self._forced:
            if self._states[stage].state == "pending":
                with self.store.lock(stage.id):
                    self.store.discard(stage.id)
        require_space(self.store.root, sum(s.disk for s in pending if not self.store.partial(s.id).exists()))
        from kdpipe.pipeline import scheduler

        try:
            scheduler.build(pending, self)
        finally:
            for stage in pending:
                if self._states[stage].state == "pending" and self.is_done(stage):  # another run built it
                    self._states[stage].state = "cached"

    def _record(self, status: str) -> None:
        if self._recording and self._states:
            records.write(self.store, self.result.name, status, self._states)

    def is_done(self, stage: Stage) -> bool:
        return self.store.has(stage.id)

    def execute(self, stage: Stage) -> None:
        assert self.host
        state, started = self._states[stage], time.monotonic()
        request = {
            "store": str(self.store.root),
            "id": stage.id,
            "ingredients": stage.ingredients,
            "needs": {role: other.id for role, other in stage.needs.items()},
            "files": self.graph.inputs.files,
            "context": stage.context,
            "alone": stage.alone,
        }
        try:
            with self.display.stage(stage.name) as progress:
                state.state = self.host.run(request, progress)  # type: ignore[assignment]
        except KdpipeError:
            state.state = "failed"
            self.result.log = log if (log := self.store.log(stage.id)).exists() else None
            raise
        finally:
            state.seconds = round(time.monotonic() - started, 2)
        self.display.finished(state)

    def _offer_candidates(self, budget: Stage) -> None:
        """Lets the user time an automatic student's candidates on the device."""
        self.result.notes += self.outputs.write(_contents(self.store.folder(budget.id), "candidates/"), ("candidates",))
        self.result.notes.append(
            f"To time the candidates on the device, copy {self.outputs.root / 'candidates'} there."
        )

    def _deliver(self, folders: dict[str, Path], report: Stage) -> None:
        result, facts = self.result, self.store.facts(report.id)
        passed = all(gate["passed"] for gate in facts["gates"])
        folder = "bundle" if passed else "rejected"
        result.status = "ok" if passed else "gate_missed"
        result.accuracy, result.latency_ms = facts.pop("accuracy"), facts.pop("latency_ms")
        result.notes, result.details = facts.pop("notes"), facts
        result.model, result.report = self.outputs.root / folder / "student.onnx", self.outputs.root / "report.html"
        files = _contents(folders["bundle"], f"{folder}/") | _contents(folders["report"], "")
        # The run's name is in no key, so it goes into the page only now.
        files["report.html"] = files["report.html"].replace(b"<!--name-->", html.escape(result.name).encode())
        known = {"stages": [vars(state) for state in self._states.values()], "images": self.graph.images}
        known |= {"recipe": self.graph.recipe, "notes": [*self.graph.notes, *result.notes]}
        files["results.json"] = json.dumps(result.to_json() | known, indent=1).encode()
        result.notes += self.outputs.write(files, (folder, "rejected"))


def _contents(folder: Path, prefix: str) -> dict[str, bytes]:
    names = json.loads((folder / "manifest.json").read_bytes())["files"]
    return {prefix + name: (folder / name).read_bytes() for name in names if name != "facts.json"}
