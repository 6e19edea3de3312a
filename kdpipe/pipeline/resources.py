"""Where and how widely a command works. None of it is in any key."""

import re
from dataclasses import dataclass
from pathlib import Path

from kdpipe import limits
from kdpipe.errors import InputError


@dataclass(frozen=True)
class Resources:
    workers: int = 1
    """Stages side by side on this machine."""
    scheduler: str | None = None
    """The URL of a luigid."""
    devices: int = 1
    """Processes that share one stage, on each of `nodes` machines."""
    nodes: int = 1
    master: str | None = None
    """HOST:PORT, at which the other nodes reach this one."""
    tensorboard: Path | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "devices", "nodes"):
            if type(count := getattr(self, name)) is not int or not 1 <= count <= limits.PROCESSES:
                raise InputError(f"--{name} takes a whole number from 1 to {limits.PROCESSES}.")
        if self.scheduler is not None and not re.fullmatch(r"https?://[^\s/]+(/\S*)?", self.scheduler):
            raise InputError(f'--scheduler takes a URL such as http://127.0.0.1:8082, not "{self.scheduler}".')
        if (self.nodes > 1) != bool(re.fullmatch(r"[\w.-]+:\d{1,5}", self.master or "")):
            raise InputError("--nodes above 1 and --master HOST:PORT go together.")
        if self.nodes > 1 and self.workers > 1:
            raise InputError("The nodes work on one stage at a time, so --nodes cannot go with --workers.")
