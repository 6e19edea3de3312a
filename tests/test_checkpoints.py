"""Checkpoints, outputs and published models, as their owners have them."""

import argparse
import collections
import enum
import json
import shutil
import urllib.error
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from helpers import bare_job, ran, saved_network, write_spec
from torch import nn

from kdpipe.errors import InputError, KdpipeError
from kdpipe.export import onnx_file
from kdpipe.export.formats import Deliverable
from kdpipe.export.formats.float import FORMAT
from kdpipe.export.scoring import check_parity
from kdpipe.facts.delivery import Interface
from kdpipe.facts.models import Blueprint, ModelRequest
from kdpipe.files import file_digest
from kdpipe.models import checkpoint, halves, published, weights
from kdpipe.models.build import build
from kdpipe.models.describe import settle
from kdpipe.models.network import Network
from kdpipe.record import to_json
from kdpipe.specs.user_code import imports_digest
from kdpipe.tasks.fitting import publish

JOB = bare_job()
INTERFACE = Interface(3, "stretch", 17, "uint8_nhwc", None)
FRAMES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)


def small():
    return nn.Sequential(collections.OrderedDict(stem=nn.Sequential(nn.Linear(3, 4)), fc=nn.Linear(4, 3)))


RIGHT, WRONG = small().state_dict(), small().state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


def loaded(tmp_path, saved, key=None, **options):
    torch.save(saved, tmp_path / "w.ckpt", **options)
    found = weights.find(checkpoint.read(tmp_path / "w.ckpt"), model := small(), key)
    weights.load_strictly(model, found)
    assert all(value.equal(RIGHT[name]) for name, value in model.state_dict().items())
    return " ".join(found.notes)


BESIDE = {
    "hyper_parameters": Settings(root=Path("photos"), mean=np.ones(3), best=np.float32(1), stages={Stage.FIT: 1}),
    "args": argparse.Namespace(lr=1),
    "history": collections.defaultdict(list, loss=[1.0]),
    "recent": collections.deque([1, 2]),
}
ONE = torch.ones(3)


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        ({"state_dict": under("model.net.", RIGHT)} | BESIDE, ""),
        ({k.replace("stem.", "module.stem._orig_mod."): v for k, v in RIGHT.items()}, ""),
        ({"state_dict": under("model._orig_mod.", RIGHT) | {"criterion.weight": ONE}}, "state_dict.criterion (1)"),
        (RIGHT | {"aux1.fc.weight": ONE, "AuxLogits.fc.bias": ONE}, "aux1 (1), AuxLogits (1)"),
        ({"state_dict": WRONG, "state_dict_ema": under("module.", RIGHT)}, "state_dict (4)"),
        ({"model": WRONG, "model_ema": under("module.", RIGHT) | {"n_averaged": ONE}}, "model_ema.n_averaged (1)"),
        ({"state_dict": under("model.", WRONG) | under("ema.ema_model.", RIGHT)}, "state_dict.model (4)"),
        ({"schema": WRONG, "model": RIGHT, "optimizer": {"state": {0: {"step": ONE}}}}, "schema (4), optimizer (1)"),
        ({"student": {k: v[:2] for k, v in WRONG.items()}, "teacher": RIGHT}, "student (4)"),
        ({"model": RIGHT, "loss": nn.CrossEntropyLoss(ONE)}, "loss (pickled)"),
    ],
)
def test_the_right_weights_are_found_and_the_rest_is_named(tmp_path, saved, named):
    note = loaded(tmp_path, saved)
    assert named in note and bool(note) == bool(named)


def test_the_format_before_zip_files_loads(tmp_path):
    loaded(tmp_path, {"net": RIGHT, "best": np.float64(1), "at": Path()}, _use_new_zipfile_serialization=False)


def test_two_networks_that_fit_need_a_key(tmp_path):
    saved = {"state_dict": under("first.", WRONG) | under("second.", RIGHT)}
    with pytest.raises(InputError, match=r"state_dict\.second.*teacher\.weights_key"):
        loaded(tmp_path, saved)
    assert "state_dict.first (4)" in loaded(tmp_path, saved, "second")


@pytest.mark.parametrize(
    ("saved", "message"),
    [(under("model.", RIGHT | {"stem.1.weight": ONE}), "unexpected: stem.1.weight"), (small(), "never runs a pickle")],
)
def test_a_deeper_or_pickled_network_is_refused(tmp_path, saved, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, saved)


