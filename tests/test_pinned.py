"""Keys and seeded results stay as recorded. pins.py says how to record them again.

The one-line spec is tested here too, since it needs the same session: a plain CPU with small default models.
"""

import json
import re

import numpy as np
import pytest
from helpers import built, command, facts_of, photos, picture, ran, save
from pinned_runs import ROOT, RUNS, opened
from pins import PINNED, RECORD_AGAIN, measure, moved_keys, record, stale_results
from safetensors.numpy import load_file
from small_hub import STUDENT, TEACHER, weights_file

import kdpipe

RECORDED = json.loads(PINNED.read_bytes())


@pytest.fixture(scope="module")
def pinned_project(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("pinned")) as project:
        yield project


def test_every_method_is_pinned():
    listed = {method["name"] for method in json.loads(command("methods", "--json", cwd=ROOT).stdout)["methods"]}
    used = {run.spec.get(block, {}).get("method") for run in RUNS.values() for block in ("init", "distill")}
    assert len(listed) > 20 and listed <= used


@pytest.mark.parametrize("name", RUNS)
def test_keys_and_results_are_as_recorded(pinned_project, name):
    ids, pins = measure(pinned_project, name)
    problems = stale_results(pins, RECORDED["stages"])
    if moved := moved_keys(ids, pins, RECORDED["runs"].get(name, {}), RECORDED["stages"]):
        problems += [f"Keys have changed, so users' stores will build these again. If that is meant, {RECORD_AGAIN}."]
    if problems:
        pytest.fail("\n".join(problems + moved), pytrace=False)


def test_one_line_adapts_a_teacher_and_distils_a_student(pinned_project, tmp_path):
    """The default models are small ones here, and the overrides only make the run short."""
    photos(tmp_path / "photos")
    (tmp_path / "spec.json").write_text(json.dumps({"data": {"path": "photos"}}))
    shorter = {"data.image_size": 32, "distill.views": 2, "baseline": False, "export.int8": False}
    result, hub = pinned_project.session.run(tmp_path / "spec.json", overrides=shorter), pinned_project.folder / "hub"
    assert {"teacher", "finetune", "targets", "distill", "report"} <= ran(result)
    assert TEACHER in result.recipe["teacher"] and STUDENT in result.recipe["student"]
    assert min(result.accuracy.values()) > 0.7

    def unchanged(stage, model):
        published, now = (
            load_file(weights_file(hub, model)),
            load_file(built(tmp_path, result, stage) / "model.safetensors"),
        )
        return {name: np.array_equal(now[name], published[name]) for name in published}

    assert {name for name, same in unchanged("finetune", TEACHER).items() if not same} == {
        "head.fc.weight",
        "head.fc.bias",
    }
    student = unchanged("distill", STUDENT)
    assert student["conv_stem.weight"] and student["bn1.running_mean"] and not student["conv_head.weight"]
    first, *_, last = (epoch["losses"] for epoch in facts_of(tmp_path, result, "distill")["history"])
    assert last["features"] < first["features"] and last["soft targets"] < first["soft targets"] / 2
    assert kdpipe.predict(result.model, [save(picture("red", 900), tmp_path / "new.png")])[0].label == "red"


def test_a_default_teacher_that_cannot_see_the_classes_is_given_up(pinned_project):
    ids = pinned_project.build(RUNS["fallback"])
    facts = json.loads((pinned_project.stages / ids["distill"] / "facts.json").read_bytes())
    assert "targets" in ids and list(facts["history"][0]["losses"]) == ["labels"]
    assert "labels alone" in facts["notes"][0]


def test_every_kind_of_stage_that_is_planned_has_a_pinned_result():
    planned = {re.sub(r"_\d+$", "", stage) for ids in RECORDED["runs"].values() for stage in ids}
    assert planned == {re.split("[-~]", stage_id)[0] for stage_id in RECORDED["stages"]}


def test_a_changed_result_is_recorded_only_under_a_new_key(tmp_path):
    def measured(key, loss):
        pin = {"task": "student:train", "revision": 1, "settings": {}, "inputs": {}, "result": {"loss": loss}}
        return {"kd": ({"distill": key}, {key: pin})}

    path = tmp_path / "pinned.json"
    record(measured("distill-1", 1.0), path)
    first = path.read_bytes()
    record(measured("distill-1", 1.0001), path)
    with pytest.raises(SystemExit, match="raise the revision of student:train, then record again"):
        record(measured("distill-1", 1.01), path)
    assert path.read_bytes() == first
    record(measured("distill-2", 1.01), path)
    assert json.loads(path.read_bytes())["stages"]["distill-2"]["result"] == {"loss": 1.01}
