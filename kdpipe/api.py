"""The Python API. The command is a thin layer over it."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kdpipe.errors import InputError, KdpipeError, did_you_mean
from kdpipe.files import Json, read_json, write_json
from kdpipe.pipeline import cleanup
from kdpipe.pipeline.builder import Builder
from kdpipe.pipeline.command import Command
from kdpipe.pipeline.display import Display
from kdpipe.pipeline.host import Host
from kdpipe.pipeline.outputs import Outputs
from kdpipe.pipeline.resources import Resources
from kdpipe.pipeline.stage import STAGE_NAMES, kind_of
from kdpipe.pipeline.store import Store
from kdpipe.report import comparison
from kdpipe.results import Result
from kdpipe.specs.load import SpecSource, load
from kdpipe.specs.model import Spec

if TYPE_CHECKING:  # imported only when needed, since NumPy would add a third to a cached run
    from kdpipe.device.predict import Classifier

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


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
                if kind_of(name) not in STAGE_NAMES:
                    raise InputError(f'There is no stage "{name}".{did_you_mean(name, STAGE_NAMES)}')
            curves = _absolute(tensorboard) if tensorboard else None
            resources = Resources(workers, scheduler, devices, nodes, master, curves)
            self._hosts += [Host() for _ in range(workers - len(self._hosts))]
            command = self._command(spec, store, overrides, self._hosts[:workers], resources)
        except InputError as error:
            return Result("invalid", error=str(error))
        return command.run(_absolute(out) if out else None, until, force)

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

    def _command(
        self, spec: SpecSource, store: PathLike | None, overrides: Overrides, hosts: list[Host], resources: Resources
    ) -> Command:
        project = load(spec, overrides)
        opened = Store(_absolute(store or project.base / ".kdpipe"))
        return Command(project, Builder(opened, hosts, self._display, resources))

    def inspect(self, path: PathLike, overrides: Overrides = None) -> dict[str, Any]:
        """What kdpipe understands of a data source, or of a spec's. It leaves nothing behind."""
        source = _absolute(path)
        given: SpecSource = source if source.suffix.lower() == ".json" else {"data": {"path": source}}
        overrides = {**(overrides or {}), "data.skip_unreadable": True, "sweep": None}
        with tempfile.TemporaryDirectory() as folder:
            command = self._command(given, folder, overrides, self._hosts[:1], Resources())
            if not ((data := command.project.cells[""].data).path or data.test):
                raise InputError("This spec names no images.")
            result, graph = command.plan(until="data"), command.runs[0].graph
        if result.status == "interrupted":
            raise KeyboardInterrupt
        if result.error:
            raise (InputError if result.status == "invalid" else KdpipeError)(result.error)
        shown = ("classes", "counts", "images", "cut", "sizes", "unreadable", "leaks", "conflicts")
        return {"kind": graph.inputs.kind, **{key: graph.facts["data"][key] for key in shown}, "problems": result.notes}


def run(spec: SpecSource, *, progress: bool = True, **options: Any) -> Result:
    """`spec` is a file, or a mapping whose paths are relative to the current folder. `Session.run` has the options."""
    with Session(progress) as session:
        return session.run(spec, **options)


def plan(spec: SpecSource, **options: Any) -> Result:
    with Session() as session:
        return session.plan(spec, **options)


def compare(runs: Sequence[PathLike], out: PathLike | None = None) -> dict[str, Any]:
    """Each of `runs` is a spec, or a run's or a sweep's output folder. With `out`, a page, CSV and JSON go there."""
    found: dict[Path, Json] = {}
    for given in [runs] if isinstance(runs, str | os.PathLike) else runs:
        path = _output_folder(given)
        files = [*path.glob("results.json"), *sorted(path.glob("*/results.json"))]
        if _is_spec(_absolute(given)):  # its folder may also hold cells that it no longer has
            files = [path / cell / "results.json" for cell in load(_absolute(given)).cells]
        finished = {file: result for file in files if "variant" in (result := read_json(file)).get("details", {})}
        if not finished:
            raise InputError(f"There is no finished run at {path}.")
        found |= finished
    for file, result in found.items():  # the folders may have moved
        result["model"] = str(file.with_name("bundle" if result["status"] == "ok" else "rejected") / "student.onnx")
    compared = comparison.compare(list(found.values()))
    if out:
        Outputs(_absolute(out)).write(comparison.files(compared, "Comparison"))
        compared["report"] = str(_absolute(out) / comparison.PAGE)
    return compared


def _is_spec(path: Path) -> bool:
    return path.suffix.lower() == ".json" and path.name != "results.json" and not path.is_dir()


def _output_folder(given: PathLike) -> Path:
    path = _absolute(given)
    if not _is_spec(path):
        return path.parent if path.name == "results.json" else path
    project = load(path)
    return project.base / "runs" / project.name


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

    path = _output_folder(model)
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
