"""The forms in which a student is delivered. Each module here has a `Format` called FORMAT."""

import importlib
from abc import ABC, abstractmethod
from typing import Protocol

from kdpipe.export.deliverable import Deliverable
from kdpipe.job import Array


class Runtime(Protocol):
    """A loaded file, as predict.py's `Classifier` is."""

    def run(self, frames: Array, output: str) -> Array: ...
    def latency(self, seconds: float) -> dict[str, float]: ...


class Format(ABC):
    suffix: str
    runtime: str
    tolerance: float | None = 1e-3
    """How far its logits may lie from PyTorch's, as a share of the largest. None where only accuracy can judge."""

    @abstractmethod
    def write(self, student: Deliverable) -> bytes: ...

    @abstractmethod
    def load(self, content: bytes, threads: int) -> Runtime: ...


def format_named(name: str) -> Format:
    found: Format = importlib.import_module(f"{__name__}.{name}").FORMAT
    return found
