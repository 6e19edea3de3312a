"""The process that runs stages, so that the scheduling process never imports torch and survives any crash.

It reads one JSON request a line, and answers with progress events and one final event.
"""

import ctypes
import gc
import json
import os
import queue
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TextIO

from kdpipe import __version__
from kdpipe.errors import InputError, explain
from kdpipe.files import Json, write_json
from kdpipe.job import ALONE, Job, Team
from kdpipe.pipeline.request import Request
from kdpipe.pipeline.store import Store
from kdpipe.record import from_json, to_json

_A_DAY = 86_400
_GLIBC = ctypes.CDLL(None) if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "malloc_trim") else None


def job_for(request: Request, folder: Path) -> Job[Any, Any]:
    job = Job(
        folder / "out",
        folder / "scratch",
        request.typed_settings(),
        request.typed_inputs(),
        request.files,
        request.slot,
        Store(Path(request.store)).cache,
    )
    for each in (job.out, job.scratch):
        each.mkdir(parents=True, exist_ok=True)
    return job


class Worker:
    def __init__(self, answers: TextIO) -> None:
        self.answers, self.stopping = answers, threading.Event()
        self._last_label, self._last_time = "", 0.0

    def send(self, event: Json) -> None:
        print(json.dumps(event), file=self.answers, flush=True)

    def progress(self, label: str, done: int, total: int) -> None:
        if label != self._last_label or time.monotonic() - self._last_time > 0.2:
            self._last_label, self._last_time = label, time.monotonic()
            self.send({"event": "progress", "label": label, "done": done, "total": total})

    def waiting(self) -> None:
        if self.stopping.is_set():
            raise KeyboardInterrupt
        self.progress("waiting for another run", 0, 0)

    def serve(self, request: Request) -> Json:
        store, stage = Store(Path(request.store)), request.id
        with store.claim(stage, request.alone, self.waiting):
            if store.has(stage):
                return {"event": "done", "state": "cached"}
            with store.log(stage).open("a") as log:
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
            state = "resumed" if store.partial(stage).exists() else "ran"
            print(f"{time.strftime('%F %T')} {stage}: {state}")
            try:
                self.build(store, stage, request)
            except InputError:
                if state == "ran":  # what an earlier attempt left may still resume, once the input is mended
                    shutil.rmtree(store.partial(stage), ignore_errors=True)
                raise
            return {"event": "done", "state": state}

    def build(self, store: Store, stage: str, request: Request) -> None:
        started = time.monotonic()
        if request.ranks:
            from kdpipe.pipeline import ranks

            ranks.lead(request, request.ranks, store.partial(stage), self.send, self.stopping)
        else:
            self.compute(request, store.partial(stage), ALONE)
        store.publish(stage, request.ingredients | {"seconds": time.monotonic() - started, "kdpipe": __version__})

    def compute(self, request: Request, folder: Path, team: Team) -> None:
        job = job_for(request, folder)
        job.team, job.stopping = team, self.stopping
        if not team.rank:
            job.progress = self.progress
            job.curves = lambda history: self.send({"event": "curves", "history": to_json(history)})
        write_json(job.out / "facts.json", to_json(resolve_name(f"kdpipe.tasks.{request.ingredients['task']}")(job)))

    def report(self, error: BaseException) -> None:
        message = "The stage's process was told to stop." if isinstance(error, KeyboardInterrupt) else explain(error)
        try:
            traceback.print_exc()
        finally:  # the log may be on the disk that is full
            self.send({"event": "error", "message": message, "invalid": isinstance(error, InputError)})


def keep_freed_memory() -> None:
    """Handing it back makes every training step fault it in again."""
    if _GLIBC:
        _GLIBC.mallopt(-4, 0)  # M_MMAP_MAX
        _GLIBC.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def _bound_hub_timeout() -> None:
    """A timeout of many years, as people set to mean none, overflows in the hub's HTTP client."""
    if (seconds := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(seconds), _A_DAY))


def _listen(requests: TextIO, pending: "queue.SimpleQueue[str]", stopping: threading.Event) -> None:
    try:
        for line in requests:
            if line == "stop\n":
                stopping.set()
            else:
                stopping.clear()  # a Ctrl-C between stages was meant for something else
                pending.put(line)
    finally:
        os._exit(0)  # the pipe closes when the parent ends, however it ends


def main() -> None:
    # The pipes move out of the way of anything that a model's code prints or reads.
    requests, worker = os.fdopen(os.dup(0)), Worker(os.fdopen(os.dup(1), "w"))
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: worker.stopping.set())
    keep_freed_memory()
    _bound_hub_timeout()
    pending: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, pending, worker.stopping), daemon=True).start()
    while True:
        request = pending.get()
        try:
            worker.send(worker.serve(from_json(Request, json.loads(request))))
        except BaseException as error:
            worker.report(error)
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():  # other workers may need the memory
            gc.collect()
            cuda.empty_cache()
        if _GLIBC:
            gc.collect(1)
            _GLIBC.malloc_trim(0)
