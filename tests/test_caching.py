import json
import os
import shutil
import subprocess
import sys
from dataclasses import field
from pathlib import Path

import pytest
from helpers import picture, ran, stage_folder, write_spec
from hypothesis import given
from hypothesis import strategies as st

import kdpipe
from kdpipe.pipeline.stage import Stage, StageKind
from kdpipe.record import UNHASHED, Built, Nothing, Record

AFTER_DISTILL = {"distill", "select", "evaluate", "export", "latency", "bundle", "report"}
scalars = st.one_of(st.integers(), st.text(max_size=4), st.none(), st.floats(0.1, 0.9))
settings = st.dictionaries(st.text(max_size=3), st.one_of(scalars, st.dictionaries(st.text(max_size=3), scalars)))


def to_run(session, spec):
    return {stage.name: stage.reason for stage in session.plan(spec).stages if stage.state != "cached"}


class Settings(Record):
    values: dict
    where: int = field(default=0, metadata=UNHASHED)


class Inputs(Record):
    parent: Built


@given(settings, settings)
def test_keys_are_equal_exactly_when_settings_are(one, other):
    def child(values):
        parent = Stage(
            StageKind("t:a", (), Settings, Nothing, Nothing), "a", Settings(values, id(values)), Nothing(), Path
        )
        return Stage(StageKind("t:b", (), Nothing, Inputs, Nothing), "b", Nothing(), Inputs(parent), Path)

    assert child(one).key == child(dict(reversed(one.items()))).key
    assert (child(one).key == child(other).key) == (one == other)


def test_moving_renaming_and_reordering_rerun_nothing(session, project):
    spec = json.loads((project / "spec.json").read_bytes())
    (project / "other.json").write_text(json.dumps(dict(reversed(spec.items()))))
    result = session.run(project / "other.json")
    assert ran(result) == set()
    assert result.model == project / "runs/other/bundle/student.onnx"


def test_a_cached_run_imports_nothing_heavy(project):
    code = "import sys, kdpipe; print(kdpipe.run('spec.json').status, {'torch', 'luigi', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=project, text=True) == "ok set()\n"


def test_the_temperature_reruns_only_distill_and_what_follows(session, project):
    spec = write_spec(project, distill={"temperature": 2})
    planned = to_run(session, spec)
    assert planned["distill"] == "kd.temperature: 4.0 -> 2.0"
    assert planned["select"] == "distill changed"
    assert ran(session.run(spec)) == set(planned) == AFTER_DISTILL


def test_another_student_or_seed_reuses_the_teacher(session, project):
    planned = to_run(session, write_spec(project, seed=1, student={"model": "mlp_800"}, distill={"epochs": 1}))
    assert set(planned) == AFTER_DISTILL | {"resolve", "baseline"}


def test_a_gate_reruns_no_model(session, project):
    assert set(to_run(session, write_spec(project, gates={"min_accuracy": 0.5}))) == {"bundle", "report"}


def edit_keeping_the_time(photos):
    path = photos / "red/red0.png"
    before = path.stat()
    picture("red", 999).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (edit_keeping_the_time, "images changed"),
        (lambda photos: (photos / "red/red0.png").rename(photos / "blue/red0.png"), "labels or splits changed"),
    ],
)
def test_one_image_reruns_what_depends_on_it(session, project, change, reason):
    session.run(project / "spec.json")
    change(project / "photos")
    planned = to_run(session, project / "spec.json")
    assert reason in planned["data"]
    assert {"teacher", "targets", "baseline"} | AFTER_DISTILL <= set(planned)


def test_until_and_force(session, project):
    assert ran(session.run(project / "spec.json", force=["latency"])) == {"latency", "bundle", "report"}
    assert ran(session.run(project / "spec.json", force=["latency"], until="latency")) == {"latency"}
    assert ran(session.run(project / "spec.json")) == {"bundle", "report"}
    result = session.run(write_spec(project, seed=3), until="distill")
    assert [stage.name for stage in result.stages if stage.state == "ran"] == ["distill"]
    assert result.model is None
    assert 'Did you mean "distill"' in session.run(project / "spec.json", until="distil").error


def flip_a_bit(folder):
    path = folder / "model.safetensors"
    content, before = bytearray(path.read_bytes()), path.stat()
    content[-5] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        shutil.rmtree,
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: (folder / "manifest.json").write_text("{"),
    ],
)
def test_a_damaged_stage_is_rebuilt_to_the_same_bits(session, project, damage):
    folder = stage_folder(project, "distill")
    weights = (folder / "model.safetensors").read_bytes()
    damage(folder)
    assert ran(session.run(project / "spec.json")) == {"distill"}
    assert (folder / "model.safetensors").read_bytes() == weights


def test_a_sweep_shares_its_teacher(session, project):
    result = session.run(write_spec(project, sweep={"distill.temperature": [4, 2]}))
    assert [ran(cell) for cell in result.runs] == [set(), AFTER_DISTILL]
    assert len({cell.model for cell in result.runs}) == 2
    assert set(result.to_json()) == {"status", "runs", "report", "comparison"}


def test_gc_takes_only_its_own_outdated_files(session, project):
    old = stage_folder(project, "distill")
    session.run(write_spec(project, distill={"temperature": 2}))
    mine = [old / "notes.txt", project / ".kdpipe/notes.txt", project / ".kdpipe/stages/mine"]
    for path in mine:
        path.write_text("mine")
    listed = kdpipe.gc(project / "spec.json")
    assert {item.path.name.split("-")[0] for item in listed} == AFTER_DISTILL
    assert (old / "model.safetensors").exists()
    kdpipe.gc(project / ".kdpipe", delete=True)
    assert not any(item.path.exists() for item in listed)
    assert (
        sum(
            path.is_file() and path.stat().st_size == 4 and path.read_bytes() == b"mine"
            for path in (project / ".kdpipe").rglob("*")
        )
        == 3
    )
    assert ran(session.run(project / "spec.json")) == set()


def test_other_folders_and_newer_stores_are_refused(session, project):
    assert "not a kdpipe store" in session.run(project / "spec.json", store=project / "photos").error
    (project / ".kdpipe/kdpipe-store-v1").rename(project / ".kdpipe/kdpipe-store-v2")
    assert "newer kdpipe" in session.run(project / "spec.json").error


def test_gc_keeps_a_delivered_run_after_a_partial_or_refused_one(session, project):
    session.run(project / "spec.json", until="data")
    (project / "photos/red/broken.png").touch()
    assert session.run(project / "spec.json").status == "invalid"
    assert kdpipe.gc(project / "spec.json") == []


def test_another_fit_retrains_the_teacher(session, project):
    assert "teacher" in to_run(session, write_spec(project, data={"fit": "crop"}))


def test_outputs_inside_the_data_are_not_taken_for_data(session, project):
    ran(session.run(project / "spec.json", out=project / "photos/results"))
    assert ran(session.run(project / "spec.json", out=project / "photos/results")) == set()
