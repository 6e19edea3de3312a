"""Kills runs at random moments, and checks that every final model is the undisturbed one, bit for bit.

    python benchmarks/soak.py --kills 200

A round starts from an empty store and is killed again and again until it finishes. Each kill picks one of the
stages still to come, waits for it to start, and strikes at a random moment within that stage's usual duration.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import kdpipe

SPEC = {
    "data": {"path": "clothes.npz", "image_size": 32},
    "teacher": {"model": "cifar_resnet8", "data": "other-clothes.npz", "epochs": 2, "image_size": 16, "batch_size": 16},
    "finetune": {"layers": "all", "epochs": 1},
    "student": {"model": "lenet5_half"},
    "init": {"method": "fsp", "epochs": 1},
    "distill": {"epochs": 4, "views": 2, "batch_size": 16},
    "export": {"int8": True, "max_int8_loss": 1},
}
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "KDPIPE_DEVICE": "cpu", "KDPIPE_CHECKPOINT_SECONDS": "0.05"}
COMMAND = [sys.executable, "-m", "kdpipe", "run", "spec.json", "--json"]


def make_project(folder):
    folder.mkdir()
    for name in ("clothes.npz", "other-clothes.npz"):
        with np.load(Path(kdpipe.__file__).with_name("sample") / "fashion-mnist" / name) as full:
            np.savez(folder / name, x_train=full["x_train"][:250], y_train=full["y_train"][:250])
    (folder / "spec.json").write_text(json.dumps(SPEC))


def models(folder):
    stored = {path.parent.name: path.read_bytes() for path in folder.glob(".kdpipe/stages/*/model.safetensors")}
    return stored | {path.name: path.read_bytes() for path in folder.glob("runs/spec/bundle/*.onnx")}


def finish(folder):
    done = subprocess.run(COMMAND, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def strike(folder, stage, delay, number):
    """Returns the stage that was running when the signal ended the run, or None if the run finished first."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(COMMAND, cwd=folder, env=ENVIRONMENT, start_new_session=True, **pipes) as process:
        lines = []
        for line in process.stderr:
            lines.append(line)
            if line.split() == [stage, "started"]:
                break
        # The first stage of a process begins by importing torch, which is no part of its usual duration.
        cold = sum(line.endswith("started\n") for line in lines) == 1
        time.sleep(delay + cold * random.uniform(0, 2))
        if process.poll() is None:
            children = psutil.Process(process.pid).children(recursive=True)
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            deadline = time.monotonic() + 10
            while any(map(is_alive, children)):
                assert time.monotonic() < deadline, "a child outlived its run"
                time.sleep(0.02)
        lines += process.stderr.readlines()
    assert process.returncode in (0, -signal.SIGKILL, 130, 143) and "Traceback" not in "".join(lines), "".join(lines)
    started = [line.split()[0] for line in lines if line.endswith("started\n")]
    return started[-1] if process.returncode and started else None


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=2, help="rounds run side by side")
    arguments = parser.parse_args()
    hits, rounds, counting = Counter(), Counter(), threading.Lock()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        make_project(root / "undisturbed")
        seconds = {stage["name"]: stage["seconds"] for stage in finish(root / "undisturbed")["stages"]}
        expected = models(root / "undisturbed")
        assert len(expected) == 7

        def soak(job):
            folder = root / str(job)
            while hits.total() < arguments.kills:
                make_project(folder)
                while hits.total() < arguments.kills:
                    built = {path.name.split("-")[0] for path in folder.glob(".kdpipe/stages/*")}
                    if not (ahead := [stage for stage in seconds if stage not in built]):
                        break
                    stage = random.choice(ahead[:3])
                    number = random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
                    if hit := strike(folder, stage, random.uniform(0, min(seconds[stage], 2)), number):
                        with counting:
                            hits[hit] += 1
                finish(folder)
                same = models(folder) == expected
                with counting:
                    rounds[same] += 1
                print(f"{hits.total()} kills; a round ended {'identical' if same else 'DIFFERENT'}", flush=True)
                shutil.rmtree(folder)

        with ThreadPoolExecutor(arguments.jobs) as pool:
            list(pool.map(soak, range(arguments.jobs)))
    print("kills by stage:", {stage: hits[stage] for stage in seconds})
    print(f"{hits.total()} kills in {rounds.total()} rounds: {rounds[True]} identical, {rounds[False]} different")
    return int(rounds[False] > 0)


if __name__ == "__main__":
    sys.exit(main())
