"""The Python API. The command is a thin layer over it."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kdpipe.errors import InputError, KdpipeError, did_you_mean
from kdpipe.files import write_json
from kdpipe.pipeline import cleanup
from kdpipe.pipeline.display import Display
from kdpipe.pipeline.host import Host
from kdpipe.pipeline.runner import Run
from kdpipe.pipeline.stage import STAGE_NAMES
from kdpipe.pipeline.store import Store
from kdpipe.results import Result, Status
from kdpipe.specs.load import SpecSource, load
from kdpipe.specs.model import Spec

if TYPE_CHECKING:  # imported only when needed, since NumPy would add a third to a cached run
    from kdpipe.device.predict import Classifier

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None
_WORST_FIRST: tuple[Status, ...] = ("interrupted", "invalid", "failed", "gate_missed", "ok")


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


class Session:
    """Keeps the process that runs stages alive between calls, which saves importing torch each time."""

    def __init__(self, progress: bool = True) -> None:
        self._host, self._display = Host(), Display(quiet=not progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._host.close()

    def run(
        self,
        spec: SpecSource,
        *,
        store: PathLike | None = None,
        out: PathLike | None = None,
        overrides: Overrides = None,
        until: str | None = None,
        force: Sequence[str] = (),
    ) -> Result:
        """Builds what is missing. A failure is not raised: it is in the result's `status` and `error`."""
        return self._each(spec, store, out, overrides, Run.build, self._host, until, force)

    def plan(self, spec: SpecSource, *, store: PathLike | None = None, overrides: Overrides = None) -> Result:
        """Says what is cached, what would run and why. It builds the quick stages that settle the graph."""
        return self._each(spec, store, None, overrides, Run.plan, self._host)

    def status(self, spec: SpecSource, *, store: PathLike | None = None, overrides: Overrides = None) -> Result:
        """As `plan`, but builds nothing."""
        return self._each(spec, store, None, overrides, Run.plan, None)

    def _each(
        self,
        spec: SpecSource,
        store: PathLike | None,
        out: PathLike | None,
        overrides: Overrides,
        action: Callable[[Run], Result],
        host: Host | None,
        until: str | None = None,
        force: Sequence[str] = (),
    ) -> Result:
        force = [force] if isinstance(force, str) else force
        try:
            for name in filter(None, [until, *force]):
                if name not in STAGE_NAMES:
                    raise InputError(f'There is no stage "{name}".{did_you_mean(name, STAGE_NAMES)}')
            project = load(spec, overrides)
            opened = Store(_absolute(store or project.base / ".kdpipe"))
        except InputError as error:
            return Result("invalid", error=str(error))
        folder, results = _absolute(out or project.base / "runs" / project.name), []
        forced: set[str] = set()
        for cell, each in project.cells.items():
            name = f"{project.name}/{cell}" if cell else project.name
            if cell:
                self._display.say(name)
            results.append(action(Run(each, name, opened, folder / cell, host, self._display, until, force, forced)))
            if results[-1].status == "interrupted":
                break
        if "" in project.cells:
            return results[0]
        return Result(min((result.status for result in results), key=_WORST_FIRST.index), project.name, runs=results)

    def inspect(self, path: PathLike, overrides: Overrides = None) -> dict[str, Any]:
        """What kdpipe understands of a data source, or of a spec's. It leaves nothing behind."""
        source = _absolute(path)
        given: SpecSource = source if source.suffix.lower() == ".json" else {"data": {"path": source}}
        spec = next(iter(load(given, {**(overrides or {}), "data.skip_unreadable": True}).cells.values()))
        with tempfile.TemporaryDirectory() as folder:
            run = Run(spec, spec.name, Store(Path(folder)), Path(folder), self._host, self._display, until="data")
            result = run.plan()
            if result.status == "interrupted":
                raise KeyboardInterrupt
            if result.error:
                raise (InputError if result.status == "invalid" else KdpipeError)(result.error)
            facts = run.store.facts(run.graph.stages["data"].id)
        shown = ("classes", "counts", "images", "cut", "sizes", "unreadable", "leaks", "conflicts")
        return {"kind": run.graph.inputs.kind, **{key: facts[key] for key in shown}, "problems": result.notes}


