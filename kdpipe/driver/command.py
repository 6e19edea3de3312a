"""One command on one spec: a single run, or a sweep's cells as one graph."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from kdpipe.driver.labelling import PAGE, Worksheet
from kdpipe.driver.outputs import Outputs
from kdpipe.driver.run import Planner, Run
from kdpipe.errors import InputError, KdpipeError
from kdpipe.pipeline import records
from kdpipe.pipeline.builder import Builder
from kdpipe.planning.files import Files, Memo
from kdpipe.planning.sources import Sources
from kdpipe.record import Built
from kdpipe.report import comparison
from kdpipe.results import Result, Status
from kdpipe.specs.load import Project
from kdpipe.stages import graph
from kdpipe.stages.guesses import PickFacts, PickInputs, PickSettings

_WORST_FIRST: tuple[Status, ...] = ("interrupted", "invalid", "failed", "gate_missed", "ok")


class Command:
    def __init__(self, project: Project, builder: Builder) -> None:
        self.project, self.builder, self.store = project, builder, builder.store
        self.out = project.base / "runs" / project.name
        self.runs: list[Run] = []
        self._recording = self._present = False
        self._writing = contextlib.ExitStack()

    def plan(self, until: str | None = None) -> Result:
        with self._open(until, ()):
            for run in self.runs:
                with run.guarded():
                    run.lay_out()
        result = self._result()
        if result.runs:
            pending = {s.id: s.estimate for run in result.runs for s in run.stages if s.state == "pending"}
            result.details = {"pending": len(pending), "estimate": sum(pending.values())}
        return result

    def run(self, out: Path | None, until: str | None, force: Sequence[str]) -> Result:
        self.out, self._recording = out or self.out, True
        with self._open(until, force):
            for run in self.runs:
                with run.guarded():
                    run.outputs.check()
                    if self.store.root.exists():
                        with contextlib.suppress(OSError):
                            self._start_writing()
                    run.lay_out()
            self._build([run for run in self.runs if run.wanted])
        result = self._result()
        if delivered := [run.to_json() for run in result.runs if run.model]:
            self._compare(result, delivered)
        return result

    def label(self, count: int) -> Result:
        spec, memo, self._recording = self.project.cells[""], Memo(), True
        if not (spec.data.path or spec.data.unlabeled) or spec.is_data_free:
            raise InputError("There is nothing to choose from. It takes images in data.unlabeled, and a teacher.")
        sheet = Worksheet(self.project.base, spec, Sources(spec, Files(self.store, memo)).labels_so_far())
        with self._open("picks", (), partial(graph.plan_picks, PickSettings(count, sheet.waiting))):
            with (run := self.runs[0]).guarded():
                run.lay_out()
            self._build([run] if run.wanted else [])
            with run.guarded():
                if run.wanted:
                    _write_picks(run, sheet)
        return run.result

    def _build(self, runs: list[Run]) -> None:
        problem: BaseException | None = None
        try:
            self.builder.build([run.order(run.wanted) for run in runs], side_by_side=True)
        except (KdpipeError, OSError, KeyboardInterrupt) as error:
            problem = error
        for run in runs:
            with run.guarded():
                run.take_stock(run.wanted)
                if isinstance(problem, KeyboardInterrupt):
                    continue
                if problem and not all(map(self.builder.has, run.wanted)):
                    raise problem
                if run.wanted[-1].name == "report":
                    run.deliver(self.project.choices.get(run.outputs.root.name, {}))
        if isinstance(problem, KeyboardInterrupt):
            raise problem

    @contextlib.contextmanager
    def _open(self, until: str | None, force: Sequence[str], planner: Planner = graph.plan) -> Iterator[None]:
        memo = Memo()
        for cell, spec in self.project.cells.items():
            name = f"{self.project.name}/{cell}" if cell else self.project.name
            files = Files(self.store, memo)
            self.runs.append(Run(spec, name, self.out / cell, self.builder, files, self._begin, until, force, planner))
        with self._writing:
            try:
                yield
            except KeyboardInterrupt:
                for run in (run for run in self.runs if not run.result.model):
                    run.result.status, run.result.error = "interrupted", None
            for run in self.runs:
                run.close()
                with contextlib.suppress(OSError):  # a read-only store can still serve a cached run
                    self._record(run, run.result.status)
            if self.builder.hosts and (self.store.root / "stages").is_dir():
                self.store.digests.save()

    def _start_writing(self) -> None:
        if not self._present:
            self.store.create()
            self._writing.enter_context(records.present(self.store))
            self._present = True

    def _begin(self, run: Run) -> None:
        self._start_writing()
        self._record(run, "running")

    def _record(self, run: Run, status: str) -> None:
        if self._recording and run.states:
            records.write(self.store, run.result.name, status, run.states)

    def _result(self) -> Result:
        results = [run.result for run in self.runs]
        if "" in self.project.cells:
            return results[0]
        status = min((result.status for result in results), key=_WORST_FIRST.index)
        notes = list(dict.fromkeys(note for run in self.runs for note in run.remarks.notes))
        return Result(status, self.project.name, notes=notes, runs=results)

    def _compare(self, result: Result, delivered: list[dict[str, object]]) -> None:
        result.details = comparison.compare(delivered, [run.name for run in result.runs if not run.model])
        try:
            result.notes += Outputs(self.out).write(comparison.files(result.details, result.name))
            result.report = self.out / comparison.PAGE
        except (KdpipeError, OSError) as error:
            result.ended_by(error)


def _write_picks(run: Run, sheet: Worksheet) -> None:
    stage = run.stages["picks"]
    assert isinstance(stage.settings, PickSettings) and stage.settings.source and isinstance(stage.inputs, PickInputs)
    picks = Built(stage.folder, PickFacts)
    if not picks.facts.picks:
        raise InputError("Every image has a label already.")
    run.result.details, notes = sheet.write(picks, stage.settings.source, stage.inputs.data.facts)
    run.result.notes += stage.inputs.guesses.facts.notes + notes
    run.result.report = sheet.folder / PAGE
