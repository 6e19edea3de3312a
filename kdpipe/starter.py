"""Writes a first spec."""

import json
import shutil
from pathlib import Path

from kdpipe.errors import InputError
from kdpipe.files import PathLike, absolute, write_json
from kdpipe.specs.load import load
from kdpipe.specs.model import Spec


def init(folder: PathLike | None = None, spec: PathLike = "spec.json") -> Path:
    """Writes a spec for the images in `folder` or, without one, the quickstart with its sample data."""
    path, sample = absolute(spec), Path(__file__).with_name("sample")
    schema, copy = path.with_name("kdpipe.schema.json"), path.with_name("fashion-mnist")
    if path.exists():
        raise InputError(f"{path} exists already. Choose another name with --spec.")
    if folder is None:
        content = json.loads((sample / "quickstart.json").read_bytes())
        path.parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists():
            shutil.copytree(sample / copy.name, copy)
    else:
        data = absolute(folder)
        load({"data": {"path": data}})
        inside = data.is_relative_to(path.parent)
        content = {"data": {"path": (data.relative_to(path.parent) if inside else data).as_posix()}}
        path.parent.mkdir(parents=True, exist_ok=True)
    if not schema.exists():
        write_json(schema, Spec.model_json_schema())
    path.write_text(json.dumps({"$schema": f"./{schema.name}", **content}, indent=2) + "\n")
    return path
