"""File digests, remembered for as long as the file system says that a file is untouched."""

import contextlib
import os
import stat
import sys
import time
from pathlib import Path

from kdpipe import limits
from kdpipe.files import file_digest, read_json, write_json

_SETTLED_SECONDS = 2  # within a coarse clock's tick, a second edit would leave the times as they are
# On Windows st_ctime is the time of creation, so the times cannot show that a file is untouched.
_HAS_CHANGE_TIME = sys.platform != "win32"


def signature(status: os.stat_result) -> str:
    """The change time catches edits that restore the modification time."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class Digests:
    def __init__(self, path: Path) -> None:
        self._path, self._changed = path, False
        self._known = read_json(path)

    def of(self, file: str | Path, limit: int | None = None) -> str:
        """The SHA-256, or "unreadable"."""
        name = str(file)
        try:
            status = os.stat(name)  # noqa: PTH116 - this runs for every image, and a Path costs as much again
            if not stat.S_ISREG(status.st_mode) or (limit and status.st_size > limit):
                return "unreadable"
            seen, _, digest = str(self._known.get(name)).rpartition("=")
            if _HAS_CHANGE_TIME and seen == signature(status):
                return digest
            digest = file_digest(name)
        except (OSError, ValueError):
            return "unreadable"
        if _HAS_CHANGE_TIME and time.time() - status.st_ctime > _SETTLED_SECONDS:
            self._known[name], self._changed = f"{signature(status)}={digest}", True
        return digest

    def save(self) -> None:
        if self._changed:
            self._changed = False
            with contextlib.suppress(OSError):  # only a cache: a read-only or full store works without it
                write_json(self._path, dict(list(self._known.items())[-limits.IMAGES :]), indent=None)
