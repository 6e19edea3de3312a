"""From a folder of images to a small, fast, verified ONNX classifier."""

import importlib
from typing import TYPE_CHECKING, Any

from kdpipe.errors import InputError, KdpipeError

if TYPE_CHECKING:
    from kdpipe.api import Session, gc, inspect, label, plan, run, status
    from kdpipe.finished import compare, predict
    from kdpipe.results import Result, StageResult
    from kdpipe.starter import init

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "KdpipeError",
    "Result",
    "Session",
    "StageResult",
    "compare",
    "gc",
    "init",
    "inspect",
    "label",
    "plan",
    "predict",
    "run",
    "status",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that the command can set up its signal handlers before anything slow is imported.
    if name not in __all__:
        raise AttributeError(f"module 'kdpipe' has no attribute {name!r}")
    elsewhere = {"compare": "finished", "predict": "finished", "init": "starter"}
    module = "results" if name.endswith("Result") else elsewhere.get(name, "api")
    return getattr(importlib.import_module(f"kdpipe.{module}"), name)
