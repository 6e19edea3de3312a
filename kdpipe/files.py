"""Hashing, and writes that survive a kill or a power cut."""

import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from kdpipe.errors import KdpipeError

Json = dict[str, Any]
PathLike = str | os.PathLike[str]
OUTPUT_LEDGER = ".kdpipe-written.json"
CACHE_USES = "cache.txt"
"""In a stage's folder: the files of the store's cache that it read."""
TEMPORARY_SUFFIX = ".kdpipe-tmp"


def absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def digest_of(value: object) -> str:
    """A digest of JSON data that ignores the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    write_atomically(path, json.dumps(value, indent=indent).encode())


def read_json(path: Path) -> Json:
    """One of kdpipe's own records; empty if it is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise KdpipeError(
            f"Not enough disk space: about {needed / 1e6:,.0f} MB are needed and {free / 1e6:,.0f} MB are free in "
            f"{folder}. Free some space (`kdpipe gc` may help), or move the store with --store."
        )
