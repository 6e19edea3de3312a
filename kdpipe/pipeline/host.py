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

_START = "import sys; sys.path.append(sys.argv[1]); from kdpipe.pipeline.worker import main; main()"
_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_GRACE_SECONDS = 3


class Host:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def run(self, request: Json, progress: Callable[[Json], None]) -> str:
        """Builds one stage, and says whether it ran, resumed or was found cached."""
        if self._process is None:
            command = [sys.executable, "-P", "-u", "-c", _START, str(Path(kdpipe.__file__).parent.parent)]
            pipe, environment = subprocess.PIPE, os.environ | _ENVIRONMENT | {"PYTHONIOENCODING": "utf-8:replace"}
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=environment
            )
        process = self._process
        assert process.stdout
        try:
            self._send(json.dumps(request))
            for line in process.stdout:
                event = json.loads(line)
                if event["event"] == "done":
                    return str(event["state"])
                if event["event"] == "error":
                    raise (InputError if event["invalid"] else KdpipeError)(event["message"])
                progress(event)
        except KdpipeError:
            raise
        except BaseException:
            self._interrupt()
            raise
        code = process.wait()
        self.close()
        killed = code == -getattr(signal, "SIGKILL", 9)
        cause = f"was killed, most likely by the system. {OUT_OF_MEMORY}" if killed else f"ended with status {code}."
        raise KdpipeError(f"The stage's process {cause}")

    def _send(self, line: str) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # its silence is reported instead
            print(line, file=self._process.stdin, flush=True)

    def _interrupt(self) -> None:
        """Gives the stage a moment to save a checkpoint."""
        assert self._process and self._process.stdout
        deadline = threading.Timer(_GRACE_SECONDS, self._process.kill)
        try:
            deadline.start()
            self._send("stop")
            any('"event": "progress"' not in line for line in self._process.stdout)
        finally:
            deadline.cancel()
            self.close()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                pass
