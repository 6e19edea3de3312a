"""Builds one stage on several devices: torch's launcher starts a process for each, and `rank.py` runs in them."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import kdpipe
from kdpipe.errors import InputError, KdpipeError
from kdpipe.files import Json, read_json, write_json
from kdpipe.pipeline.host import ENVIRONMENT
from kdpipe.pipeline.request import Ranks, Request
from kdpipe.pipeline.store import Store
from kdpipe.record import from_json, to_json

_LAUNCH = "launch.json"
_LAUNCHER = "from kdpipe.pipeline.rank import launch; launch()"


def _launch(path: Path, ranks: Ranks, node: int, stdout: int | None) -> "subprocess.Popen[str]":
    """The launcher and the ranks end when their standard input closes, so none outlives this process."""
    from kdpipe.hardware import detect

    threads, (host, _, port) = str(detect().threads), str(ranks.master).partition(":")
    options: dict[str, object] = {"nproc-per-node": ranks.devices, "nnodes": ranks.nodes, "node-rank": node}
    options |= {"master-addr": host, "master-port": port, "max-restarts": 0}
    command = [sys.executable, "-c", _LAUNCHER, *(f"--{key}={value}" for key, value in options.items())]
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(kdpipe.__file__).parent.parent)]))
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": threads}
    if host == "127.0.0.1" and sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    if sys.platform == "win32":  # torch is built without libuv there
        environment["USE_LIBUV"] = "0"
    command += ["-m", "kdpipe.pipeline.rank", str(path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, text=True, env=environment)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def lead(
    request: Request, ranks: Ranks, partial: Path, send: Callable[[Json], None], stopping: threading.Event
) -> None:
    """The caller holds the stage's lock."""
    import torch

    from kdpipe.hardware import detect

    device, wanted = detect().device, ranks.devices
    if device != "cpu" and wanted > (count := torch.cuda.device_count() or 1):
        raise InputError(f"--devices is {wanted}, and this machine has {count} GPU. KDPIPE_DEVICE=cpu uses its cores.")
    ranks = replace(ranks, master=ranks.master or f"127.0.0.1:{_free_port()}", attempt=uuid.uuid4().hex)
    partial.mkdir(exist_ok=True)
    write_json(partial / _LAUNCH, to_json(replace(request, ranks=ranks)))
    send({"event": "progress", "label": f"starting {wanted * ranks.nodes} ranks", "done": 0, "total": 0})
    errors = []
    with _launch(partial / _LAUNCH, ranks, 0, subprocess.PIPE) as launcher:
        assert launcher.stdout
        try:
            for event in (json.loads(line) for line in launcher.stdout if line.startswith('{"event"')):
                errors.append(event) if event["event"] == "error" else send(event)
                if stopping.is_set():
                    raise KeyboardInterrupt
            launcher.wait()
        finally:
            launcher.terminate()
            (partial / _LAUNCH).unlink()
    if launcher.returncode:
        first = errors[0] if errors else {"invalid": False, "message": "Its process was killed."}
        raise InputError(first["message"]) if first["invalid"] else KdpipeError(f"A rank failed. {first['message']}")


def follow(root: Path, node: int) -> None:
    """Takes part in each stage that a run on the store launches, from when one appears until none is left."""
    attempts, seen_a_run = set(), False
    print(f"Node {node} is waiting for stages in {root}.", file=sys.stderr)
    while (running := (store := Store(root)).held("run_*")) or not seen_a_run:
        seen_a_run = seen_a_run or bool(running)
        for path in root.glob(f"partial/*/{_LAUNCH}"):
            request, stage = read_json(path), path.parent.name
            ranks = from_json(Request, request).ranks if request else None
            if ranks and ranks.attempt not in attempts and node < ranks.nodes and store.is_held(stage):
                attempts.add(ranks.attempt)
                print(f"Joining {stage}.", file=sys.stderr)
                with _launch(path, ranks, node, subprocess.DEVNULL) as launcher:
                    while launcher.poll() is None and store.is_held(stage) and read_json(path) == request:
                        time.sleep(0.5)
                    launcher.terminate()
        time.sleep(0.5)
