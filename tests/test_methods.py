from dataclasses import replace

import pytest
import torch
from helpers import (
    bare_job,
    built,
    facts,
    facts_of,
    job_of,
    network,
    photos,
    picture,
    ran,
    save,
    saved_network,
    stage_folder,
    write_spec,
)
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.facts.data import Augmentation
from kdpipe.facts.models import Blueprint
from kdpipe.methods.kd import SoftTargets
from kdpipe.models.build import build
from kdpipe.tasks import student
from kdpipe.tasks.teaching import teaching
from kdpipe.training.machine import Machine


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
    network = build(Blueprint(name, 10, channels, [side, side], [0.5], [0.5]), bare_job(tmp_path))
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert network(network.example()).shape == (2, 10)


def test_hints_train_only_up_to_the_guided_layer(session, project):
    init = {"method": "hint", "epochs": 3, "teacher_layers": "layer2", "student_layers": "conv2"}
    ran(session.run(write_spec(project, init=init), until="init"))
    about, trained = facts(project, "init"), load_file(stage_folder(project, "init") / "model.safetensors")
    fresh = build(Blueprint(**about["blueprint"]), bare_job(project)).body.state_dict()
    assert trained.keys() == fresh.keys()
    assert {key.split(".")[0] for key in fresh if not torch.equal(fresh[key], trained[key])} == {"conv1", "conv2"}
    assert about["history"][-1]["losses"]["hint"] < about["history"][0]["losses"]["hint"]


@pytest.mark.parametrize(
    ("model", "distill", "hinted"),
    [("cifar_resnet8", {}, True), ("cifar_resnet8", {"method": "kd"}, False), ("lenet5_half", {}, False)],
)
def test_a_deep_student_from_scratch_starts_from_hints_unless_a_method_is_named(
    session, project, model, distill, hinted
):
    spec = write_spec(project, student={"model": model}, distill=distill)
    assert ("init" in session.plan(spec).recipe) == hinted
    job = job_of(spec, "distill", project / "job")
    assert (bool(job.inputs.init), job.settings.methods[0].options["anneal"]) == (hinted, hinted)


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


def test_stored_outputs_belong_to_the_views_that_the_student_sees(finished, tmp_path):
    job, machine = job_of(finished / "spec.json", "distill", tmp_path), Machine(torch.device("cpu"), False)
    teacher = saved_network(stage_folder(finished, "teacher"))
    images = Images(job.inputs.data.folder, "train")
    feed = Feed(images, Augmentation(True, True), 16, 5, machine.device, stored_views=2)
    for epoch in range(3):
        batch = feed.batch(epoch, 1)
        expected = teacher(batch.images(teacher.size))
        assert torch.allclose(teaching(job, job.settings, job.inputs, machine)(batch).logits, expected, atol=1e-4)
    job.settings = replace(job.settings, view_average=1.0)
    other, averaged = Views(images.pixels(batch.rows), feed.augmentation, batch.rows, 1), feed.batch(2, 1)
    mean = (expected + teacher(other.render(teacher.size, machine.device))) / 2
    assert torch.allclose(teaching(job, job.settings, job.inputs, machine)(averaged).logits, mean, atol=1e-4)


