"""The local modules and other files that a user's model or method needs, so that they can be part of a key."""

import ast
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kdpipe.files import digest_of, file_digest

UNREADABLE = "unreadable"
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".txt")


class Read(NamedTuple):
    """A file that a model or method read, named so that it is found again after the project has moved."""

    name: str
    beside: bool
    """Whether the name is relative to the model's or method's file, rather than to the current folder."""
    digest: str

    @classmethod
    def of(cls, path: Path, owner: Path) -> "Read":
        name, digest = path, UNREADABLE
        with contextlib.suppress(ValueError):  # on another drive
            name = Path(os.path.relpath(path.parent.resolve() / path.name, owner.parent.resolve()))
        with contextlib.suppress(OSError):
            digest = file_digest(path) if path.is_file() else UNREADABLE
        return cls((name if path.is_absolute() else path).as_posix(), path.is_absolute(), digest)

    def path(self, owner: Path) -> Path:
        return owner.parent / self.name if self.beside else Path(self.name).absolute()


def digests(reads: list[Read]) -> list[str]:
    return [read.digest for read in reads if read.digest != UNREADABLE]


def file_token(name: str) -> str:
    """What stands for the file in `TOKEN.onnx` or `TOKEN.py:NAME`: its digest, with `+2` for a second copy."""
    return name.partition(".")[0]


def imports_digest(path: Path) -> str:
    return digest_of([file_digest(file) for file in local_imports(path)])


def local_imports(path: Path) -> list[Path]:
    """Files beside or below `path` that it imports, directly or through each other."""
    found: list[Path] = [path]
    for file in found:
        try:
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except (SyntaxError, ValueError):
            continue  # running the file will say what is wrong with it
        for node in nodes:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = file.parents[min(level, len(file.parents)) - 1] if level else path.parent
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    place = place / part
                    options = (place.with_suffix(".py"), place / "__init__.py")
                    found += [option for option in options if option not in found and option.is_file()]
    return found[1:]


def folder_digest(folder: Path, digest: Callable[[Path], str] = file_digest) -> str:
    """Of the files that describe a Hugging Face model, its weights and its tokenizer."""
    files = [path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_SUFFIXES and path.is_file()]
    return digest_of({path.name: digest(path) for path in files if not path.name.startswith(".")})
