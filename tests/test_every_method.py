"""Every method from a spec to an ONNX file, and what is particular to each."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import (
    bare_job,
    built,
    command,
    facts_of,
    job_of,
    network,
    ran,
    saved_network,
    weights_after_a_stop,
    write_spec,
)
from safetensors.torch import load_file

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.device.predict import Classifier
from kdpipe.export import onnx_file
from kdpipe.export.formats import Deliverable
from kdpipe.export.packing import packed
from kdpipe.facts.data import Augmentation
from kdpipe.facts.delivery import Interface
from kdpipe.facts.models import Blueprint, Pairing
from kdpipe.facts.training import MethodChoice
from kdpipe.methods.apprentice import Rounding, rounded
from kdpipe.models import growth
from kdpipe.models.build import build
from kdpipe.specs.methods import INIT_METHODS, METHODS
from kdpipe.tasks import student
from kdpipe.tasks.fitting import fresh
from kdpipe.training.machine import Machine
from kdpipe.training.step import Step

ROOT, CPU = Path(__file__).parent.parent, Machine(torch.device("cpu"), False)
CASES = {name: {"distill": {"method": name}} for name, info in METHODS.items() if info.needs != "no data"}
CASES |= {name: {"init": {"method": name}, "student": {"model": "cifar_resnet14"}} for name in ("net2net", "morphism")}
CASES |= {
    "annealed": {"init": {"method": "hint", "epochs": 1}, "distill": {"anneal": True}},
    "combined": {
        "distill": {"standardise": True, "add": {"attention": 0.5, "review": 1, "nst": {"kernel": "gaussian"}}}
    },
    "scheme A": {"distill": {"method": "apprentice", "scheme": "A", "precision": "int8"}},
    "scheme C": {"distill": {"method": "apprentice", "scheme": "C", "precision": "ternary"}},
    "own": {"distill": {"method": "relations.py:Relations", "settings": {"strength": 5}}},
}


@pytest.fixture(scope="module")
def shared(finished, tmp_path_factory):
    folder = shutil.copytree(finished, tmp_path_factory.mktemp("methods") / "project")
    shutil.copy(ROOT / "examples/own_method/relations.py", folder)
    return folder


def spec_for(folder, distill=(), **changes):
    return write_spec(folder, distill={"views": None, "epochs": 16, **dict(distill)}, **changes)


def assembled(session, folder, tmp_path, distill, **changes):
    """A method as its stage would make it, a batch, and the job."""
    spec = spec_for(folder, distill, **changes)
    ran(session.run(spec, until="resolve" if distill.get("method") == "rocket" else "targets"))
    job = job_of(spec, "distill", tmp_path)
    method = student.assemble(job, fresh(job, job.settings, 0), CPU)
    feed = Feed(
        Images(job.inputs.data.folder, "train"),
        Augmentation(True, True),
        8,
        0,
        CPU.device,
        job.settings.views if job.inputs.targets else 0,
    )
    return method.train(), feed.batch(0, 0), job


@pytest.mark.parametrize("case", CASES)
def test_it_learns_resumes_exactly_and_exports_the_student_alone(session, shared, tmp_path, case):
    spec = spec_for(shared, **CASES[case])
    result = session.run(spec, until="export")
    assert {"distill", "export"} <= ran(result) and "teacher" not in ran(result)
    weights = built(shared, result, "distill") / "model.safetensors"
    assert weights_after_a_stop(student.train, spec, tmp_path) == weights.read_bytes()
    assert facts_of(shared, result, "export")["files"]["float"]["top1"] > 0.7
    assert ("teacher" in {stage.name for stage in result.stages}) != (
        case in ("labels", "mutual", "rocket", "projection")
    )

    plain = build(Blueprint(**facts_of(shared, result, "distill")["blueprint"]), bare_job(shared))
    assert load_file(weights).keys() == plain.body.state_dict().keys()
    untrained = onnx_file.export(Deliverable(plain, Interface(3, "stretch", 17, "uint8_nhwc", None), list("abc")))
    files = (onnx.load_from_string(untrained), onnx.load(built(shared, result, "export") / "float.onnx"))
    layers = [
        [node.op_type for node in file.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")] for file in files
    ]
    assert layers[0] == layers[1]


@pytest.mark.parametrize("method", ["attention", "nst", "review", "rocket", "apprentice"])
@pytest.mark.parametrize(("own", "its"), [("test_efficientnet", "test_vit"), ("test_vit", "test_convnext")])
def test_timm_models_and_transformers_need_no_settings(own, its, method):
    from kdpipe.methods.base import Teaching
    from kdpipe.models import layers
    from kdpipe.models.taps import Tap
    from kdpipe.tasks.fitting import method_class

    kind, learner, teacher = (
        method_class(MethodChoice(method, {}), None),
        network(f"timm:{own}", 64),
        network(f"timm:{its}", 64),
    )
    entry = METHODS[method]
    pairing = Pairing("distill", method, None, None, entry.pairs_middle, entry.least_pairs, spatial=True)
    pairs = layers.pair(teacher.requires_grad_(False), learner, pairing)
    tap = Tap(teacher, [first for first, _ in pairs], kind.wants_maps_before_relu)
    teaching = Teaching(lambda batch: tap(batch.images((64, 64))), teacher.head().in_features, pairs)
    options = {key: setting.default for key, setting in entry.settings.items()}
    made = kind(learner, teaching, options, [network(f"timm:{own}", 64, 1)] * (method == "rocket")).train()
    losses = made.objective(noise_batch(), torch.ones(()))
    sum(loss for name, loss in losses.items() if name != "labels").backward()
    first = next(parameter for parameter in learner.parameters() if parameter.ndim == 4)
    assert first.grad.isfinite().all() and first.grad.any()


def noise_batch():
    from kdpipe.data.batch import Batch
    from kdpipe.data.views import Views

    rows, pixels = np.arange(4), np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8)
    return Batch(rows, rows, Views(pixels), rows % 3, CPU.device)


def test_the_docs_show_the_example_and_every_method():
    page = (ROOT / "docs/methods.md").read_text()
    assert (ROOT / "examples/own_method/relations.py").read_text().replace("  # noqa: RUF012", "") in page
    listed = command("methods", cwd=ROOT).stdout
    for name, info in (METHODS | INIT_METHODS).items():
        row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        assert all(f"`{key}`" in row for key in info.settings.keys() - {"weight"}), name
        assert f"\n{name} " in listed


def test_added_losses_are_weighted_and_share_one_pass_of_each_network(session, shared, tmp_path):
    terms = []
    for distill in ({"method": "attention"}, {"add": {"attention": 0.25, "review": 1}}):
        method, batch, _ = assembled(session, shared, tmp_path, distill)
        calls = []
        with torch.nn.modules.module.register_module_forward_hook(
            lambda m, *_, calls=calls: calls.append(type(m).__name__)
        ):
            terms.append(method.objective(batch, torch.ones(())))
        assert calls.count("Network") == 2
    assert list(terms[1]) == ["labels", "soft targets", "attention", "review"]
    assert terms[1]["attention"].item() == pytest.approx(terms[0]["attention"].item() / 4)


def test_annealing_is_fitnets_loss(session, shared, tmp_path):
    method, batch, _ = assembled(session, shared, tmp_path, {"anneal": True})
    own, its = method.student(batch).logits / 3, method.teacher(batch).logits / 3
    divergence = torch.nn.functional.kl_div(own.log_softmax(1), its.softmax(1), reduction="batchmean")
    for progress, weight in ((0.0, 4), (1.0, 1)):
        losses = method.losses(batch, torch.tensor(progress))
        torch.testing.assert_close(list(losses.values()), [method.label_loss(batch), weight * divergence])


def test_rockets_hint_never_reaches_the_booster(session, shared, tmp_path):
    method, batch, _ = assembled(session, shared, tmp_path, {"method": "rocket"}, student={"model": "cifar_resnet8"})
    body, losses = method.network.body, method.losses(batch, torch.ones(()))
    losses["hint"].backward(retain_graph=True)
    assert all(parameter.grad is None for parameter in method.booster.parameters())
    assert body.conv1.weight.grad.any() and body.fc.weight.grad.any()
    method.zero_grad()
    (losses["labels"] - method.label_loss(batch)).backward()  # the booster's own
    assert body.conv1.weight.grad.any() and not body.fc.weight.grad.any()
    assert not {*method.booster.parameters()} & {*body.parameters()}


def test_each_adversarial_step_changes_only_its_own_network(session, shared, tmp_path):
    method, batch, job = assembled(session, shared, tmp_path, {"method": "adversarial"})
    step = Step(method, job.settings.schedule, CPU, job.team)
    for update, owner in zip(list(step.updates), ("discriminator", "network"), strict=True):
        before, step.updates = {key: value.clone() for key, value in method.state_dict().items()}, [update]
        step(batch, torch.ones(()), 1.0)
        assert {k.split(".")[0] for k, value in method.state_dict().items() if not value.equal(before[k])} == {owner}


@pytest.mark.parametrize(("given", "weight"), [({}, 0.3 / 3), ({"weight": 1}, 1)])
def test_the_adversarial_weight_is_shared_among_the_classes_unless_given(session, shared, tmp_path, given, weight):
    method, batch, _ = assembled(session, shared, tmp_path, {"method": "adversarial"} | given)
    papers = (method.student(batch).logits - method.teacher(batch).logits).abs().sum(1).mean()
    torch.testing.assert_close(method.objective(batch, torch.ones(()))["distance"], weight * papers)


def test_function_matching_shows_both_networks_the_same_mixture(session, shared, tmp_path):
    method, batch, _ = assembled(session, shared, tmp_path, {"method": "function_matching"})
    seen = []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: (
            seen.append(inputs[0]) if type(module).__name__ == "Network" and len(inputs[0]) == 8 else None
        )
    ):
        assert list(method.objective(batch, torch.ones(()))) == ["soft targets"]
    assert len(seen) == 2 and seen[0].equal(seen[1]) and not seen[0].equal(batch.images((24, 24)))


def test_the_best_peer_on_validation_images_is_delivered(session, shared):
    peers = {"method": "mutual", "peers": ["mlp_1", "cifar_resnet8"]}
    result = session.run(spec_for(shared, peers, student={"model": "mlp_1"}, baseline=False))
    assert (result.details["model"], result.accuracy["onnx"] > 0.8) == ("cifar_resnet8", True)
    assert any("Peer 2" in note for note in result.notes)


def test_one_more_generation_trains_only_that_one(session, shared):
    def run(generations):
        spec = spec_for(shared, {"method": "born_again", "generations": generations}, teacher={"seed": 0})
        return session.run(spec), spec

    (two, _), (three, spec) = run(2), run(3)
    assert {name for name in ran(three) if name.startswith(("teacher", "distill", "baseline"))} == {"distill"}
    assert built(shared, three, "distill_2") == built(shared, two, "distill")
    job = job_of(spec, "targets_2", shared / "job")
    assert job.inputs.teacher.folder == built(shared, three, "distill_2")
    jobs = [job_of(spec, name, shared / "job") for name in ("teacher", "distill_1", "distill_2", "distill")]
    starts = {fresh(job, job.settings, job.settings.schedule.seed).body.fc1.weight.sum().item() for job in jobs}
    assert len(starts) == 4
    assert {"teacher", "generation_1", "generation_2", "student", "ensemble"} <= three.accuracy.keys()


def test_an_ensemble_of_generations_averages_probabilities():
    from scipy.special import softmax

    from kdpipe.labels.single import ensemble

    members = list(3 * np.random.default_rng(0).standard_normal((3, 4, 5)))
    assert np.allclose(softmax(ensemble(members), axis=1), softmax(members, axis=2).mean(0))


def test_an_ensemble_teaches_its_mean_logits_on_unlabelled_images_too(session, shared, tmp_path):
    from helpers import SPEC, photos

    photos(shared / "extra", count=6, start=500)
    teachers = [SPEC["teacher"], {"model": "lenet5", "epochs": 4, "batch_size": 16}]
    changes = {"teacher": teachers, "data": {"unlabeled": "extra"}, "baseline": False}
    result = session.run(spec_for(shared, {"method": "logits"}, **changes))
    assert ran(result) & {"teacher", "teacher_2"} == {"teacher_2"} and result.accuracy["onnx"] > 0.7
    method, _, job = assembled(session, shared, tmp_path, {"method": "logits"}, **changes)
    images = Images(job.inputs.data.folder, "train", job.inputs.unlabeled.folder)
    batch = Feed(images, Augmentation(True, True), 64, 0, CPU.device, job.settings.views).batch(0, 0)
    stored = [saved_network(built(shared, result, name)) for name in ("teacher", "teacher_2")]
    mean = sum(teacher(batch.images((24, 24))) for teacher in stored) / 2
    assert (batch.labels < 0).any() and torch.allclose(method.teacher(batch).logits, mean, atol=1e-4)


def test_hash_bits_are_fixed_and_follow_angles():
    first, second = network("projection_net_4000x0").body, network("projection_net_4000x0", seed=1).body
    second.load_state_dict(first.state_dict())
    a, b = torch.randn(2, 1, 3, 24, 24).round()
    assert first.bits(a).equal(second.bits(5 * a)) and "planes" not in dict(first.named_parameters())
    angle = torch.cosine_similarity(a.flatten(1), (a + b).flatten(1)).acos().item()
    assert (first.bits(a) != first.bits(a + b)).float().mean().item() == pytest.approx(angle / np.pi, abs=0.02)


@pytest.mark.parametrize(("levels", "shrinkage"), [(1, 12), (7, 7), (127, 3.7)])
def test_low_precision_weights_are_few_learn_and_pack_without_loss(levels, shrinkage):
    model = network("cifar_resnet14x2").eval()
    for weight in (p for p in model.parameters() if p.ndim > 1):
        Rounding(levels)(weight).sum().backward()
        weight.data = rounded(weight.data, levels)
        assert weight.grad.all() and max(len(row.unique()) for row in weight) <= 2 * levels + 1
    plain = onnx_file.export(Deliverable(model, Interface(3, "stretch", 13, "uint8_nhwc", None), list("abc")))
    frames, small = np.random.default_rng(0).integers(0, 256, (2, 24, 24, 3), np.uint8), packed(plain)
    assert len(plain) > shrinkage * len(small)
    assert np.allclose(Classifier(small).run(frames, "logits"), Classifier(plain).run(frames, "logits"), atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "copies"),
    [
        *((old, new, copies) for copies in (True, False) for old, new in [
            ("mlp_20", "mlp_50_d4"), ("lenet5_half", "lenet5x2_d3"), ("cifar_resnet8", "cifar_resnet20x4"),
        ]),
        ("lenet5_half", "lenet5_k7", False),
        ("cifar_resnet14", "cifar_resnet20x2_k5", False),
    ],
)  # fmt: skip
def test_a_grown_network_computes_its_teachers_function(old, new, copies):
    teacher, grown = network(old), network(new, seed=1)
    for parameter in (p for p in teacher.parameters() if p.ndim == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    images = teacher.example(8)
    teacher(images)  # moves batch norm's statistics
    growth.grow(teacher.eval(), grown, [2, 0, 1], copies, images)
    torch.testing.assert_close(
        grown.eval()(images.flip(3)), teacher(images.flip(3))[:, [2, 0, 1]], atol=1e-4, rtol=1e-4
    )
    assert sum(p.numel() for p in grown.parameters()) > sum(p.numel() for p in teacher.parameters())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"distill": {"add": {"mutual": 1}}}, "can only be the main method"),
        (
            {"distill": {"add": {"nst": {"kernal": "linear"}}}},
            'distill.add.nst.kernal: Unknown key. Did you mean "kernel"',
        ),
        ({"distill": {"method": "function_matching", "views": 2}}, "new images at every step"),
        ({"distill": {"method": "attention"}, "student": {"model": "mlp_20"}}, "plain vectors"),
        ({"distill": {"method": "nst"}, "teacher": [{"model": "lenet5"}, {"model": "mlp_20"}]}, "ensemble"),
        ({"distill": {"method": "apprentice"}, "export": {"int8": True}}, "low precision already"),
        ({"distill": {"method": "relations.py:Relations", "settings": {"strenght": 1}}}, 'Did you mean "strength"'),
        ({"distill": {"method": "relations.py:distances"}}, "subclass of kdpipe.methods.Method"),
        ({"init": {"method": "net2net"}}, "one of its own kind, such as cifar_resnet14x2"),
        (
            {"init": {"method": "net2net"}, "teacher": {"model": "timm:resnet18"}},
            "built-in MLPs, LeNets and ResNets only",
        ),
        ({"init": {"method": "net2net"}, "student": {"model": "cifar_resnet8_k5"}}, 'use "morphism"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_at_planning(session, shared, changes, reason):
    result = session.plan(spec_for(shared, **changes))
    assert result.status == "invalid" and reason in result.error, result.error


def test_a_setting_that_a_method_has_no_use_for_changes_nothing(session, shared):
    plain, given = (session.plan(spec_for(shared, {"method": "dkd", **more})) for more in ({}, {"anneal": True}))
    assert [stage.id for stage in given.stages] == [stage.id for stage in plain.stages]
    assert "dkd has no use for anneal." in given.notes
