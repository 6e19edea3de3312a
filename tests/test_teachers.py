import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CLASSES, bare_job, built, facts, photos, ran, saved_network, stage_folder, write_spec
from safetensors.torch import load_file, save_file

from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.facts.data import Augmentation
from kdpipe.facts.models import ModelFacts
from kdpipe.record import from_json
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.inference import eager
from kdpipe.training.machine import Machine

OWN_MODEL = """
from torch import nn
from blocks import WIDTH

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(3, WIDTH, 5, 4), nn.Dropout(0.1)
        self.fc = nn.Linear(WIDTH * 25, num_classes)

    def forward(self, x):
        print("chatter")
        return self.fc(self.drop(self.conv(x).relu().view(x.size(0), -1)))
"""


@pytest.fixture
def state(finished):
    return load_file(stage_folder(finished, "teacher") / "model.safetensors")


@pytest.fixture
def with_weights(session, project):
    known = facts(project, "teacher")["blueprint"]

    def run(finetune=None, **more):
        teacher = {"model": "cifar_resnet8", "weights": "w.pt", "mean": known["mean"], "std": known["std"]}
        teacher |= {"image_size": known["size"]} | more
        changes = {} if finetune is None else {"finetune": finetune}
        return session.run(write_spec(project, teacher=teacher, **changes), until="targets")

    return run


def reordered(state, order):
    return state | {key: state[key][order] for key in ("fc.weight", "fc.bias")}


def stored_logits(folder):
    head = np.load(stage_folder(folder, "targets") / "head.npz")
    return (np.load(stage_folder(folder, "targets") / "view-0.npy") @ head["weight"].T + head["bias"]).tolist()


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda s, path: torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in s.items()}}, path),
        lambda s, path: torch.save({"state_dict": {f"model.{k}": v for k, v in s.items()}}, path),
    ],
)
def test_weights_load_as_people_save_them(with_weights, finished, project, state, save):
    save(state, project / "w.pt")
    assert "targets" in ran(with_weights())
    assert stored_logits(project) == stored_logits(finished)


def test_weights_load_strictly(with_weights, project, state):
    del state["layer2.0.conv1.weight"]
    torch.save(state, project / "w.pt")
    assert "missing: layer2.0.conv1.weight" in with_weights().error


def test_a_pickle_is_never_run(with_weights, project):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(project / "ran"),)

    torch.save({"state_dict": MakesFolder()}, project / "w.pt")
    result = with_weights()
    assert (result.status, "never runs a pickle" in result.error) == ("invalid", True)
    assert not (project / "ran").exists()


def test_classes_are_mapped_by_name(with_weights, finished, project, state):
    torch.save(reordered(state, [2, 0, 0, 1]), project / "w.pt")
    assert "finetune" not in ran(with_weights(classes=["red", "other", "blue", "green"]))
    assert stored_logits(project) == stored_logits(finished)


def test_an_unstated_order_is_refused_with_the_likely_one(with_weights, project, state):
    torch.save(reordered(state, [1, 0, 2]), project / "w.pt")
    result = with_weights()
    assert result.status == "invalid"
    assert json.dumps(["green", "blue", "red"]) in result.error


def test_another_number_of_classes_is_adapted_or_refused(with_weights, project, state):
    torch.save(reordered(state, [0, 1, 2, 2, 1]), project / "w.pt")
    assert "5 outputs are not the data's 3" in with_weights(finetune=False).error
    assert "finetune" in ran(with_weights())


@pytest.mark.parametrize("layers", ["head", "last", "all"])
def test_finetuning_changes_only_the_layers_asked_for(with_weights, project, state, layers):
    torch.save(state, project / "w.pt")
    ran(with_weights(finetune={"layers": layers} | ({} if layers == "head" else {"epochs": 1})))
    tuned = load_file(stage_folder(project, "finetune") / "model.safetensors")
    changed = {key.split(".")[0] for key in state if not torch.equal(state[key], tuned[key])}
    last = {"fc", "layer2", "layer3"}
    assert changed == {"head": {"fc"}, "last": last, "all": last | {"conv1", "bn1", "layer1"}}[layers]
    assert facts(project, "targets")["val"]["top1"] > 0.8


def test_a_teacher_near_chance_stops_the_run(with_weights, project, state):
    torch.save(state | {"fc.weight": 0 * state["fc.weight"]}, project / "w.pt")
    result = with_weights()
    assert (result.status, "chance is 33.3%" in result.error, "teacher.mean" in result.error) == ("invalid", True, True)


def test_a_changed_weights_file_reruns_what_depends_on_it(with_weights, project, state):
    torch.save(state, project / "w.pt")
    with_weights()
    torch.save(state | {"fc.bias": state["fc.bias"] + 1}, project / "w.pt")
    result = with_weights()
    assert {stage.name for stage in result.stages if stage.state == "ran"} == {"resolve", "teacher", "targets"}


def test_a_teacher_from_other_data_is_adapted(session, project):
    photos(project / "other", 20, start=100, classes=CLASSES[:2])
    result = session.run(
        write_spec(project, teacher={"model": "lenet5", "data": "other", "epochs": 2}), until="targets"
    )
    assert {"teacher_data", "teacher", "finetune"} <= ran(result)
    assert facts(project, "targets")["val"]["top1"] > 0.8


