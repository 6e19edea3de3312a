import csv
import json
import statistics

import pytest
from helpers import command, write_spec

import kdpipe
from kdpipe.report import comparison


def built_in(result):
    return [stage.name for run in result.runs for stage in run.stages if stage.state in ("ran", "resumed")]


def test_a_sweep_builds_shared_stages_once_survives_a_failure_and_compares(session, project):
    for stage in project.glob(".kdpipe/stages/t*"):
        (stage / "facts.json").unlink()
    sweep = {"distill.lr": [0.004, 0.008, 1e12], "seed": [1, 2]}
    spec = write_spec(project, sweep=sweep, distill={"optimizer": "sgd"}, name="=sweep")
    result = session.run(spec, workers=2, tensorboard=project / "curves")
    assert [run.status for run in result.runs] == ["ok"] * 4 + ["failed"] * 2
    counts = [built_in(result).count(name) for name in ("teacher", "targets", "baseline", "distill")]
    assert (result.status, counts) == ("failed", [1, 1, 2, 4])
    again = session.run(spec)
    assert not built_in(again) and [run.status for run in again.runs] == [run.status for run in result.runs]

    groups = {group["name"]: group for group in result.details["groups"]}
    tests = [run.accuracy["onnx"] for run in result.runs[:2]]
    assert groups["distill.lr=0.004"]["test"] == {"mean": statistics.fmean(tests), "sd": statistics.stdev(tests)}
    assert "did not finish" in result.report.read_text()
    rows = list(csv.DictReader(result.report.with_suffix(".csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 4 and rows[0]["name"].startswith("'=sweep/")

    done = command("compare", spec, "runs/spec", "--json", cwd=project)
    assert sorted(len(group["runs"]) for group in json.loads(done.stdout)["groups"]) == [1, 2, 2]
    assert {path.suffix for path in (project / "comparison").glob("comparison.*")} == {".html", ".csv", ".json"}
    assert command("compare", "photos", cwd=project).returncode == 2

    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    curves = EventAccumulator(str(next((project / "curves" / result.runs[0].name).glob("distill-*"))))
    assert [event.step for event in curves.Reload().Tensors("val/top1")] == [1, 2, 3, 4]


def test_planning_a_sweep_counts_shared_stages_once(project):
    result = kdpipe.status(write_spec(project, sweep={"distill.temperature": [2, 3], "seed": [5]}))
    pending = [stage.name for run in result.runs for stage in run.stages if stage.state == "pending"]
    assert pending.count("baseline") == 2 and result.details["pending"] == len(pending) - 1


@pytest.fixture
def results(finished):
    def make(name, val, test, ms, passed=True, data="same"):
        result = json.loads((finished / "runs/spec/results.json").read_bytes())
        result["details"]["files"]["float"] |= {"val": {"top1": val}, "top1": test, "latency": {"p50": ms}}
        result["details"]["variant"] |= {"settings": name, "data": data}
        return result | {"name": name, "status": "ok" if passed else "gate_missed"}

    return make


def test_validation_recommends_among_those_that_meet_the_gates(results):
    runs = [
        results("too slow", 0.99, 0.99, 9, passed=False),
        results("<b>best</b>", 0.9, 0.7, 3),
        results("lucky on test", 0.85, 0.98, 4),
        results("quick", 0.8, 0.8, 1),
    ]
    compared = comparison.compare(runs)
    assert compared["recommended"]["name"] == "<b>best</b>"
    assert [group["name"] for group in compared["groups"] if not group["pareto"]] == ["lucky on test"]
    assert b"<b>" not in comparison.files(compared, "<b>")[comparison.PAGE]
    assert comparison.compare([*runs, results("easy", 1, 1, 1, data="other")])["recommended"] is None