def test_only_a_head_is_dropped_without_a_word():
    state = RIGHT | {"fc.weight": torch.ones(9, 4), "fc.bias": torch.ones(9), "stem.0.weight": torch.ones(4, 7)}
    assert weights.load_all_but_head(small(), state, 3) == ["stem.0.weight"]


SOURCE = """
import collections, dataclasses
from torch import nn
Pair = collections.namedtuple("Pair", "embedding scores")
Record = dataclasses.make_dataclass("Record", ["loss", "aux_logits", "logits"])

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.aux, self.fc = nn.Conv2d(3, 3, 1), nn.Linear(3, num_classes), nn.Linear(3, num_classes)

    def forward(self, x):
        pooled = self.conv(x).mean((2, 3))
        aux, z = self.aux(pooled), self.fc(pooled)
        return ANSWER
"""


def settled(model, job=JOB, **asked):
    usual = {
        "usual_size": [32, 32],
        "classes": 3,
        "channels": 3,
        "usual_mean": [0.5],
        "usual_std": [0.3],
        "imports": "",
    }
    with mock.patch.object(published, "weight_files", return_value={}):  # it would download them
        found = settle("teacher", ModelRequest(model=model, **usual | asked), job)
    return found.network, found.facts


@pytest.mark.parametrize(
    ("answer", "output"),
    [
        ("pooled, z", None),
        ("z.softmax(1), z.argmax(1), [x, z]", None),
        ("Pair(pooled, z)", None),
        ("Record(None, aux, z)", None),
        ("{'features': aux, 'out': z}", None),
        ("(z, aux) if self.training else z", None),
        ("aux, z", 1),
    ],
)
def test_logits_and_their_head_are_found_in_what_a_forward_returns(tmp_path, answer, output):
    (path := tmp_path / "net.py").write_text(SOURCE.replace("ANSWER", answer))
    job = bare_job(tmp_path, files={file_digest(path): str(path)})
    network, facts = settled(f"{file_digest(path)}.py:Net", job, imports=imports_digest(path), output=output)
    images = network.example()
    expected = network.body.fc(network.trunk()(images))
    assert (network.head_name(), facts.notes) == ("fc", [])
    assert network(images).equal(expected) and network.train()(images).equal(expected)
    lower, upper = halves.cut(network, "conv")
    assert upper(lower(network.normalise(images))).equal(expected)


def test_a_blueprint_keeps_the_fields_of_older_keys():
    fields = {"model", "classes", "channels", "size", "mean", "std", "imports", "channels_last"}
    assert to_json(settled("lenet5")[0].blueprint).keys() == fields


def test_googlenet_transforms_its_input_after_a_reload(tmp_path):
    network, _ = settled("torchvision:googlenet", pretrained=True)
    (tmp_path / "facts.json").write_text(json.dumps(to_json(publish(bare_job(tmp_path), network))))
    images, reloaded = network.example(), saved_network(tmp_path)
    seen = reloaded.body._transform_input(reloaded.normalise(images))
    usual = torchvision.transforms.Normalize(published.IMAGENET_MEAN, published.IMAGENET_STD)(images / 255)
    network.body.transform_input = True
    assert torch.allclose(seen, network.body._transform_input(usual), atol=1e-5)


def test_normalisation_and_licence_are_the_weight_files():
    assert published.describe("torchvision:efficientnet_v2_l", True).std == [0.5] * 3
    assert published.describe("torchvision:efficientnet_v2_l", False).std == published.IMAGENET_STD
    assert "non-commercial" in published.describe("torchvision:vit_h_14", True).licence
    assert "non-commercial" not in published.describe("torchvision:vit_b_16", True).licence
    assert "cc-by-nc-4.0" in published.describe("timm:resnet50.fb_swsl_ig1b_ft_in1k", True).licence


def test_a_two_headed_model_gets_one_head():
    network, facts = settled("timm:deit_tiny_distilled_patch16_224", pretrained=True)
    images = network.example()
    features = network.body.forward_head(network.body.forward_features(network.normalise(images)), pre_logits=True)
    assert (facts.has_head, facts.width) == (True, 192)
    assert torch.allclose(network.trunk()(images), features)


