import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import CLASSES, facts, job_of, photos, ran, saved_network, stage_folder, write_spec
from onnx import numpy_helper

from kdpipe.data.images import Images
from kdpipe.device.predict import Classifier
from kdpipe.export.formats.float import FORMAT
from kdpipe.export.qdq_graph import QdqGraph
from kdpipe.export.scoring import check_parity
from kdpipe.export.tracing import ExportError
from kdpipe.facts.delivery import FileFacts, Int8Search, Timing
from kdpipe.facts.training import Scores
from kdpipe.recipe.delivery import choose
from kdpipe.specs.model import Gates
from kdpipe.tasks.quantize import Search

INT8 = {"student": {"model": "cifar_resnet8"}, "baseline": False, "data": {"image_size": [20, 28], "fit": "crop"}}
WITHOUT_KDPIPE = """
import runpy, sys
sys.modules.update(torch=None, kdpipe=None)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def quantised(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    photos(folder / "photos", side=40)
    ran(session.run(write_spec(folder, **INT8, export={"int8": True})))
    return folder


def on_device(folder, *arguments, python=sys.executable):
    script = folder / "predict.py"
    return subprocess.run([python, "-c", WITHOUT_KDPIPE, script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["student.onnx", "student.float.onnx"])
def test_the_file_keeps_the_contract(quantised, name):
    path = quantised / "runs/spec/bundle" / name
    model, classifier = onnx.load(path), Classifier(path)
    (entry,) = classifier.session.get_inputs()
    assert (entry.name, entry.type, entry.shape) == ("image", "tensor(uint8)", ["batch", 20, 28, 3])
    assert (classifier.labels, classifier.metadata["fit"]) == (list(CLASSES), "crop")
    assert (model.ir_version, [(each.domain, each.version) for each in model.opset_import]) == (8, [("", 17)])
    assert not any(place.encode() in path.read_bytes() for place in (str(quantised), "site-packages", ".py"))
    logits, probabilities = classifier.session.run(
        ["logits", "probabilities"], {"image": classifier.synthetic_frames(5)}
    )
    expected = torch.softmax(torch.from_numpy(logits) / facts(quantised, "export")["temperature"], 1)
    assert np.allclose(probabilities, expected, atol=1e-5)


def test_int8_weights_cannot_saturate(quantised):
    tensors = [
        numpy_helper.to_array(t) for t in onnx.load(quantised / "runs/spec/bundle/student.onnx").graph.initializer
    ]
    assert 60 <= max(np.abs(values.astype(int)).max() for values in tensors if values.dtype == np.int8) <= 64


def test_the_device_gives_the_evaluations_answers(quantised):
    rows = list(csv.DictReader((quantised / "runs/spec/predictions.csv").read_text("utf-8-sig").splitlines()))
    lines = on_device(quantised / "runs/spec/bundle", quantised / "photos").stdout.splitlines()
    answers = {path: rest for path, *rest in (line.split("\t") for line in lines)}
    assert len(answers) == 120 > len(rows) > 0
    assert all(answers[str(quantised / "photos" / row["image"])] == [row["label"], row["probability"]] for row in rows)


def test_the_bundle_checks_itself(project):
    bundle = project / "runs/spec/bundle"
    assert {path.name for path in bundle.iterdir()} == {
        "student.onnx",
        "labels.txt",
        "predict.py",
        "reference.json",
        "MODEL_CARD.md",
    }
    assert on_device(bundle, "--check").stdout == "ok\n"
    reference = json.loads((bundle / "reference.json").read_bytes())
    assert reference["student.onnx"]["sha256"] in (bundle / "MODEL_CARD.md").read_text()
    reference["student.onnx"]["logits"][0][0] += 1
    (bundle / "reference.json").write_text(json.dumps(reference))
    assert on_device(bundle, "--check").returncode == 1


def test_the_devices_timings_decide_the_gate(session, project):
    on_device(project / "runs/spec/bundle", "--benchmark", project / "pi.json")
    timings = json.loads((project / "pi.json").read_bytes())
    slow = {"hardware": "A slow board", "latency_ms": {name: {"p50": 80, "p95": 90} for name in timings["latency_ms"]}}
    (project / "pi.json").write_text(json.dumps(slow))
    result = session.run(write_spec(project, export={"device_timings": "pi.json"}, gates={"max_latency_ms": 50}))
    assert (result.status, result.latency_ms["onnx"], ran(result)) == ("gate_missed", 80, {"bundle", "report"})
    assert "A slow board" in result.report.read_text()
    assert "has no figure for" in session.run(project / "spec.json", overrides={"student.model": "lenet5"}).error


@pytest.mark.parametrize(
    ("int8_ms", "accurate", "size_gate", "chosen"),
    [
        (1, True, None, "int8"),
        (1.9, True, None, "float"),
        (1, False, None, "float"),
        (3, True, 5, "int8"),
        (3, False, 5, "float"),
    ],
)
def test_auto_delivers_int8_only_when_it_is_accurate_and_of_use(int8_ms, accurate, size_gate, chosen):
    def file(size_mb, ms):
        scores = Scores(top1=1.0, balanced_accuracy=1.0, error=0.0)
        return FileFacts(**vars(scores), val=scores, size_mb=size_mb, architecture="", latency=Timing(ms, ms))

    files = {"float": file(8, 2), "int8": file(2, int8_ms)}
    assert (
        choose(files, Int8Search(accurate=accurate, loss=0.0), "auto", Gates(max_size_mb=size_gate), True)[0] == chosen
    )


@pytest.mark.parametrize("export", [{"opset": 13, "input": "float_nchw", "batch": 2, "int8": True}, {"fp16": True}])
def test_accelerator_forms(session, project, export):
    result = session.run(write_spec(project, export=export))
    assert result.accuracy["onnx"] == result.accuracy["student"]
    model = onnx.load(result.model)
    if "fp16" in export:
        assert result.model.stat().st_size < 0.6 * result.model.with_name("student.float.onnx").stat().st_size
    else:
        assert model.opset_import[0].version == 13
        assert Classifier(result.model).session.get_inputs()[0].shape == [2, 3, 24, 24]
    assert on_device(result.model.parent, project / "photos/red/red1.png").stdout.split("\t")[1] == "red"


def test_parity_fails_for_other_weights(finished):
    network = saved_network(stage_folder(finished, "baseline"))
    frames = Images(stage_folder(finished, "data"), "val").pixels()
    with pytest.raises(ExportError, match="differ from PyTorch"):
        check_parity(FORMAT, (finished / "runs/spec/bundle/student.onnx").read_bytes(), network, frames)


def test_the_simulated_graph_computes_what_the_int8_file_does(quantised):
    content, frames = (
        (quantised / "runs/spec/bundle/student.onnx").read_bytes(),
        Images(stage_folder(quantised, "frames"), "val").pixels(),
    )
    graph, real = QdqGraph(content), Classifier(content).run(frames, "logits")
    assert np.abs(graph(torch.from_numpy(frames).permute(0, 3, 1, 2).float()).detach().numpy() - real).max() < 0.03
    assert (Classifier(graph.content()).run(frames, "logits") == real).all()


def test_repair_runs_when_no_recipe_is_accurate_enough(quantised, tmp_path):
    job = job_of(quantised / "spec.json", "quantize", tmp_path)
    job.settings = replace(job.settings, max_loss=-1, flops=10**12)
    _, found = (search := Search(job)).run()
    recipes = [trial.recipe for trial in found.tried]
    assert not found.accurate
    assert any("in float" in recipe for recipe in recipes)
    assert sum("repaired" in recipe for recipe in recipes) == 2
    # The best file has too little error left to show a repair.
    worst = max(found.tried[:3], key=lambda trial: trial.divergence)
    search._try_repair(worst, 800)
    assert search.tried[-1].divergence < worst.divergence
    (tmp_path / "brief").mkdir()
    brief = replace(
        job_of(quantised / "spec.json", "quantize", tmp_path / "brief"), settings=replace(job.settings, thorough=False)
    )
    assert [trial.recipe for trial in Search(brief).run()[1].tried] == recipes[:-2]


def test_an_automatic_student_fits_the_budget_or_says_what_would(session, project):
    auto = {"student": {"model": "auto", "pretrained": False}, "data": {"image_size": 32}, "distill": {"epochs": 1}}
    impossible = session.run(write_spec(project, **auto, gates={"max_size_mb": 0.01}))
    assert (impossible.status, "The nearest is lenet5 32x32" in impossible.error) == ("invalid", True)
    result = session.run(write_spec(project, **auto, gates={"max_size_mb": 0.5}))
    assert result.status == "ok"
    assert [line.split()[0] for line in result.details["considered"] if line.endswith("chosen")] == ["cifar_resnet8"]

    session.run(project / "spec.json", until="budget")
    names = [Classifier(path).metadata["architecture"] for path in (project / "runs/spec/candidates").glob("*.onnx")]
    slow = {name: dict.fromkeys(("p50", "p95"), 2 if "lenet5" in name else 60) for name in names}
    (project / "pi.json").write_text(json.dumps({"hardware": "A slow board", "latency_ms": slow}))
    planned = session.plan(
        write_spec(project, **auto, gates={"max_latency_ms": 50}, export={"device_timings": "pi.json"})
    )
    assert planned.recipe["student"].startswith("lenet5")


@pytest.mark.skipif("KDPIPE_OLD_RUNTIME" not in os.environ, reason="set it to a Python that has onnxruntime 1.15")
def test_an_old_runtime_gives_the_same_answers(quantised):
    done = on_device(quantised / "runs/spec/bundle", "--check", python=os.environ["KDPIPE_OLD_RUNTIME"])
    assert done.stdout == "ok\n", done.stderr


@pytest.mark.skipif("KDPIPE_WEB_RUNTIME" not in os.environ, reason="set it to a node_modules with onnxruntime-web")
@pytest.mark.parametrize("name", ["student.onnx", "student.float.onnx"])
def test_the_web_runtime_gives_the_same_answers(quantised, name):
    path = quantised / "runs/spec/bundle" / name
    frames = Images(stage_folder(quantised, "frames"), "test").pixels()
    request = json.dumps({"model": str(path), "shape": frames.shape, "pixels": frames.ravel().tolist()})
    environment = os.environ | {"NODE_PATH": os.environ["KDPIPE_WEB_RUNTIME"]}
    printed = subprocess.check_output(
        ["node", Path(__file__).with_name("web_runtime.cjs")], input=request, text=True, env=environment
    )
    assert np.abs(np.array(json.loads(printed)) - Classifier(path).run(frames).ravel()).max() < 0.02
