"""A real luigid, and real ranks, on the loopback interface."""

import json
import shutil
import socket
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import bare_job, built, checkpoints, facts_of, is_alive, ran, start, wait_for, write_spec
from safetensors.torch import load_file

from kdpipe.job import Team
from kdpipe.pipeline import scheduler
from kdpipe.pipeline.builder import Builder
from kdpipe.pipeline.display import Display
from kdpipe.pipeline.resources import Resources
from kdpipe.pipeline.store import Store

OFTEN = {"KDPIPE_CHECKPOINT_SECONDS": "0.05"}
AS_ON_WINDOWS = {"USE_LIBUV": "0"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Luigid:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        (folder / "luigi.cfg").write_text("[scheduler]\nworker_disconnect_delay = 3\n")

    def start(self):
        options = ["--address", "127.0.0.1", "--port", str(self.port), "--state-path", "state"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([Path(sys.executable).with_name("luigid"), *options], cwd=self.folder, **quiet)
        wait_for(lambda: self.tasks("") is not None)

    def tasks(self, status):
        query = urllib.parse.urlencode({"data": json.dumps({"status": status, "upstream_status": ""})})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{self.url}/api/task_list?{query}"
            ) as answer:
                return list(json.load(answer)["response"].values())
        except OSError:
            return None

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def luigid(tmp_path):
    server = Luigid(tmp_path)
    server.start()
    yield server
    server.kill()


def test_two_workers_survive_a_death_and_a_restart_with_the_same_models(session, project, luigid, tmp_path):
    spec = write_spec(project, distill={"epochs": 60}, baseline=False, sweep={"seed": [1, 2]})
    alone = shutil.copytree(project, tmp_path / "alone")
    env = OFTEN | {"no_proxy": "127.0.0.1"}
    workers = [start("run", spec, "--json", "--scheduler", luigid.url, cwd=project, env=env) for _ in range(2)]
    try:
        wait_for(lambda: len({path.parent for path in checkpoints(project, "distill")}) == 2)
        running = luigid.tasks("RUNNING")
        assert [task["name"] for task in running] == ["kdpipe.distill"] * 2
        assert all("of=spec/seed=" in task["display_name"] and "epoch" in task["status_message"] for task in running)
        workers[0].kill()
        wait_for(lambda: any(task["name"] == "kdpipe.export" for task in luigid.tasks("DONE")))
        luigid.kill()
        luigid.start()
        result = json.loads(workers[1].communicate(timeout=120)[0])
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    states = [stage["state"] for run in result["runs"] for stage in run["stages"] if stage["name"] == "distill"]
    assert (result["status"], sorted(states)) == ("ok", ["ran", "resumed"])
    for theirs, own in zip(result["runs"], session.run(alone / "spec.json").runs, strict=True):
        assert Path(theirs["model"]).read_bytes() == own.model.read_bytes()


def test_an_absent_scheduler_is_named(session, project, monkeypatch):
    monkeypatch.setattr(scheduler, "_RESTART_SECONDS", 0.5)
    result = session.run(write_spec(project, seed=7), scheduler=f"http://127.0.0.1:{free_port()}")
    assert result.status == "invalid" and "No luigid answers" in result.error


def test_a_scheduler_that_is_away_between_two_builds_is_not_called_absent(luigid, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    builder = Builder(Store(tmp_path / "store"), [], Display(quiet=True), Resources(scheduler=luigid.url))
    seen, late = (scheduler.Scheduling(builder, luigid.url, builder.display.say) for _ in range(2))
    seen.build([], 1)
    luigid.kill()
    seen.build([], 1)
    restart = threading.Timer(0.5, luigid.start)
    restart.start()
    try:
        late.build([], 1)
    finally:
        restart.join()
    assert late._has_answered


def weights(folder, result):
    return load_file(built(folder, result, "distill") / "model.safetensors")


def test_two_ranks_follow_one_processs_gradients_and_resume_exactly_after_one_dies(session, project, tmp_path):
    """Under SGD the weights are sums of gradients. The batch is odd, so that the ranks' parts differ."""
    spec = write_spec(project, distill={"optimizer": "sgd", "lr": 0.003, "epochs": 20, "batch_size": 15, "views": 3})
    alone = shutil.copytree(project, tmp_path / "alone")
    one = session.run(alone / "spec.json", until="distill")

    other = start("join", ".kdpipe", "--node", 1, cwd=project)
    try:
        two = session.run(spec, until="distill", nodes=2, master=f"127.0.0.1:{free_port()}")
        assert ran(two) == {"targets", "distill"}
        assert other.communicate(timeout=30)[1].count("Joining") == 2
    finally:
        other.kill()
    views = [np.load(built(folder, run, "targets") / "view-2.npy") for folder, run in ((project, two), (alone, one))]
    np.testing.assert_array_equal(*views)
    undisturbed = weights(project, two)
    torch.testing.assert_close(undisturbed, weights(alone, one), atol=1e-4, rtol=1e-3)

    shutil.rmtree(built(project, two, "distill"))
    process = start("run", spec, "--devices", 2, "--until", "distill", cwd=project, env=OFTEN | AS_ON_WINDOWS)
    wait_for(lambda: checkpoints(project, "distill"))
    children = psutil.Process(process.pid).children(recursive=True)
    next(child for child in children if child.environ().get("RANK") == "1").kill()
    assert "A rank failed" in process.communicate(timeout=60)[1] and process.returncode == 1
    wait_for(lambda: not any(map(is_alive, children)), seconds=10)
    resumed = session.run(spec, until="distill", devices=2)
    assert facts_of(project, resumed, "distill")["resumed_at_step"] > 0
    torch.testing.assert_close(weights(project, resumed), undisturbed, atol=0, rtol=0)


class Threads(Team):
    """Ranks without the cost of starting processes."""

    size = 3

    def __init__(self, rank, barrier, board):
        self.rank, self.barrier, self.board = rank, barrier, board

    def _everyones(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def share(self, compute):
        return self._everyones(None if self.rank else compute())[0]

    def gather(self, value):
        return self._everyones(value) * (not self.rank)


def test_ranks_divide_a_pass_and_all_get_the_whole(tmp_path):
    barrier, board, starts = threading.Barrier(3, timeout=20), [None] * 3, [[], [], []]

    def rank(number):
        def block(start, stop):
            starts[number].append(start)
            return np.arange(start, stop)

        (own := tmp_path / str(number)).mkdir()
        job = bare_job(own, team=Threads(number, barrier, board))
        return job.rows(own / "rows.npy", [15], int, block, label="", chunk=4).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [list(range(15))] * 3
    assert starts == [[0, 12], [4], [8]]


def test_a_method_that_cannot_be_sharded_says_so_at_planning(session, project):
    result = session.plan(write_spec(project, distill={"method": "dist"}), devices=2)
    assert result.status == "invalid" and "correlates over the whole batch" in result.error
