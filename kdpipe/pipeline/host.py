"""Starts the worker process, hands it stages, and stops it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import kdpipe
from kdpipe.errors import OUT_OF_MEMORY, InputError, KdpipeError
from kdpipe.files import Json
from kdpipe.pipeline.request import Request
from kdpipe.record import to_json

_START = "import sys; sys.path.append(sys.argv[1]); from kdpipe.pipeline.worker import main; main()"
ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_GRACE_SECONDS = 3


class Host:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock, self._busy = threading.Lock(), False

    def run(self, request: Request, listen: Callable[[Json], None], stopping: threading.Event) -> str:
        """Builds one stage, and says whether it ran, resumed or was found cached."""
        with self._lock:
            if stopping.is_set():
                raise KeyboardInterrupt
            process = self._process = self._process or _start()
            self._send(json.dumps(to_json(request)))
            self._busy = True
        assert process.stdout
        try:
            for line in process.stdout:
                event = json.loads(line)
                self._busy = event["event"] not in ("done", "error")
                if event["event"] == "done":
                    return str(event["state"])
                if event["event"] == "error":
                    raise (InputError if event["invalid"] else KdpipeError)(event["message"])
                listen(event)
            code = process.wait()
        finally:
            if self._busy or stopping.is_set():
                self.close()
        killed = code == -getattr(signal, "SIGKILL", 9)
        cause = f"was killed, most likely by the system. {OUT_OF_MEMORY}" if killed else f"ended with status {code}."
        raise KdpipeError(f"The stage's process {cause}")

    def _send(self, line: str) -> None:
        assert self._process and self._process.stdin
        # A dead process's silence is reported instead. Its pipe raises EPIPE, or on Windows EINVAL.
        with contextlib.suppress(OSError):
            print(line, file=self._process.stdin, flush=True)

    def interrupt(self) -> None:
        """From another thread. The stage gets a moment to save a checkpoint."""
        with self._lock:
            if self._process and self._busy:
                self._send("stop")
                deadline = threading.Timer(_GRACE_SECONDS, self._process.kill)
                deadline.daemon = True
                deadline.start()

    def close(self) -> None:
        with self._lock:
            process, self._process, self._busy = self._process, None, False
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


def _start() -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", "-u", "-c", _START, str(Path(kdpipe.__file__).parent.parent)]
    pipe, environment = subprocess.PIPE, os.environ | ENVIRONMENT | {"PYTHONIOENCODING": "utf-8:replace"}
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=environment)
