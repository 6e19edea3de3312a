"""What the Python API returns, and `--json` prints."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from kdpipe.errors import InputError, explain

Status = Literal["ok", "failed", "invalid", "gate_missed", "interrupted"]
State = Literal["ran", "resumed", "cached", "failed", "pending"]


@dataclass
class StageResult:
    name: str
    state: State
    seconds: float = 0.0
    """Spent by this run."""
    reason: str = ""
    """Why it was not cached."""
    estimate: float = 0.0
    """Seconds that a pending stage may take."""
    id: str = ""
    """Its folder's name under the store's `stages`."""


@dataclass
class Result:
    status: Status
    name: str = ""
    stages: list[StageResult] = field(default_factory=list)
    images: dict[str, int] = field(default_factory=dict)
    accuracy: dict[str, float] = field(default_factory=dict)
    """Top-1 on the test split; `onnx` is that of the file that `model` names."""
    latency_ms: dict[str, float] = field(default_factory=dict)
    model: Path | None = None
    report: Path | None = None
    recipe: dict[str, str] = field(default_factory=dict)
    """What the defaults resolved to."""
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """Every score, timing and gate; for a sweep, the comparison."""
    error: str | None = None
    log: Path | None = None
    runs: list["Result"] = field(default_factory=list)
    """A sweep's cells."""

    def ended_by(self, error: BaseException) -> Self:
        self.status, self.error = "invalid" if isinstance(error, InputError) else "failed", explain(error)
        return self

    def to_json(self) -> dict[str, Any]:
        if self.runs:
            compared: dict[str, Any] = {"report": str(self.report), "comparison": self.details} if self.report else {}
            compared |= {"error": self.error} if self.error else {}
            return {"status": self.status, "runs": [run.to_json() for run in self.runs]} | compared
        values = {key: str(value) if isinstance(value, Path) else value for key, value in vars(self).items()}
        del values["runs"]
        return values | {"stages": [dict(vars(stage)) for stage in self.stages]}
