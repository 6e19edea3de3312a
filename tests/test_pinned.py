"""Keys and seeded results stay as recorded. pins.py says how to record them again."""

import json
import re

import pytest
from helpers import command
from pinned_runs import ROOT, RUNS, opened
from pins import PINNED, RECORD_AGAIN, measure, moved_keys, record, stale_results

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