def test_a_delivered_file_can_teach(session, project):
    (project / "runs/spec/bundle/student.onnx").rename(project / "t.onnx")
    before = json.loads((project / "runs/spec/results.json").read_bytes())["accuracy"]["onnx"]
    result = session.run(write_spec(project, teacher={"model": "t.onnx"}))
    assert (result.accuracy["teacher"], "teacher" in result.latency_ms) == (before, True)


def test_own_model_code_and_what_it_imports_are_part_of_the_key(session, project):
    (project / "mine.py").write_text(OWN_MODEL)
    (project / "blocks.py").write_text("WIDTH = 4")
    spec = write_spec(project, student={"model": "mine.py:Net"})
    small = session.run(spec).model.stat().st_size
    (project / "blocks.py").write_text("WIDTH = 8")
    result = session.run(spec)
    assert {"distill", "baseline"} <= ran(result)
    assert not {"teacher", "targets"} & ran(result)
    assert result.model.stat().st_size > small


def test_a_student_that_cannot_be_exported_is_refused_before_training(session, project):
    (project / "mine.py").write_text(OWN_MODEL.replace("self.conv(x)", "self.conv(x.cummax(2)[0])"))
    (project / "blocks.py").write_text("WIDTH = 4")
    result = session.run(write_spec(project, student={"model": "mine.py:Net"}))
    assert (result.status, result.stages[-1].name, "cummax" in result.error) == ("invalid", "resolve", True)


@pytest.mark.parametrize("model", ["timm:test_vit", "torchvision:squeezenet1_1"])
def test_library_models_teach_at_their_own_size(session, project, model):
    teacher = {"model": model, "epochs": 1, "image_size": 48, "check": False}
    result = session.run(write_spec(project, teacher=teacher, init={"method": "fsp", "epochs": 1}), until="distill")
    assert "init" in ran(result)
    assert facts(project, "teacher")["blueprint"]["size"] == [48, 48]


def test_an_unstated_normalisation_is_found(session, project):
    teacher = {"model": "cifar_resnet8", "epochs": 3, "batch_size": 16, "mean": 0, "std": 1 / 255}
    session.run(write_spec(project, teacher=teacher), until="teacher")
    (stage_folder(project, "teacher") / "model.safetensors").rename(project / "w.safetensors")
    session.run(write_spec(project, teacher={"model": "cifar_resnet8", "weights": "w.safetensors"}), until="teacher")
    assert facts(project, "teacher")["blueprint"]["std"] == [1 / 255]


def test_a_model_that_returns_probabilities_is_refused(session, project):
    (project / "mine.py").write_text(OWN_MODEL.replace("-1)))", "-1))).softmax(1)"))
    (project / "blocks.py").write_text("WIDTH = 4")
    assert "final softmax" in session.run(write_spec(project, teacher={"model": "mine.py:Net"})).error


@pytest.mark.parametrize(("bfloat16", "convolutional"), [(False, True), (False, False), (True, False)])
def test_a_faster_teacher_keeps_its_answers(finished, tmp_path, bfloat16, convolutional):
    network, train = saved_network(stage_folder(finished, "teacher")), Images(stage_folder(finished, "data"), "train")
    model = replace(
        from_json(ModelFacts, facts(finished, "resolve")["teachers"][0]), flops=10**9, convolutional=convolutional
    )
    frozen = FrozenTeacher(network, model, Machine(torch.device("cpu"), bfloat16), train, 10**6, bare_job(tmp_path))
    views = Views(train.pixels(slice(20))).render(network.size, torch.device("cpu"))
    exact = eager(network.trunk())(views)
    assert (frozen.fastest(views) - exact).norm() < 0.05 * exact.norm()
    assert ("bfloat16" if bfloat16 else "int8") in frozen.engine


@pytest.mark.parametrize("model", ["cifar_resnet14", "timm:test_vit"])
def test_last_blocks_learn_on_stored_views_and_hand_their_features_on(session, project, model):
    teacher = {"model": model, "epochs": 1, "batch_size": 16, "image_size": 32, "check": False}
    changes = {"finetune": {"layers": "last", "epochs": 2}, "distill": {"views": 2}}
    result = session.run(write_spec(project, teacher, **changes), until="targets")
    assert "finetune" in ran(result)
    before, after = (saved_network(built(project, result, name)) for name in ("teacher", "finetune"))
    changed = [not a.equal(b) for a, b in zip(before.state_dict().values(), after.state_dict().values(), strict=True)]
    assert not any(changed[: len(changed) // 3]) and all(changed[-8:-3])
    train = Images(built(project, result, "data"), "train")
    view = Views(train.pixels(), Augmentation(True, True), None, 1).render(after.size, torch.device("cpu"))
    stored = torch.from_numpy(np.load(built(project, result, "targets") / "view-1.npy"))
    assert torch.allclose(stored, after.trunk()(view), atol=0.03, rtol=0.02)
