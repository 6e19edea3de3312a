"""Real processes, stopped at bad moments."""

import json
import os
import shutil
import signal

import psutil
import pytest
from helpers import checkpoints, command, facts, is_alive, photos, ran, stage_folder, start, wait_for, write_spec

import kdpipe

OFTEN = {"KDPIPE_CHECKPOINT_SECONDS": "0.05"}
# Dropout, batch norm, both optimisers and a helper module all have state that a resume could lose.
LONG = {
    "teacher": {"model": "mlp_1200", "epochs": 8, "batch_size": 16},
    "student": {"model": "cifar_resnet8"},
    "init": {"method": "hint", "epochs": 12, "batch_size": 16},
    "distill": {"epochs": 14, "features": 1},
    "baseline": False,
}


@pytest.fixture(scope="module")
def undisturbed(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    photos(folder / "photos")
    ran(session.run(write_spec(folder, **LONG)))
    return folder


@pytest.fixture
def fresh(undisturbed, tmp_path):
    return shutil.copytree(undisturbed, tmp_path / "fresh", ignore=shutil.ignore_patterns(".kdpipe", "runs"))


def stop_in(folder, stage, number, whole_group=False):
    process = start("run", "spec.json", "--json", cwd=folder, env=OFTEN, start_new_session=True)
    wait_for(lambda: len(checkpoints(folder, stage)) >= 2)
    children = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if whole_group else os.kill)(process.pid, number)
    out, err = process.communicate(timeout=30)
    assert children and "Traceback" not in err
    wait_for(lambda: not any(map(is_alive, children)), seconds=10)
    return process.returncode, out


def model(folder):
    return (folder / "runs/spec/bundle/student.onnx").read_bytes()


def test_every_signal_resumes_mid_stage_to_the_same_bits(session, undisturbed, fresh):
    assert stop_in(fresh, "teacher", signal.SIGKILL)[0] == -signal.SIGKILL
    code, out = stop_in(fresh, "init", signal.SIGTERM)
    assert (code, json.loads(out)["status"]) == (143, "interrupted")
    code, out = stop_in(fresh, "distill", signal.SIGINT, whole_group=True)  # as a terminal sends it
    assert (code, json.loads(out)["status"]) == (130, "interrupted")

    assert kdpipe.gc(fresh / "spec.json", delete=True) == []
    assert "resumes" in {stage.name: stage.reason for stage in kdpipe.status(fresh / "spec.json").stages}["distill"]
    *_, older, newest = checkpoints(fresh, "distill")
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    result = session.run(fresh / "spec.json")
    assert {stage.name: stage.state for stage in result.stages}["distill"] == "resumed"
    assert facts(fresh, "distill")["resumed_at_step"] == int(older.name.split("-")[1])
    for stage in ("teacher", "init", "distill"):
        assert facts(fresh, stage)["resumed_at_step"] > 0
        weights = [(stage_folder(folder, stage) / "model.safetensors").read_bytes() for folder in (fresh, undisturbed)]
        assert weights[0] == weights[1], stage
    assert model(fresh) == model(undisturbed)


def test_a_second_run_waits_and_reuses_and_gc_keeps_off(session, undisturbed, fresh):
    first = start("run", "spec.json", "--json", cwd=fresh, env=OFTEN)
    wait_for(lambda: checkpoints(fresh, "teacher"))
    with pytest.raises(kdpipe.KdpipeError, match="A run is using this store"):
        kdpipe.gc(fresh / "spec.json", delete=True, unfinished=True)
    second = session.run(fresh / "spec.json")
    built = {
        stage["name"] for stage in json.loads(first.communicate(timeout=120)[0])["stages"] if stage["state"] != "cached"
    }
    assert first.returncode == 0
    assert not built & ran(second)
    assert built | ran(second) == {stage.name for stage in second.stages}
    assert model(fresh) == model(undisturbed)


def test_a_worker_killed_for_memory_gives_one_message_and_the_rerun_completes(session, undisturbed, fresh):
    process = start("run", "spec.json", cwd=fresh, env=OFTEN)
    wait_for(lambda: checkpoints(fresh, "teacher"))
    for child in psutil.Process(process.pid).children():
        child.kill()
    _, err = process.communicate(timeout=30)
    assert process.returncode == 1
    assert all(text in err for text in ("The teacher stage failed", "Out of memory", "Log: ", "same command resumes"))
    ran(session.run(fresh / "spec.json"))
    assert facts(fresh, "teacher")["resumed_at_step"] > 0
    assert model(fresh) == model(undisturbed)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux's prlimit")
def test_a_disk_that_fills_keeps_the_last_checkpoint(undisturbed, fresh):
    process = start("run", "spec.json", cwd=fresh, env=OFTEN)
    wait_for(lambda: checkpoints(fresh, "teacher"))
    for child in psutil.Process(process.pid).children():
        child.rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "The disk is full" in err, "Traceback" in err) == (1, True, False)
    assert command("run", "spec.json", cwd=fresh).returncode == 0
    assert facts(fresh, "teacher")["resumed_at_step"] > 0
    assert model(fresh) == model(undisturbed)