def test_weights_are_averaged_over_the_last_steps(project, tmp_path):
    job, seen = job_of(write_spec(project, distill={"weight_average": 0.25}), "distill", tmp_path), []
    with register_optimizer_step_post_hook(
        lambda optimizer, *_: seen.extend(
            p.clone() for g in optimizer.param_groups for p in g["params"] if len(p) == 42 and p.ndim == 1
        )
    ):
        assert student.train(job).kept_epoch == 4
    expected = torch.stack(seen[-len(seen) // 4 :]).mean(0)
    assert torch.allclose(load_file(tmp_path / "out/model.safetensors")["fc1.bias"], expected, atol=1e-6)
    assert not torch.allclose(seen[-1], expected, atol=1e-6)


def test_a_single_view_is_the_whole_frame_and_the_student_sees_fresh_crops(session, project, monkeypatch):
    spec = write_spec(project, distill={"views": 1})
    ran(session.run(spec, until="targets"))
    job, teacher, seen = job_of(spec, "distill", project / "job"), saved_network(stage_folder(project, "teacher")), []
    losses = SoftTargets.losses

    def watched(method, batch, progress):
        seen.extend(zip(batch.rows, batch.images((24, 24)), method.teacher(batch).logits, strict=True))
        return losses(method, batch, progress)

    monkeypatch.setattr(SoftTargets, "losses", watched)
    student.train(job)
    whole = teacher(Views(Images(job.inputs.data.folder, "train").pixels()).render((24, 24), torch.device("cpu")))
    assert all(torch.allclose(logits, whole[row], atol=1e-4) for row, _, logits in seen)
    assert len({(row, image.numpy().tobytes()) for row, image, _ in seen}) > 3 * len(whole)


@pytest.mark.parametrize("named", [False, True])
def test_a_baseline_that_clearly_wins_is_delivered_unless_the_spec_names_a_method(session, project, named):
    torch.save(network("cifar_resnet8").body.state_dict(), project / "untrained.pt")
    teacher = {"model": "cifar_resnet8", "weights": "untrained.pt", "check": False, "mean": 0.5, "std": 0.3}
    distill = {"alpha": 1.0} | ({"method": "kd"} if named else {})
    result = session.run(write_spec(project, teacher | {"image_size": 24, "channel_order": "rgb"}, distill=distill))
    assert result.accuracy["baseline"] > result.accuracy["student"] + 0.2
    assert result.accuracy["onnx"] == result.accuracy["student" if named else "baseline"]
    assert any("the baseline is delivered" in note for note in result.notes) != named


def test_a_student_that_is_its_own_baseline_is_trained_once(session, project):
    result = session.run(write_spec(project, distill={"method": "labels"}), until="baseline")
    files = [(built(project, result, name) / "model.safetensors").read_bytes() for name in ("distill", "baseline")]
    assert files[0] == files[1]
    assert "history" in facts_of(project, result, "distill") and "history" not in facts_of(project, result, "baseline")


def test_the_baseline_is_trained_as_the_student_is(project, tmp_path):
    asked = {"optimizer": "sgd", "lr": 0.03, "weight_decay": 0.2, "weight_average": 0.25}
    spec = write_spec(project, distill=asked)
    distill, baseline = (job_of(spec, name, tmp_path).settings.schedule for name in ("distill", "baseline"))
    assert baseline == distill and (baseline.optimizer, baseline.lr, baseline.average) == ("sgd", 0.03, 0.25)
    spec = write_spec(project, distill=asked | {"method": "apprentice", "scheme": "C"})
    start = job_of(spec, "baseline", tmp_path).settings.schedule
    assert start == replace(baseline, lr=0.1), "a rate for fine-tuning would hold back a new network"


@pytest.mark.parametrize("flawed", [True, False])
def test_without_crops_rare_flaws_are_still_protected_and_other_data_is_left_alone(session, tmp_path, flawed):
    photos(tmp_path / "photos", 190, classes=["blue"])
    for seed in range(200, 230):
        image = picture("blue" if flawed else "red", seed)
        image.putpixel((seed % 24, 7 * seed % 24), (90, 90, 150))
        save(image, tmp_path / f"photos/rare/{seed}.png")
    spec = write_spec(tmp_path, data={"augment": False, "val_fraction": 0.25})
    assert "augment" in ran(session.plan(spec))
    for name in ("teacher", "baseline"):
        assert job_of(spec, name, tmp_path / name).settings.backdrops == flawed


def test_a_loss_that_turns_nan_stops_the_stage(session, project):
    before = (project / "runs/spec/bundle/student.onnx").read_bytes()
    result = session.run(write_spec(project, distill={"optimizer": "sgd", "lr": 1e12}))
    assert (result.status, "NaN" in result.error) == ("failed", True)
    assert {stage.name: stage.state for stage in result.stages}["export"] == "pending"
    assert (project / "runs/spec/bundle/student.onnx").read_bytes() == before
