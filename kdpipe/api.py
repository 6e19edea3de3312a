"""Runs, plans and inspects specs. The command is a thin layer over this, `finished` and `starter`."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Self

from kdpipe import limits
from kdpipe.driver.command import Command
from kdpipe.errors import InputError, KdpipeError, did_you_mean
from kdpipe.facts.data import DataFacts
from kdpipe.files import PathLike, absolute
from kdpipe.pipeline import cleanup
from kdpipe.pipeline.builder import Builder
from kdpipe.pipeline.display import Display
from kdpipe.pipeline.host import Host
from kdpipe.pipeline.resources import Resources
from kdpipe.pipeline.stage import STAGE_NAMES, unnumbered
from kdpipe.pipeline.store import Store
from kdpipe.record import to_json
from kdpipe.results import Result
from kdpipe.specs.load import SpecSource, load

Overrides = Mapping[str, Any] | None


class Session:
    """Keeps the processes that run stages alive between calls, which saves importing torch each time."""

    def __init__(self, progress: bool = True) -> None:
        self._hosts, self._display = [Host()], Display(quiet=not progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for host in self._hosts:
            host.close()

    def run(
        self,
        spec: SpecSource,
        *,
        store: PathLike | None = None,
        out: PathLike | None = None,
        overrides: Overrides = None,
        until: str | None = None,
        force: Sequence[str] = (),
        workers: int = 1,
        scheduler: str | None = None,
        devices: int = 1,
        nodes: int = 1,
        master: str | None = None,
        tensorboard: PathLike | None = None,
    ) -> Result:
        """Builds what is missing. A failure is not raised: it is in the result's `status` and `error`."""
        force = [force] if isinstance(force, str) else force
        try:
            for name in filter(None, [until, *force]):
                if unnumbered(name) not in STAGE_NAMES:
                    raise InputError(f'There is no stage "{name}".{did_you_mean(name, STAGE_NAMES)}')
            curves = absolute(tensorboard) if tensorboard else None
            resources = Resources(workers, scheduler, devices, nodes, master, curves)
            self._hosts += [Host() for _ in range(workers - len(self._hosts))]
            command = self._command(spec, store, overrides, self._hosts[:workers], resources)
        except InputError as error:
            return Result("invalid", error=str(error))
        return command.run(absolute(out) if out else None, until, force)

    def plan(
        self, spec: SpecSource, *, store: PathLike | None = None, overrides: Overrides = None, devices: int = 1
    ) -> Result:
        """Says what is cached, what would run and why. It builds the quick stages that settle the graph."""
        try:
            return self._command(spec, store, overrides, self._hosts[:1], Resources(devices=devices)).plan()
        except InputError as error:
            return Result("invalid", error=str(error))

    def status(self, spec: SpecSource, *, store: PathLike | None = None, overrides: Overrides = None) -> Result:
        """As `plan`, but builds nothing."""
        try:
            return self._command(spec, store, overrides, [], Resources()).plan()
        except InputError as error:
            return Result("invalid", error=str(error))

    def label(
        self, spec: SpecSource, count: int, *, store: PathLike | None = None, overrides: Overrides = None
    ) -> Result:
        """Picks the unlabelled images most worth a label, and writes to-label.csv and to-label.html beside the spec."""
        try:
            if not 1 <= count <= limits.PICKS:
                raise InputError(f"count must be from 1 to {limits.PICKS:,}.")
            overrides = {**(overrides or {}), "sweep": None}
            return self._command(spec, store, overrides, self._hosts[:1], Resources()).label(count)
        except InputError as error:
            return Result("invalid", error=str(error))

    def _command(
        self, spec: SpecSource, store: PathLike | None, overrides: Overrides, hosts: list[Host], resources: Resources
    ) -> Command:
        project = load(spec, overrides)
        opened = Store(absolute(store or project.base / ".kdpipe"))
        return Command(project, Builder(opened, hosts, self._display, resources))

    def inspect(self, path: PathLike, overrides: Overrides = None) -> dict[str, Any]:
        """What kdpipe understands of a data source, or of a spec's. It leaves nothing behind."""
        source = absolute(path)
        given: SpecSource = source if source.suffix.lower() == ".json" else {"data": {"path": source}}
        overrides = {**(overrides or {}), "data.skip_unreadable": True, "sweep": None}
        with tempfile.TemporaryDirectory() as folder:
            command = self._command(given, folder, overrides, self._hosts[:1], Resources())
            if not ((data := command.project.cells[""].data).path or data.test or data.unlabeled):
                raise InputError("This spec names no images.")
            result, run = command.plan(until="data"), command.runs[0]
            if result.status == "interrupted":
                raise KeyboardInterrupt
            if result.error:
                raise (InputError if result.status == "invalid" else KdpipeError)(result.error)
            facts, listed = run.stages["data"].facts, run.remarks.listed
        assert listed and isinstance(facts, DataFacts)
        shown = ("classes", "counts", "images", "cut", "sizes", "pixel_range", "unreadable", "leaks", "conflicts")
        accounts = {"unlabeled": listed.unlabeled_names + facts.unlabeled, "left_out": listed.left_out}
        return {
            "kind": listed.kind,
            "pool": facts.pool,
            **{key: to_json(getattr(facts, key)) for key in shown},
            **accounts,
            "problems": result.notes,
        }


def run(spec: SpecSource, *, progress: bool = True, **options: Any) -> Result:
    """`spec` is a file, or a mapping whose paths are relative to the current folder. `Session.run` has the options."""
    with Session(progress) as session:
        return session.run(spec, **options)


def plan(spec: SpecSource, **options: Any) -> Result:
    with Session() as session:
        return session.plan(spec, **options)


def label(spec: SpecSource, count: int, *, progress: bool = True, **options: Any) -> Result:
    with Session(progress) as session:
        return session.label(spec, count, **options)


def status(spec: SpecSource, *, store: PathLike | None = None, overrides: Overrides = None) -> Result:
    return Session().status(spec, store=store, overrides=overrides)


def inspect(path: PathLike, overrides: Overrides = None) -> dict[str, Any]:
    with Session() as session:
        return session.inspect(path, overrides)


def gc(store: PathLike = ".kdpipe", *, delete: bool = False, unfinished: bool = False) -> list[cleanup.Garbage]:
    """What no run needs any more; with `delete`, also deletes it. `store` may be a spec, for the store beside it."""
    root = absolute(store)
    root = root.with_name(".kdpipe") if root.suffix.lower() == ".json" and root.is_file() else root
    if not root.is_dir():
        raise InputError(f"There is no store at {root}.")
    return cleanup.collect(Store(root), delete, unfinished)
