"""Notices which files a user's code opens, so that their content can be part of a key."""

import contextlib
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from kdpipe.specs.user_code import Read, local_imports
from kdpipe.unofficial import safetensors_audited

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")


@dataclass
class _Watch:
    code: set[str]
    opened: dict[str, bool] = field(default_factory=dict)
    """Each path as it was given, and whether it was only ever read."""


_watches: list[_Watch] = []


@contextlib.contextmanager
def watching(code: Path) -> Iterator[list[Read]]:
    """When the block ends, the list has the files that `code` or its local imports opened, or tried to, in order."""
    _install_hook()
    watch, reads = _Watch({str(file) for file in (code, *local_imports(code))}), list[Read]()
    _watches.append(watch)
    try:
        with safetensors_audited():
            yield reads
    finally:
        _watches.remove(watch)
    paths = (Path(name) for name, only_read in watch.opened.items() if only_read and name not in watch.code)
    reads += [Read.of(path, code) for path in paths if _is_users(path.resolve(), code.parent.resolve())]


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # for the life of the process: there is no way to remove one


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watches or isinstance(arguments[0], int):
        return
    watch, frame = _watches[-1], inspect.currentframe()
    while frame and frame.f_code.co_filename not in watch.code and not _loads_code(frame):
        frame = frame.f_back
    if frame and frame.f_code.co_filename in watch.code:
        name, writes = os.fsdecode(arguments[0]), arguments[2] & (os.O_WRONLY | os.O_CREAT)
        watch.opened[name] = watch.opened.get(name, True) and not writes


def _loads_code(frame: FrameType) -> bool:
    """What an import or a warning opens depends on what the process has done before."""
    return frame.f_code.co_filename.startswith("<frozen importlib") or frame.f_globals.get("__name__") == "linecache"


def _is_users(path: Path, folder: Path) -> bool:
    """Not a library's, the system's, or in a download cache."""
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    foreign = [Path(place).resolve() for place in (*libraries, *_SYSTEM, *filter(None, map(os.getenv, _CACHES)))]
    if path.is_dir() or any(path.is_relative_to(place) and not folder.is_relative_to(place) for place in foreign):
        return False
    home = Path.home().resolve()
    hidden = path.is_relative_to(home) and path.relative_to(home).parts[0].startswith(".")
    return not hidden or path.is_relative_to(folder)
