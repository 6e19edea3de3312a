"""A hostile machine, with real processes."""

import contextlib
import json
import os
import resource
import shutil
import struct
import subprocess
import sys
import threading
import zlib
from collections import namedtuple
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from helpers import KDPIPE, bare_job, command, facts, ran, write_spec

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


def memory_cap(gigabytes):
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 2**30),) * 2)


@linux
def test_a_read_only_store_serves_what_it_has_and_says_why_it_cannot_build(session, project):
    # Root ignores permissions unless it gives up that capability.
    plain = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []

    def run(*more):
        return subprocess.run([*plain, *KDPIPE, "run", "spec.json", *more], cwd=project, capture_output=True, text=True)

    subprocess.run(["chmod", "-R", "a-w", project / ".kdpipe"], check=True)
    assert run().returncode == 0
    refused = run("--set", "seed=5")
    assert (refused.returncode, "Read-only" in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)
    subprocess.run(["chmod", "-R", "u+w", project / ".kdpipe"], check=True)
    assert "distill" in ran(session.run(project / "spec.json", overrides={"seed": 5}))


def test_too_little_disk_is_found_before_starting(session, project, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    result = session.run(write_spec(project, seed=1))
    assert (result.status, "Not enough disk space" in result.error) == ("failed", True)
    assert {stage.state for stage in result.stages} == {"cached", "pending"}


def test_a_failed_download_gives_one_message(project):
    write_spec(project, teacher={"model": "timm:test_resnet.r160_in1k"})
    (project / "empty").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=project / "empty")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(project / "hub")}
        done = command("run", "spec.json", "--json", cwd=project, env=hub | {"HF_HUB_ETAG_TIMEOUT": "10"})
        server.shutdown()
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (1, "failed")
    assert "Could not download the pretrained weights of timm:test_resnet" in result["error"]
    assert {stage["name"]: stage["state"] for stage in result["stages"]}["resolve"] == "failed"


@linux
def test_running_out_of_memory_gives_one_message(project):
    write_spec(project, student={"model": "mlp_1200"}, data={"image_size": 2048}, distill={"method": "labels"})
    done = command("run", "spec.json", cwd=project, preexec_fn=memory_cap(3))
    assert (done.returncode, done.stderr.count("Out of memory")) == (1, 1)


@linux
@pytest.mark.parametrize("side", [15_812, 60_000])  # the first is just over the limit
def test_a_pixel_bomb_is_refused_under_a_memory_cap(project, side):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (project / "photos/red/bomb.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(9999)))
    )
    done = command("run", "spec.json", cwd=project, preexec_fn=memory_cap(1))
    assert (done.returncode, "bomb.png: over the limit of 250,000,000 pixels" in done.stderr) == (2, True)


@linux
@pytest.mark.parametrize(
    "spec",
    ["[" * 900_000, json.dumps({"data": {"path": "."}, "sweep": {str(i): [1] * 99 for i in range(99)}})],
    ids=["deep", "wide"],
)
def test_huge_specs_are_refused_under_a_memory_cap(tmp_path, spec):
    (tmp_path / "spec.json").write_text(spec)
    done = command("run", "spec.json", cwd=tmp_path, preexec_fn=memory_cap(0.5))
    assert (done.returncode, "the limit is" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "content", ["not a config [[", "[worker]\ntimeout=1\ntask_limit=1\n[scheduler]\nretry_delay=x"]
)
def test_a_stray_luigi_cfg_changes_nothing(finished, project, content):
    (project / "luigi.cfg").write_text(content)
    environment = {"LUIGI_CONFIG_PATH": str(project / "luigi.cfg"), "LUIGI_CONFIG_PARSER": "toml"}
    assert command("run", "spec.json", "--force", "bundle", cwd=project, env=environment).returncode == 0
    assert facts(project, "report")["accuracy"] == facts(finished, "report")["accuracy"]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_long_pass_resumes_unless_its_rows_are_damaged(tmp_path, damaged):
    job, path, starts = bare_job(tmp_path), tmp_path / "rows.npy", []

    def compute(start, stop):
        starts.append(start)
        if starts == [0, 4]:
            job.stopping.set()
        return np.arange(start, stop)

    with contextlib.suppress(KeyboardInterrupt):
        job.rows(path, [10], int, compute, label="", chunk=4)
    path.write_bytes(path.read_bytes()[: -1 if damaged else None] + b"half a row")
    assert bare_job(tmp_path).rows(path, [10], int, compute, label="", chunk=4).tolist() == list(range(10))
    assert starts == ([0, 4, 0, 4, 8] if damaged else [0, 4, 8])
