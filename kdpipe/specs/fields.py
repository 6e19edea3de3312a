"""The kinds of value that a spec holds: paths, names, sizes and counts, each with its own message."""

import ast
import contextlib
import inspect
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WrapValidator,
)

from kdpipe import limits
from kdpipe.errors import did_you_mean
from kdpipe.specs.catalog import HF, HUB, USER_CODE, builtin, model_kind

# A bundle's float file teaches better than its int8 one.
_MODEL_FILES = ("config.json", "student.float.onnx", "student.onnx", "bundle/student.float.onnx", "bundle/student.onnx")


def _describe_fields(schema: dict[str, Any], block: type[BaseModel]) -> None:
    """From the docstring under each. pydantic's own way would parse the source at every start."""
    for owner in (each for each in block.__mro__ if each.__module__.startswith("kdpipe")):
        with contextlib.suppress(OSError):  # a class that was made at run time
            body = ast.parse(inspect.getsource(owner)).body[0].body  # type: ignore[attr-defined]
            for field, below in itertools.pairwise(body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    name = ast.unparse(field.target)
                    described = schema["properties"][block.model_fields[name].alias or name]
                    described.setdefault("description", ast.literal_eval(below.value))


class Block(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        json_schema_extra=_describe_fields,
        defer_build=True,
    )


def locate(text: str, base: Path) -> Path:
    """A path as people type it: relative to `base`, with `~`, or with Windows' backslashes."""
    literal = base / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown ~name
    return literal if "\\" not in text or literal.exists() else locate(text.replace("\\", "/"), base)


def _existing(text: str, info: ValidationInfo) -> str:
    if not text.strip() or min(text) < " ":
        raise ValueError(f"{text!r} is not a path. In JSON, write a backslash twice, or use forward slashes.")
    path = locate(text, (info.context or {}).get("base", Path.cwd()))
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
        siblings = [entry.name for entry in path.parent.iterdir()] if os.path.isdir(path.parent) else []  # noqa: PTH112
        raise ValueError(f"{path} does not exist.{did_you_mean(path.name, siblings)}")
    return str(path)


def _existing_file(text: str, info: ValidationInfo) -> str:
    path = _existing(text, info)
    if not Path(path).is_file():
        raise ValueError(f"{path} is not a file.")
    return path


def _with_library(name: str) -> str:
    return re.sub(r"\A(timm:)?hf[-_]hub:", f"timm:{HUB}", name)


def model_name(name: str, info: ValidationInfo) -> str:
    kind = model_kind(name := _with_library(name))
    return _user_code(name, info) if kind.is_code else _existing_file(name, info) if kind.is_file else name


def teacher_name(name: str, info: ValidationInfo) -> str:
    """A folder goes by the file in it that is the model, or that describes it."""
    folder = locate(name.removeprefix(HF), (info.context or {}).get("base", Path.cwd()))
    if name.removeprefix(HF).strip() and not builtin(name) and os.path.isdir(folder):  # noqa: PTH112
        if found := next(filter(Path.is_file, (folder / each for each in _MODEL_FILES)), None):
            return str(found)
        raise ValueError(f"{folder} holds neither a Hugging Face model's config.json nor a bundle's student.onnx.")
    if name.startswith(HF) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name.removeprefix(HF), re.ASCII):
        raise ValueError(f'"{name}" is neither a folder nor a name on the hub, such as hf:google/vit-base-patch16-224.')
    if re.fullmatch(r"[\w-]+/[\w.-]+(?<!\.onnx)", name, re.IGNORECASE) and not os.path.exists(folder):  # noqa: PTH110
        raise ValueError(f'There is no folder {folder}. For a model on Hugging Face, write "hf:{name}".')
    return model_name(name, info)


def trainable_model(name: str, info: ValidationInfo) -> str:
    if model_kind(name := _with_library(name)).teacher_source:
        raise ValueError(f"{name} can be a teacher, but cannot be trained.")
    return model_name(name, info)


def _user_code(name: str, info: ValidationInfo) -> str:
    file, _, attribute = name.rpartition(":")
    return f"{_existing_file(file, info)}:{attribute}"


def run_name(name: str) -> str:
    unsafe = any(letter in '/\\:*?"<>|' or letter < " " for letter in name)
    if unsafe or not name.strip(". ") or len(name.encode(errors="replace")) > 200:
        raise ValueError("A name is one folder's name: at most 200 bytes, without / \\ : * ? \" < > or |.")
    return name


def either(message: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(message) from None

    return WrapValidator(validate)


def _listed(times: int) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, list | tuple) else [value] * times


ExistingPath = Annotated[str, AfterValidator(_existing)]
ExistingFile = Annotated[str, AfterValidator(_existing_file)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0)]
TrainableModel = Annotated[str, AfterValidator(trainable_model)]
Size = Annotated[
    list[Annotated[int, Field(ge=8, le=limits.IMAGE_SIDE)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(_listed(2), json_schema_input_type=int | list[int]),
    either(f"Give a whole number or [height, width], from 8 to {limits.IMAGE_SIDE}."),
]
per_channel = BeforeValidator(_listed(1), json_schema_input_type=float | list[float])
Column = Annotated[str | Count, either("Give a column's name, or its number counting from 1.")]


def one_of(known: dict[str, Any], users: bool = False) -> Any:
    """With `users`, a user's FILE.py:CLASS too."""

    def validate(name: str, info: ValidationInfo) -> str:
        if users and USER_CODE.fullmatch(name):
            return _user_code(name, info)
        if name not in known:
            raise ValueError(f'Unknown method "{name}".{did_you_mean(name, known)} Choose from {", ".join(known)}.')
        return name

    return AfterValidator(validate)


Layers = Annotated[list[str], Field(min_length=1), BeforeValidator(_listed(1), json_schema_input_type=str | list[str])]
