"""One of the processes that share a stage. It reports as the worker does."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as distributed

from kdpipe import unofficial
from kdpipe.files import read_json
from kdpipe.hardware import detect
from kdpipe.job import T, Team
from kdpipe.pipeline.request import Request
from kdpipe.pipeline.worker import Worker, keep_freed_memory
from kdpipe.record import from_json

_LONGEST_SILENCE = timedelta(minutes=10)


class Ranks(Team):
    def __init__(self) -> None:
        backend = "cpu:gloo,cuda:nccl" if detect().device == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_LONGEST_SILENCE)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def share(self, compute: Callable[[], T]) -> T:
        box: list[Any] = [None if self.rank else compute()]
        distributed.broadcast_object_list(box)
        result: T = box[0]
        return result

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [] if self.rank else [None] * self.size
        distributed.gather_object(value, values or None)
        return values


def _end_with_the_parent() -> None:
    def watch(pipe: int) -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=watch, args=(os.dup(0),), daemon=True).start()


def launch() -> None:
    """torchrun, with the command's arguments."""
    from torch.distributed import run

    if os.environ.get("USE_LIBUV") == "0":
        unofficial.launch_without_libuv()
    _end_with_the_parent()
    run.main()


def main(path: Path) -> None:
    _end_with_the_parent()
    worker, request = Worker(os.fdopen(os.dup(1), "w")), from_json(Request, read_json(path))
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(2 if os.environ["RANK"] == "0" else 0, 1)
    keep_freed_memory()
    (slot, slots), devices = request.slot, int(os.environ["LOCAL_WORLD_SIZE"])
    request = replace(request, slot=(slot * devices + int(os.environ["LOCAL_RANK"]), slots * devices))
    try:
        team = Ranks()
        worker.compute(request, path.parent / f"rank-{team.rank}" if team.rank else path.parent, team)
        team.gather(None)  # none may leave while another still listens for it
        team.share(lambda: None)
        sys.stdout.flush()
    except Exception as error:
        worker.report(error)
        os._exit(1)
    os._exit(0)  # gloo's threads can abort a process that ends in the ordinary way


if __name__ == "__main__":
    main(Path(sys.argv[1]))
