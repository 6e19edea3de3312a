import json
import os
import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from helpers import built, network, photos, ran, stage_folder, weights_after_a_stop
from safetensors.torch import load_file, save_file

import kdpipe
from kdpipe.data.feed import Rounds
from kdpipe.facts.training import Schedule
from kdpipe.job import ALONE
from kdpipe.methods.base import Teaching
from kdpipe.methods.dafl import Dafl
from kdpipe.methods.data_free import Balance, DataFree, Pool
from kdpipe.models.inherit import inherit
from kdpipe.specs.methods import METHODS
from kdpipe.tasks import data_free
from kdpipe.training.machine import Machine
from kdpipe.training.step import Step


@pytest.fixture(scope="module")
def folder(finished, tmp_path_factory):
    """It holds a teacher, and no images."""
    made = tmp_path_factory.mktemp("data-free")
    shutil.copy(stage_folder(finished, "teacher") / "model.safetensors", made / "teacher.safetensors")
    return made


def write(folder, method="data_free", weights="teacher.safetensors", width=4, **more):
    spec = {"teacher": {"model": "cifar_resnet8", "weights": weights, "classes": ["blue", "green", "red"]}}
    spec["distill"] = {"method": method, "epochs": 1, "batch_size": 16, "generator_width": width, "replays": 2}
    spec |= {"student": {"model": "lenet5_half"}, "export": {"int8": False}} | more
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder / "spec.json"


@pytest.mark.parametrize("method", ["dafl", "data_free"])
def test_a_teacher_alone_gives_a_student_that_resumes_exactly(session, folder, tmp_path, method):
    result = session.run(write(folder, method, export={"int8": method == "dafl"}))
    assert not ran(result) & {"data", "baseline"}
    assert result.accuracy == {} and any("Accuracy is unknown" in note for note in result.notes)
    page = result.report.read_text()
    assert all(text in page for text in ("Generated images", "First-layer filters", "agreement with the teacher"))
    assert "test accuracy" not in page and "accuracy is unknown" in (result.model.parent / "MODEL_CARD.md").read_text()
    stored = (built(folder, result, "distill") / "model.safetensors").read_bytes()
    assert weights_after_a_stop(data_free.train, folder / "spec.json", tmp_path) == stored


def test_no_training_image_is_opened_and_test_images_only_score(session, folder, tmp_path, monkeypatch):
    without = session.run(write(folder, width=16)).model.read_bytes()
    photos(folder / "photos/train", count=3)
    photos(folder / "photos/test", count=10, start=900)
    # Every Python process of the run notes each file that it opens.
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nlog = open({str(tmp_path / 'opened')!r}, 'a', 1)\n"
        "sys.addaudithook(lambda event, given: event == 'open' and print(given[0], file=log))\n"
    )
    from helpers import command

    spec = write(folder, width=16, data={"path": "photos"}, gates={"min_accuracy": 0.8})
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = command("run", spec, "--json", "--force=distill", cwd=folder, env={"PYTHONPATH": paths})
    result, opened = json.loads(done.stdout), (tmp_path / "opened").read_text()
    assert "photos/test/" in opened and "photos/train/" not in opened
    assert (result["status"], result["images"]["test"], result["accuracy"]["teacher"] > 0.9) == ("ok", 30, True)
    assert (folder / "runs/spec/bundle/student.onnx").read_bytes() == without
    assert kdpipe.predict(spec, [folder / "photos/test/red/red900.png"])[0].label == "red"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"gates": {"min_accuracy": 0.5}}, "accuracy is unknown without test images"),
        ({"init": {}}, "cannot use init"),
        ({"teacher": {"model": "lenet5", "epochs": 1}}, "give teacher.model and teacher.weights"),
        ({"weights": "bare.safetensors"}, "Give teacher.mean and teacher.std"),
        ({"distill": {"method": "kd"}}, "data.path: This key or data.unlabeled is required"),
    ],
)
def test_refusals(session, folder, changes, reason):
    save_file(load_file(folder / "teacher.safetensors"), folder / "bare.safetensors")
    result = session.plan(write(folder, **changes))
    assert result.status == "invalid" and reason in result.error, result.error


