"""Every use of a library's private names, where it has no public way. pyproject.toml bounds their versions for this."""

import configparser
import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def luigi_configured(sections: dict[str, dict[str, str]]) -> Iterator[None]:
    """Luigi reads luigi.cfg from several places, even on import, and has no switch against that."""
    hidden = {name: os.environ.pop(name) for name in ("LUIGI_CONFIG_PARSER", "LUIGI_CONFIG_PATH") if name in os.environ}
    try:
        with _replaced(configparser.RawConfigParser, "read", lambda *_: []), warnings.catch_warnings(action="ignore"):
            from luigi.configuration import LuigiConfigParser, core
    finally:
        os.environ.update(hidden)
    # A program that uses Luigi itself keeps its own configuration, or reads it when it first asks.
    if LuigiConfigParser._instance and not LuigiConfigParser._instance.sections():
        LuigiConfigParser._instance = None
    (parser := LuigiConfigParser()).read_dict(sections)
    with (
        _replaced(LuigiConfigParser, "_instance", parser),
        _replaced(core, "_get_default_parser", lambda: "cfg"),
        _replaced(logging.getLogger("luigi-interface"), "disabled", True),
    ):
        yield


def foreach(operation: str) -> Any:
    """torch's operation on lists of tensors, such as "lerp_", which takes one kernel for them all."""
    return getattr(sys.modules["torch"], f"_foreach_{operation}")


def launch_without_libuv() -> None:
    """The ranks heed USE_LIBUV=0, but the launcher's own store does not."""
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    names = vars(static_tcp_rendezvous)
    names["TCPStore"] = partial(names["TCPStore"], use_libuv=False)


@contextlib.contextmanager
def safetensors_audited() -> Iterator[None]:
    """safetensors opens files outside Python, where an audit hook would not see it."""
    import safetensors.torch

    safe_open = safetensors.safe_open

    def audited(filename: Any, *arguments: Any, **options: Any) -> Any:
        sys.audit("open", filename, "r", os.O_RDONLY)
        return safe_open(filename, *arguments, **options)

    with _replaced(safetensors, "safe_open", audited), _replaced(safetensors.torch, "safe_open", audited):
        yield
