import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import photos, ran, write_spec

import kdpipe
from kdpipe.labels.single import KIND, threshold_for
from kdpipe.record import to_json
from kdpipe.report import verdict


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_missed_gate_leaves_the_passed_bundle(session, project):
    before = snapshot(project / "runs/spec/bundle")
    result = session.run(write_spec(project, gates={"max_size_mb": 0.001, "min_recall": {"red": 0.1}}))
    assert result.status == "gate_missed"
    assert [(gate["name"], gate["passed"]) for gate in result.details["gates"]] == [
        ("min_recall of red", True),
        ("max_size_mb", False),
    ]
    assert result.model == project / "runs/spec/rejected/student.onnx"
    assert snapshot(project / "runs/spec/bundle") == before
    session.run(write_spec(project))
    assert not result.model.parent.exists()


def test_a_student_at_chance_misses_a_gate(session, project):
    before = snapshot(project / "runs/spec/bundle")
    result = session.run(write_spec(project, distill={"lr": 1e-9, "epochs": 1}, baseline=False))
    assert (result.status, result.model) == ("gate_missed", project / "runs/spec/rejected/student.onnx")
    (gate,) = result.details["gates"]
    assert gate["value"] == result.details["files"]["float"]["val"]["balanced_accuracy"] < gate["limit"] == 0.4333
    assert f"at chance: its balanced accuracy on {result.images['val']} validation images" in result.notes[0]
    assert snapshot(project / "runs/spec/bundle") == before


def test_always_the_commonest_class_is_chance_whatever_its_top_1():
    scores = KIND.scores(np.tile([1.0, 0], (100, 1)), np.array([0] * 95 + [1] * 5))
    assert verdict.chance_gate(scores, ["good", "flawed"])
    assert not verdict.chance_gate(replace(scores, balanced_accuracy=0.61), ["good", "flawed"])


def test_the_replaced_bundle_outlives_gc_and_reruns(session, project):
    out, before = project / "runs/spec", snapshot(project / "runs/spec/bundle")
    session.run(write_spec(project, seed=1, baseline=False))
    assert snapshot(out / "bundle") != before == snapshot(out / "previous")
    kdpipe.gc(project / "spec.json", delete=True)
    for gates, status in (({}, "ok"), ({"max_size_mb": 9}, "ok"), ({"max_size_mb": 0.001}, "gate_missed")):
        assert session.run(write_spec(project, seed=1, baseline=False, gates=gates)).status == status
        assert snapshot(out / "previous") == before


def test_edits_are_kept_and_cannot_reach_the_store(session, project):
    bundle = project / "runs/spec/bundle"
    before = snapshot(bundle)
    (bundle / "student.onnx").write_bytes(b"edited")
    (bundle / "mine.txt").write_bytes(b"mine")
    assert ran(session.run(project / "spec.json")) == set()
    assert snapshot(bundle) == before | {"student.onnx.edited-1": b"edited", "mine.txt": b"mine"}


def test_someone_elses_file_is_never_overwritten(session, project):
    (project / "site").mkdir()
    (project / "site/report.html").write_text("mine")
    result = session.run(project / "spec.json", out=project / "site")
    assert (result.status, result.stages) == ("invalid", [])
    assert (project / "site/report.html").read_text() == "mine"


def test_names_stay_text_and_unreadable_images_are_counted(session, tmp_path):
    names = {"red": "<img src=x onerror=a()>", "green": "=1+1", "blue": "$\\x$ [b]{{7*7}}"}
    photos(tmp_path / "photos", 15)
    for old, new in names.items():
        (tmp_path / "photos" / old).rename(tmp_path / "photos" / new)
    (tmp_path / "photos/=1+1/<b>.jpg").write_text("broken")
    result = session.run(write_spec(tmp_path, name="a&b", data={"skip_unreadable": True}, distill={"method": "labels"}))
    page = result.report.read_text()
    assert "<img src=x" not in page and "<b>.jpg" not in page and "http" not in page.replace("http-equiv", "")
    assert all(text in page for text in ("&lt;img src=x", "{{7*7}}", "<h1>a&amp;b", "1 unreadable images were skipped"))
    rows = list(csv.reader(result.report.with_name("predictions.csv").read_text("utf-8-sig").splitlines()))
    assert "'=1+1" in {row[3] for row in rows}
    assert not any(cell.startswith("=") for row in rows for cell in row)
    assert (result.model.parent / "labels.txt").read_text().splitlines() == sorted(names.values())


def test_results_hold_every_score(finished):
    results = json.loads((finished / "runs/spec/results.json").read_bytes())
    assert set(results["accuracy"]) == {"teacher", "baseline", "student", "onnx"}
    assert min(results["accuracy"].values()) > 0.8
    assert set(results["details"]["scores"]["student"]) >= {"top5", "balanced_accuracy", "recall", "agreement"}
    assert all(0 < timing["p50"] <= timing["p95"] for timing in results["details"]["latencies"].values())


def test_always_good_scores_half_in_balanced_accuracy():
    scores = KIND.scores(np.tile([1.0, 0, -1], (100, 1)), np.array([0] * 95 + [1] * 5), in_full=True)
    assert (scores.top1, scores.balanced_accuracy, scores.recall) == (0.95, 0.5, [1, 0, None])


def test_the_gains_interval_covers_the_true_gain_nineteen_times_in_twenty():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        case = random.choice(4, 300, p=[0.8, 0.07, 0.03, 0.1])  # both right, only ours, only the baseline, neither
        gain = KIND.gain(np.eye(2)[(case > 1) * 1], np.eye(2)[case % 2], np.zeros(300, int))
        covered += gain.low <= 0.04 <= gain.high
    assert 930 <= covered <= 975


def test_the_temperature_undoes_overconfidence():
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(5000, 4))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    assert KIND.fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.06)
    assert KIND.calibration_error(logits, labels) < 0.03 < 0.1 < KIND.calibration_error(3 * logits, labels)


def test_a_threshold_is_chosen_on_validation_and_scored_on_test():
    val = np.array([0.9, 0.7, 0.5, 0.25, 0.1]), np.array([1, 1, 1, 1, 0], bool)
    test = np.array([0.6, 0.4, 0.55, 0.1]), np.array([1, 1, 0, 0], bool)
    assert to_json(threshold_for("flawed", 0.75, val, test)) == {
        "class": "flawed",
        "wanted": 0.75,
        "threshold": 0.5,
        "recall": 0.5,
        "false_alarms": 0.5,
    }