OWN_TEACHER = """from torch import nn

def build(num_classes):
    maps = [nn.Conv2d(1, {0}, 3, padding=1), nn.ReLU(), nn.Conv2d({0}, {0}, 3, padding=1)]
    return nn.Sequential(*maps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear({0}, num_classes))
"""


@pytest.mark.parametrize(("width", "student"), [(4, "lenet5_half"), (16, "lenet5"), (64, "cifar_resnet8")])
def test_a_users_tiny_teacher_gets_a_student_that_suits_its_cost(session, tmp_path, width, student):
    (code := tmp_path / "own.py").write_text(OWN_TEACHER.format(width))
    save_file(runpy.run_path(code)["build"](10).state_dict(), weights := tmp_path / "own.safetensors")
    teacher = {"model": f"{code}:build", "weights": str(weights), "image_size": 28, "mean": 0.0, "std": 1.0}
    (tmp_path / "spec.json").write_text(json.dumps({"teacher": teacher}))
    result = session.plan(tmp_path / "spec.json")
    assert re.match(rf"{student}\b", result.recipe.get("student", "")), result


def made(name, teacher="cifar_resnet8", student="lenet5_half", **options):
    teacher = network(teacher, 16).eval().requires_grad_(False)
    teacher.body.fc.weight *= 10
    options = {key: setting.default for key, setting in METHODS[name].settings.items()} | options
    kind = {"dafl": Dafl, "data_free": DataFree}[name]
    return kind(network(student, 16, seed=1), Teaching(network=teacher), options | {"convolutional": True}), teacher


def test_the_students_loss_does_not_reach_the_generator():
    method, _ = made("dafl")
    method.losses(Rounds(1, 8, torch.device("cpu")).batch(0, 0), torch.ones(()))["soft targets"].backward()
    assert all(parameter.grad is None for parameter in method.generator.parameters())
    assert method.network.body.fc2.weight.grad.any()


def test_dafl_makes_only_pixels_and_brings_them_closer_to_the_teachers_statistics():
    torch.manual_seed(0)
    method, _ = made("dafl", one_hot=0.0, balance=0.0, activation=0.0)
    machine = Machine(torch.device("cpu"), False)
    step, rounds = Step(method, Schedule(1, 16, "adamw", 1e-3, 0, 0), machine, ALONE), Rounds(1, 16, machine.device)
    gaps = [step(rounds.batch(0, 0), torch.ones(()), 1.0)["generator: statistics"] for _ in range(20)]
    assert gaps[-1] < 0.9 * gaps[0]
    images = method.generate(16)
    assert 0 <= images.min() < images.max() <= 255


@pytest.mark.parametrize(("name", "moves"), [("dafl", True), ("data_free", False)])
def test_only_dafls_generator_keeps_its_rate_to_the_end(name, moves):
    (method, _), machine = made(name, batch_size=8, rounds=1), Machine(torch.device("cpu"), False)
    weights = [next(module.parameters()) for module in (method.generator, method.network)]
    before = [weight.clone() for weight in weights]
    step = Step(method, Schedule(1, 8, "adamw", 1e-3, 0, 0), machine, ALONE)
    step(Rounds(1, 8, machine.device).batch(0, 0), torch.ones(()), 0.0)
    assert [not old.equal(new) for old, new in zip(before, weights, strict=True)] == [moves, False]


