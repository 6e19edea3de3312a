"""Uses finished runs: compares them, and classifies with their models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kdpipe.driver.outputs import Outputs
from kdpipe.errors import InputError
from kdpipe.files import Json, PathLike, absolute, read_json
from kdpipe.report import comparison
from kdpipe.specs.load import load

if TYPE_CHECKING:  # imported only when needed, since NumPy would add a third to a cached run
    from kdpipe.device.predict import Classifier


def compare(runs: Sequence[PathLike], out: PathLike | None = None) -> dict[str, Any]:
    """Each of `runs` is a spec, or a run's or a sweep's output folder. With `out`, a page, CSV and JSON go there."""
    found: dict[Path, Json] = {}
    for given in [runs] if isinstance(runs, str | os.PathLike) else runs:
        path = _output_folder(given)
        files = [*path.glob("results.json"), *sorted(path.glob("*/results.json"))]
        if _is_spec(absolute(given)):  # its folder may also hold cells that it no longer has
            files = [path / cell / "results.json" for cell in load(absolute(given)).cells]
        finished = {file: result for file in files if "variant" in (result := read_json(file)).get("details", {})}
        if not finished:
            raise InputError(f"There is no finished run at {path}.")
        found |= finished
    for file, result in found.items():  # the folders may have moved
        result["model"] = str(file.with_name("bundle" if result["status"] == "ok" else "rejected") / "student.onnx")
    compared = comparison.compare(list(found.values()))
    if out:
        Outputs(absolute(out)).write(comparison.files(compared, "Comparison"))
        compared["report"] = str(absolute(out) / comparison.PAGE)
    return compared


def _is_spec(path: Path) -> bool:
    return path.suffix.lower() == ".json" and path.name != "results.json" and not path.is_dir()


def _output_folder(given: PathLike) -> Path:
    path = absolute(given)
    if not _is_spec(path):
        return path.parent if path.name == "results.json" else path
    project = load(path)
    return project.base / "runs" / project.name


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


def predict(model: PathLike, images: PathLike | Sequence[PathLike]) -> list[Prediction]:
    """Classifies files and folders. See `open_model` for `model`."""
    from kdpipe.device.predict import find_images

    classifier, predictions = open_model(model), []
    for path in find_images([Path(each) for each in ([images] if isinstance(images, str | os.PathLike) else images)]):
        try:
            predictions.append(Prediction(path, *classifier.classify(path)))
        except Exception as error:  # Pillow's decoders raise many kinds
            raise InputError(f"{path}: {error}") from None
    return predictions