def run(
    spec: SpecSource,
    *,
    store: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Overrides = None,
    until: str | None = None,
    force: Sequence[str] = (),
    progress: bool = True,
) -> Result:
    """`spec` is a file, or a mapping whose paths are relative to the current folder. See `Session.run`."""
    with Session(progress) as session:
        return session.run(spec, store=store, out=out, overrides=overrides, until=until, force=force)


def plan(spec: SpecSource, *, store: PathLike | None = None, overrides: Overrides = None) -> Result:
    with Session() as session:
        return session.plan(spec, store=store, overrides=overrides)


def status(spec: SpecSource, *, store: PathLike | None = None, overrides: Overrides = None) -> Result:
    return Session().status(spec, store=store, overrides=overrides)


def inspect(path: PathLike, overrides: Overrides = None) -> dict[str, Any]:
    with Session() as session:
        return session.inspect(path, overrides)


def init(folder: PathLike | None = None, spec: PathLike = "spec.json") -> Path:
    """Writes a spec for the images in `folder` or, without one, the quickstart with its sample data."""
    path, sample = _absolute(spec), Path(__file__).with_name("sample")
    schema, copy = path.with_name("kdpipe.schema.json"), path.with_name("fashion-mnist")
    if path.exists():
        raise InputError(f"{path} exists already. Choose another name with --spec.")
    if folder is None:
        content = json.loads((sample / "quickstart.json").read_bytes())
        path.parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists():
            shutil.copytree(sample / copy.name, copy)
    else:
        data = _absolute(folder)
        load({"data": {"path": data}})
        inside = data.is_relative_to(path.parent)
        content = {"data": {"path": (data.relative_to(path.parent) if inside else data).as_posix()}}
        path.parent.mkdir(parents=True, exist_ok=True)
    if not schema.exists():
        write_json(schema, Spec.model_json_schema())
    path.write_text(json.dumps({"$schema": f"./{schema.name}", **content}, indent=2) + "\n")
    return path


@dataclass(frozen=True)
class Prediction:
    path: Path
    label: str
    probability: float


def open_model(model: PathLike) -> "Classifier":
    """`model` is a spec, an output folder, a bundle or an ONNX file that kdpipe wrote."""
    from kdpipe.device.predict import Classifier

    path = _absolute(model)
    if path.suffix.lower() == ".json":
        project = load(path)
        path = project.base / "runs" / project.name
    file = next((p for p in (path, path / "student.onnx", path / "bundle" / "student.onnx") if p.is_file()), None)
    if file is None:
        raise InputError(f"There is no delivered model at {path}. Finish a run first, or name the .onnx file.")
    try:
        return Classifier(file)
    except Exception:  # onnxruntime's errors share no base class
        raise InputError(f"{file} is not a model that kdpipe exported.") from None


def predict(model: PathLike, images: Sequence[PathLike]) -> list[Prediction]:
    """Classifies files and folders. See `open_model` for `model`."""
    from kdpipe.device.predict import find_images

    classifier, predictions = open_model(model), []
    for path in find_images([Path(each) for each in ([images] if isinstance(images, str) else images)]):
        try:
            predictions.append(Prediction(path, *classifier.classify(path)))
        except Exception as error:  # Pillow's decoders raise many kinds
            raise InputError(f"{path}: {error}") from None
    return predictions


def gc(store: PathLike = ".kdpipe", *, delete: bool = False, unfinished: bool = False) -> list[cleanup.Garbage]:
    """What no run needs any more; with `delete`, also deletes it. `store` may be a spec, for the store beside it."""
    root = _absolute(store)
    root = root.with_name(".kdpipe") if root.suffix.lower() == ".json" and root.is_file() else root
    if not root.is_dir():
        raise InputError(f"There is no store at {root}.")
    return cleanup.collect(Store(root), delete, unfinished)