def test_the_generator_widens_the_gap_and_the_student_narrows_it():
    only_gap = dict.fromkeys(("one_hot", "balance", "statistics"), 0.0) | {"generator_lr": 1e-4, "temperature": 1.0}
    method, teacher = made("data_free", batch_size=32, rounds=1, **only_gap)
    machine, before = Machine(torch.device("cpu"), False), {k: v.clone() for k, v in teacher.state_dict().items()}
    step, rounds = Step(method, Schedule(1, 32, "adamw", 1e-3, 0, 0), machine, ALONE), Rounds(1, 32, machine.device)

    def gap():
        torch.manual_seed(0)
        images = method.generate(method.pool.batch_size)  # those that the generator learns from
        return (method.network(images).softmax(1) - teacher(images).softmax(1)).abs().sum(1).mean().item()

    gaps = [gap()]
    for update in step.updates[:2]:
        torch.manual_seed(0)
        step.updates = [update]
        step(rounds.batch(0, 0), torch.ones(()), 1.0)
        gaps.append(gap())
    assert gaps[0] < gaps[1] > gaps[2]
    assert all(value.equal(before[key]) for key, value in teacher.state_dict().items())


@pytest.mark.parametrize(
    ("teacher", "student", "key", "part"),
    [
        ("cifar_resnet20", "cifar_resnet8", "layer3.0.bn2.running_var", ...),
        ("cifar_resnet8x2", "cifar_resnet8", "layer3.0.conv2.weight", (slice(64), slice(64))),
        ("lenet5", "lenet5_half", "conv2.weight", (slice(8), slice(3))),
        ("mlp_120", "mlp_80", "fc3.weight", (slice(3), slice(80))),
    ],
)
def test_a_shallower_or_thinner_student_inherits(teacher, student, key, part):
    teacher, student = network(teacher), network(student, seed=1)
    teacher.train()(teacher.example())
    assert inherit(student, teacher)
    assert student.body.state_dict()[key].equal(teacher.body.state_dict()[key][part])


@pytest.mark.parametrize(
    ("teacher", "student", "side"),
    [
        ("cifar_resnet8", "cifar_resnet14", 16),
        ("lenet5_half", "lenet5", 16),
        ("cifar_resnet8_k5", "cifar_resnet8", 16),
        ("cifar_resnet8", "lenet5", 16),
        ("mlp_120", "mlp_80", 8),
    ],
)
def test_any_other_student_is_left_as_it_is(teacher, student, side):
    student, untouched = (network(student, side, seed=1).eval() for _ in range(2))
    assert not inherit(student, network(teacher, 16))
    assert student(student.example()).equal(untouched(student.example()))


@pytest.mark.parametrize("inherits", [True, False])
def test_only_an_heir_learns_the_teachers_maps(inherits):
    method, teacher = made("data_free", "cifar_resnet14", "cifar_resnet8", batch_size=8, rounds=1, inherit=inherits)
    batch = Rounds(1, 8, torch.device("cpu")).batch(0, 0)
    method.generator_losses(batch, torch.ones(()))
    assert method.network.body.conv1.weight.equal(teacher.body.conv1.weight) == inherits
    assert ("maps" in method.losses(batch, torch.ones(()))) == inherits


def test_the_pool_gives_only_what_it_was_given_and_keeps_taking_more():
    torch.manual_seed(0)
    pool = Pool((4, 4, 1), batch_size=2, rounds=3)
    for shade in range(1, 10):
        pool.add(torch.full((2, 1, 4, 4), float(shade)))
        drawn = set(pool.draw(200).unique().tolist())
        assert shade in drawn and len(drawn) == min(shade, 3) and 0 not in drawn


def test_balance_prefers_classes_that_earlier_batches_lacked():
    again, others = (20 * torch.eye(100)[rows] for rows in (slice(0, 10), slice(10, 20)))

    def after_many(logits):
        balance = Balance(classes=100, batch_size=10)
        for _ in range(50):
            balance(again)
        return balance(logits)

    assert after_many(others) < after_many(again) - 0.5
    assert Balance(classes=10, batch_size=32)(torch.zeros(32, 10)).item() == pytest.approx(-1)


def test_classes_that_the_generator_misses_are_named():
    assert data_free.missed_classes(np.array([0, 1, 2] * 100), ["a", "b", "c"]) == []
    assert data_free.missed_classes(np.array([0, 2] * 100), ["a", "b", "c"])[0].endswith("them: b.")
    by_chance = np.random.default_rng(0).integers(0, 1000, 2560)
    assert data_free.missed_classes(by_chance, [str(number) for number in range(1000)]) == []
