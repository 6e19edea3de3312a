import pytest
import torch
from helpers import facts, ran, stage_folder, write_spec
from safetensors.torch import load_file

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import Augmentation
from kdpipe.job import Job
from kdpipe.methods.fsp import fsp_loss, fsp_matrix
from kdpipe.methods.hint import hint_loss
from kdpipe.methods.kd import soft_target_losses
from kdpipe.models.build import build, load
from kdpipe.models.network import Blueprint
from kdpipe.training.targets import teaching

STUDENT = [
    [0.13, 0.09, 3.67, 2.74, 2.91],
    [3.86, -2.88, 1.46, -2.63, -0.66],
    [-2.7, 3.59, 3.48, -1.05, -0.57],
    [0.91, -3.34, -3.17, 4.06, 1.32],
]
TEACHER = [
    [0.34, 0.48, 1.73, -1.7, -4.95],
    [-5.66, -0.4, -4.74, -5.31, -1.74],
    [-3.04, -3.67, -5.54, -0.95, 5.93],
    [1.26, -0.84, 3.72, 4.52, -0.34],
]
MAPS = [
    "0.78 -0.14 0.01 2.65 0.88 0.79 -0.72 0.15 -1.71 -0.34 0.66 -0.49 -1.29 -0.32 -1.5 -1.23 -0.02 2.18 -0.67 "
    "-0.11 -1.36 -0.75 -0.03 -2.02 ",
    "-0.94 0.79 -0.39 0.26 0.21 1.12 -1.68 1.14 -1.64 1.11 -1.3 1.37 -0.12 -0.17 0.09 1.39 1.79 -0.08 -1.65 0.33 "
    "-0.29 -0.31 -0.96 0.39 -1.71 0.71 -0.17 0.08 -0.47 0.86 -0.35 0.26 ",
    "1.74 -0.66 0.6 1.87 0.93 2.2 1.55 0.47 -0.78 -0.59 0.92 -0.92 -0.55 0.55 -1.7 -0.93 -0.1 -1.28 -1.74 -0.59 "
    "1.75 0.73 0.07 -0.94 ",
    "-0.77 0.1 1.77 -0.35 -1.2 -1.74 -2.02 0.77 -0.05 -0.26 -1.33 -1.08 0.07 1.57 0.48 -1.36 -0.04 0.71 -0.44 "
    "-1.9 -0.29 0.31 0.08 -0.14 0.02 -0.43 -0.91 -1.91 -0.32 -2.56 0.13 -0.79 ",
]


def test_soft_targets_match_the_reference_and_its_gradient():
    student, teacher = torch.tensor(STUDENT, dtype=float, requires_grad=True), torch.tensor(TEACHER, dtype=float)
    loss = soft_target_losses(student, teacher, 4).mean()
    loss.backward()
    assert loss.item() == pytest.approx(8.1464385156)
    assert torch.allclose(student.grad, 4 * ((student / 4).softmax(1) - (teacher / 4).softmax(1)) / 4)


def test_fsp_matches_the_reference():
    maps = [torch.tensor([float(value) for value in text.split()]).view(2, -1, 2, 2) for text in MAPS]
    assert fsp_loss(maps[:2], maps[2:]).item() == pytest.approx(8.5690383344)


def test_fsp_max_pools_the_larger_map():
    first, last = torch.zeros(1, 1, 4, 4), torch.full((1, 2, 2, 2), 3.0)
    first[..., ::2, ::2] = 2
    assert fsp_matrix(first, last).tolist() == [[[6.0, 6.0]]]


def test_a_hint_is_half_the_squared_distance():
    assert hint_loss(torch.zeros(2, 3, 4, 4), torch.full((2, 3, 2, 2), 2.0)).item() == 24


@pytest.mark.parametrize(
    ("name", "channels", "side", "parameters"),
    [
        ("lenet5", 1, 28, 61_706),
        ("lenet5_half", 1, 32, 15_738),
        ("mlp_1200", 1, 28, 2_395_210),
        ("mlp_800", 1, 28, 1_276_810),
        ("cifar_resnet56", 3, 32, 855_770),
    ],
)
def test_built_in_models_have_the_published_sizes(tmp_path, name, channels, side, parameters):
    network = build(Blueprint(name, 10, channels, [side, side], [0.5], [0.5]), Job(tmp_path, tmp_path))
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert network(network.example()).shape == (2, 10)


def test_hints_train_only_up_to_the_guided_layer(session, project):
    init = {"method": "hint", "epochs": 3, "teacher_layers": "layer2", "student_layers": "conv2"}
    ran(session.run(write_spec(project, init=init), until="init"))
    about, trained = facts(project, "init"), load_file(stage_folder(project, "init") / "model.safetensors")
    fresh = build(Blueprint(**about["blueprint"]), Job(project, project)).body.state_dict()
    assert trained.keys() == fresh.keys()
    assert {key.split(".")[0] for key in fresh if not torch.equal(fresh[key], trained[key])} == {"conv1", "conv2"}
    assert about["history"][-1]["losses"]["hint"] < about["history"][0]["losses"]["hint"]


def test_fsp_pairs_unequal_networks_and_stage_two_can_use_labels_alone(session, project):
    changes = {"init": {"method": "fsp", "epochs": 3}, "student": {"model": "lenet5"}, "distill": {"method": "labels"}}
    result = session.run(write_spec(project, **changes))
    assert "teacher" not in ran(result)
    first, *_, last = facts(project, "init")["history"]
    assert last["losses"]["fsp"] < first["losses"]["fsp"]
    assert list(facts(project, "distill")["history"][0]["losses"]) == ["labels"]
    assert result.accuracy["onnx"] > 0.8


def test_a_wrong_layer_name_lists_the_real_ones_before_any_training(session, project):
    result = session.run(write_spec(project, init={"teacher_layers": ["layr2"]}))
    assert result.status == "invalid"
    assert 'Did you mean "layer2"' in result.error
    assert "layer3.0.conv1  64 x 6 x 6" in result.error
    assert [stage.name for stage in result.stages][-1] == "resolve"


def test_stored_views_teach_what_a_live_teacher_would(session, project):
    """Without augmentation there is one view, so both must see the same numbers."""
    losses = []
    for views in (1, "live"):
        ran(session.run(write_spec(project, data={"augment": False}, distill={"views": views}), until="distill"))
        losses.append(facts(project, "distill")["history"][0]["losses"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_stored_outputs_belong_to_the_views_that_the_student_sees(finished):
    cpu, inputs = torch.device("cpu"), {"teacher": stage_folder(finished, "teacher")}
    teacher = load(Job(finished, finished, inputs=inputs), "teacher")
    feed = Feed(Images(stage_folder(finished, "data"), "train"), Augmentation(True, True), 16, 5, cpu, stored_views=2)
    for epoch in range(3):
        batch = feed.batch(epoch, 1)
        stored, _ = teaching(stage_folder(finished, "targets"), True, cpu, None).outputs(batch)
        assert torch.allclose(stored, teacher(batch.images(teacher.size)), atol=1e-4)


def test_a_loss_that_turns_nan_stops_the_stage(session, project):
    before = (project / "runs/spec/bundle/student.onnx").read_bytes()
    result = session.run(write_spec(project, distill={"optimizer": "sgd", "lr": 1e12}))
    assert (result.status, "NaN" in result.error) == ("failed", True)
    assert {stage.name: stage.state for stage in result.stages}["export"] == "pending"
    assert (project / "runs/spec/bundle/student.onnx").read_bytes() == before