def test_a_hub_name_is_built_from_its_config(tmp_path, monkeypatch):
    source = timm.create_model("test_resnet", num_classes=7)
    timm.models._hub.save_for_hf(source, tmp_path, safe_serialization=True)
    (tmp_path / "README.md").write_text("---\nlicense: gpl-3.0\n---\n")
    for library in (timm.models._hub, huggingface_hub):
        monkeypatch.setattr(library, "hf_hub_download", lambda repo_id, filename, **_: tmp_path / filename)
    network, facts = settled("timm:hf-hub:me/mine@v1", pretrained=True)
    assert facts.licence == "gpl-3.0 (me/mine@v1)"
    assert build(network.blueprint, JOB, pretrained=True).body.conv1[0].weight.equal(source.conv1[0].weight)


@pytest.mark.parametrize(
    ("error", "blames_network"), [(urllib.error.URLError("no route"), True), (RuntimeError("size mismatch"), False)]
)
def test_only_a_failed_download_is_blamed_on_the_network(monkeypatch, error, blames_network):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(timm, "create_model", fail)
    with pytest.raises(KdpipeError) as raised:
        build(Blueprint("timm:test_resnet", 3, 3, [32, 32], [0.5], [0.5]), JOB, pretrained=True)
    assert ("connection" in str(raised.value)) == blames_network


def exported(*layers):
    network = Network(nn.Sequential(*layers), Blueprint("lenet5", 3, 3, [32, 32], [0.5], [0.3])).eval()
    keys, content = list(network.state_dict()), onnx_file.export(Deliverable(network, INTERFACE, ["a", "b", "c"]))
    check_parity(FORMAT, content, network, FRAMES)
    assert list(network.state_dict()) == keys
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def test_training_branches_are_merged_in_the_file():
    block = timm.models.byobnet.MobileOneBlock(3, 3, num_conv_branches=3, layers=timm.models.byobnet.LayerFn())
    assert exported(block, nn.AdaptiveAvgPool2d(1), nn.Flatten()).count("Conv") == 1


def test_a_fuse_that_changes_the_answers_is_not_used():
    class Fusing(nn.Conv2d):
        def fuse(self):
            return nn.Identity()

    assert exported(Fusing(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).count("Conv") == 1


def test_attention_exports():
    encoder = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).requires_grad_(False)
    assert "Softmax" in exported(nn.Conv2d(3, 4, 8, 8), nn.Flatten(2), encoder, nn.Flatten(), nn.Linear(64, 3))


READING_MODEL = """
import json
from pathlib import Path
from torch import nn
HERE = Path(__file__).parent
NAME = json.loads((HERE / "cfg.json").read_text())

class Net(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(3, num_classes)
        self.gain = float((HERE / NAME).read_text())

    def forward(self, x):
        (HERE / "log.txt").write_text(str(x.sum()))
        return super().forward(x.mean((2, 3))) * self.gain * float((HERE / "forward.txt").read_text())
"""
READING_METHOD = """
from pathlib import Path
from kdpipe.methods import Method

class Mine(Method):
    def losses(self, batch, progress):
        gap = (self.student(batch).logits - self.teacher(batch).logits).square().mean()
        return {"gap": gap * float(Path(__file__).with_name("method.txt").read_text())}
"""


def test_files_that_a_users_code_opens_are_part_of_the_key(session, project):
    files = {"net.py": READING_MODEL, "mine.py": READING_METHOD, "cfg.json": '"a.txt"'}
    for name, text in (files | dict.fromkeys(("a.txt", "b.txt", "forward.txt", "method.txt"), "1")).items():
        (project / name).write_text(text)

    def trains(folder, **edits):
        for name, text in edits.items():
            (folder / name).write_text(text)
        spec = write_spec(folder, student={"model": "net.py:Net"}, distill={"method": "mine.py:Mine", "epochs": 1})
        return "distill" in ran(session.run(spec, until="distill"))

    assert trains(project)
    for name, text in {"cfg.json": '"b.txt"', "b.txt": "2", "forward.txt": "3", "method.txt": "4"}.items():
        assert trains(project, **{name: text}), name
    moved = shutil.move(project, project.with_name("moved"))
    assert not trains(Path(moved), **{"a.txt": "no longer opened"})
