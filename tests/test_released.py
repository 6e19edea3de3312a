"""What the released kdpipe wrote still works. released/make.py says how the fixture was made."""

import hashlib
import json
import tarfile
from pathlib import Path

import pytest
from helpers import CLASSES, command, ran

import kdpipe

ROOT = Path(__file__).parent.parent


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ROOT / "tests/released/project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "project"


def stored(folder):
    return {path.name for path in (folder / ".kdpipe/stages").iterdir()}


def results(folder, name):
    return json.loads((folder / f"runs/{name}/results.json").read_bytes())


def test_its_teacher_is_a_cache_hit_and_teaches_a_new_student(session, released):
    (teacher,) = (name for name in stored(released) if name.startswith("teacher-"))
    result = session.run(released / "spec.json", overrides={"seed": 1})
    assert "distill" in ran(result) and result.accuracy["onnx"] > 0.8
    assert [(stage.id, stage.state) for stage in result.stages if stage.name == "teacher"] == [(teacher, "cached")]
    old_and_new = kdpipe.compare([released / "int8.json", released / "spec.json"])
    assert {group["name"] for group in old_and_new["groups"]} == {"int8", "spec"}

    # Only the stages that the new run has replaced are garbage.
    needed = {stage.id for stage in result.stages} | {stage["id"] for stage in results(released, "int8")["stages"]}
    assert kdpipe.gc(released / "spec.json", delete=True)
    assert stored(released) == needed


def test_its_spec_runs_again_with_the_same_teacher(session, released):
    """Stages whose keys have changed since are built on those that are still cached, from their older facts."""
    before = results(released, "int8")["accuracy"]
    result = session.run(released / "int8.json")
    assert "teacher" not in ran(result)
    assert result.accuracy["teacher"] == before["teacher"] and result.accuracy["onnx"] > 0.8


@pytest.mark.parametrize("model", ["spec.json", "runs/int8", "runs/spec/bundle", "runs/int8/bundle/student.onnx"])
def test_its_models_predict_as_they_did(released, model):
    rows = (released / "runs" / ("int8" if "int8" in model else "spec") / "predictions.csv").read_text("utf-8-sig")
    names, labels, probabilities, _ = zip(*(row.split(",") for row in rows.splitlines()[1:]), strict=True)
    found = kdpipe.predict(released / model, [released / "photos" / name for name in names])
    assert tuple(each.label for each in found) == labels and set(labels) == set(CLASSES)
    assert [each.probability for each in found] == pytest.approx([float(p) for p in probabilities], abs=0.02)


def test_the_command_compares_its_runs_and_keeps_their_stages(released):
    done = command("compare", "spec.json", "runs/int8", "--json", cwd=released)
    scores = {group["name"]: group["test"]["mean"] for group in json.loads(done.stdout)["groups"]}
    assert scores == {name: results(released, name)["accuracy"]["onnx"] for name in ("spec", "int8")}
    before = stored(released)
    assert command("gc", "--delete", cwd=released).returncode == 0
    assert stored(released) == before


def test_the_released_example_of_an_own_method_is_unchanged():
    """test_every_method.py trains with this file, and users have copied it."""
    text = (ROOT / "examples/own_method/relations.py").read_text()
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "8fa375d86d5fa424"
