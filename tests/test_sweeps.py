import csv
import json
import statistics
from dataclasses import replace

import pytest
from helpers import command, write_spec

import kdpipe
from kdpipe.facts.delivery import BundleFacts
from kdpipe.record import from_json, to_json
from kdpipe.report import comparison, verdict
from kdpipe.stages import resolve


def built_in(result):
    return [stage.name for run in result.runs for stage in run.stages if stage.state in ("ran", "resumed")]


def test_a_sweep_builds_shared_stages_once_survives_a_failure_and_compares(session, project):
    for stage in project.glob(".kdpipe/stages/t*"):
        (stage / "facts.json").unlink()
    sweep = {"distill.lr": [0.02, 0.03, 1e12], "seed": [1, 2]}
    spec = write_spec(project, sweep=sweep, distill={"optimizer": "sgd"}, name="=sweep")
    result = session.run(spec, workers=2, tensorboard=project / "curves")
    assert [run.status for run in result.runs] == ["ok"] * 4 + ["failed"] * 2
    counts = [built_in(result).count(name) for name in ("teacher", "targets", "baseline", "distill")]
    assert (result.status, counts) == ("failed", [1, 1, 4, 4])
    again = session.run(spec)
    assert not built_in(again) and [run.status for run in again.runs] == [run.status for run in result.runs]

    groups = {group["name"]: group for group in result.details["groups"]}
    tests = [run.accuracy["onnx"] for run in result.runs[:2]]
    assert groups["distill.lr=0.02"]["test"] == {"mean": statistics.fmean(tests), "sd": statistics.stdev(tests)}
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


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_cells_keys_are_those_of_its_spec_alone(session, project, monkeypatch, pretrained):
    def keys(result):
        return {stage.name: stage.id for stage in result.stages}

    def plan(*arguments, resolved=resolve.plan):
        models = yield from resolved(*arguments)
        return replace(models, student=replace(models.student, pretrained=pretrained))

    # The model that weighs the augmentations is the student, if that is pretrained.
    monkeypatch.setattr(resolve, "plan", plan)
    models, data = ["lenet5_half", "lenet5"], {"augment": {}}
    first, second = map(keys, session.plan(write_spec(project, data=data, sweep={"student.model": models})).runs)
    assert second == keys(session.plan(write_spec(project, data=data, student={"model": models[1]})))
    assert first["augment"] != second["augment"] if pretrained else first["teacher"] == second["teacher"]


@pytest.fixture
def results(finished):
    def make(name, val, test=0.9, ms=1, data="same", recall=None, balanced=None, **limits):
        result = json.loads((finished / "runs/spec/results.json").read_bytes())
        details = result["details"]
        scores = {"top1": val, "balanced_accuracy": balanced or val, "error": 0.0, "recall": recall or [val] * 3}
        latency = {"p50": ms, "p95": ms}
        details["files"]["float"] |= {"val": scores, "top1": test, "recall": [test] * 3, "latency": latency}
        details["variant"] |= {"settings": name, "data": data}
        details["limits"] |= limits
        facts = from_json(BundleFacts, details)
        details["gates"] = to_json(verdict.gates(facts.files["float"], facts.limits, details["classes"]))
        passed = all(gate["passed"] for gate in details["gates"])
        return result | {"name": name, "status": "ok" if passed else "gate_missed"}

    return make


def recommended(runs):
    return (comparison.compare(runs)["recommended"] or {}).get("name")


def test_validation_recommends_among_those_that_meet_the_gates(results):
    runs = [
        results("too slow", 0.99, 0.99, 9, max_latency_ms=5),
        results("<b>best</b>", 0.9, 0.7, 3),
        results("lucky on test", 0.85, 0.98, 4),
        results("quick", 0.8, 0.8, 1),
    ]
    compared = comparison.compare(runs)
    assert compared["recommended"]["name"] == "<b>best</b>"
    assert [group["name"] for group in compared["groups"] if not group["pareto"]] == ["lucky on test"]
    assert b"<b>" not in comparison.files(compared, "<b>")[comparison.PAGE]
    assert recommended([*runs, results("easy", 1, 1, 1, data="other")]) is None


@pytest.mark.parametrize("tests", [(0.5, 0.99), (0.99, 0.5)])
def test_test_scores_recommend_nothing(results, tests):
    def best(vals=(0.9, 0.85), **limits):
        recalls = [[1.0, None, 0.7], [0.85, None, 0.85]]
        return recommended(
            [results(name, vals[n], tests[n], recall=recalls[n], **limits) for n, name in enumerate("ab")]
        )

    assert (best(min_accuracy=0.8), best(min_accuracy=0.95), best(vals=(0.4, 0.3))) == ("a", None, None)
    assert (best(min_recall=0.8), best(min_recall={"red": 0.8}), best(min_recall={"blue": 0.8})) == ("b", "b", "a")


def test_unbalanced_data_is_ranked_by_balanced_accuracy(results):
    runs = [results("misses the rare class", 0.95, balanced=0.6), results("sees it", 0.9)]
    assert recommended(runs) == "misses the rare class"
    for run in runs:
        run["details"]["unbalanced"] = True
    assert recommended(runs) == "sees it"
    assert b"balanced validation" in comparison.files(comparison.compare(runs), "")[comparison.PAGE]


def test_results_without_validation_recall_still_compare(results):
    limits = {"min_accuracy": 0.8, "min_recall": 0.8}
    runs = [results("a", 0.9, 0.5, **limits), results("b", 0.85, **limits), results("c", 0.79, balanced=1, **limits)]
    for details in (run["details"] for run in runs):
        del details["limits"], details["unbalanced"], details["files"]["float"]["val"]["recall"]
    assert recommended(runs) == "a"
    assert "min_recall is not judged for a, b, c" in comparison.compare(runs)["notes"][-1]
