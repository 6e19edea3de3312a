"""The short, seeded runs whose keys and results are pinned in pinned.json.

They take a few steps each, because rounding differs between processors and every step magnifies the difference.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from helpers import CLASSES, merged, picture, save
from onnx import helper, numpy_helper
from safetensors.numpy import load_file, save_file
from small_hub import seeded_weights, small_hub

import kdpipe

ROOT = Path(__file__).parent.parent
# Defaults follow from the hardware, so every machine is made to look like a plain CPU.
PLAIN_CPU = {"KDPIPE_DEVICE": "cpu", "KDPIPE_FLOAT32": "1", "OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}

SHORT = {"epochs": 2, "batch_size": 16}
SGD = {"optimizer": "sgd", "lr": 0.02}
BASE = {
    "data": {"path": "photos", "augment": True, "val_fraction": 0.17, "test_fraction": 0.17},
    "teacher": {"model": "cifar_resnet8", **SHORT},
    "student": {"model": "lenet5_half"},
    "distill": SHORT,
    "baseline": False,
    "export": {"int8": False},
}
WEIGHTS = {"model": "cifar_resnet8", "weights": "teacher.safetensors", "check": False}
OWN_MODEL = """
from torch import nn

def small(num_classes):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes)
    return nn.Sequential(*layers)
"""


@dataclass(frozen=True)
class Run:
    spec: dict
    until: str | None = "distill"
    """The stages after it have their keys pinned, and are not built."""


def run(until="distill", teacher=None, **changes):
    return Run(merged(BASE, changes) | ({"teacher": teacher} if teacher else {}), until)


def method(name, **settings):
    return run(distill={"method": name, **settings})


def data_free(name, until="distill", student="lenet5_half", **more):
    """An epoch has 120 rounds, so the rates are low enough for rounding not to build up."""
    teacher = WEIGHTS | {"classes": CLASSES, "image_size": 8, "mean": [0.4] * 3, "std": [0.2] * 3}
    distill = {"method": name, "epochs": 1, "batch_size": 4, "generator_width": 4, "generator_lr": 3e-6, "replays": 1}
    distill |= {"optimizer": "sgd", "lr": 1e-4}
    return Run({"teacher": teacher, "student": {"model": student}, "distill": distill, **more}, until)


PLAIN_METHODS = ("labels", "kd", "logits", "noisy", "dkd", "dist", "adversarial", "function_matching")
PLAIN_METHODS += ("attention", "nst", "review", "mutual", "rocket", "born_again")
RUNS = {name: method(name) for name in PLAIN_METHODS} | {
    "projection": run("export", distill={"method": "projection"}),
    "apprentice": run("export", distill={"method": "apprentice"}),
    "apprentice A": method("apprentice", scheme="A", precision="int8"),
    "apprentice C": method("apprentice", scheme="C", precision="ternary"),
    "hint": run(init={"method": "hint", **SHORT}, distill={"anneal": True}),
    "fsp": run(init={"method": "fsp", **SHORT}, student={"model": "lenet5"}),
    "net2net": run(init={"method": "net2net"}, student={"model": "cifar_resnet14"}),
    "morphism": run(init={"method": "morphism"}, student={"model": "cifar_resnet14"}),
    "dafl": data_free("dafl"),
    "data_free": data_free("data_free", "generated", "cifar_resnet8", data={"test": "other"}),
    "own method": method("relations.py:Relations", settings={"strength": 5}),
    "added losses": run(distill={"standardise": True, "add": {"attention": 0.5, "nst": {"kernel": "gaussian"}}}),
    "averages": run(distill={"views": 2, "view_average": 0.5, "weight_average": 0.5, "optimizer": "adamw"}, seed=3),
    "live teacher": run(
        distill={"views": "live", **SGD}, data={"augment": {"crop": True, "flips": "both", "colour": True}}
    ),
    "peers": method("mutual", peers=["mlp_20", "cifar_resnet8"]),
    "generations alone": Run({k: v for k, v in method("born_again").spec.items() if k != "teacher"}, "evaluate"),
    "ensemble": run("evaluate", [BASE["teacher"], {"model": "lenet5", **SHORT}], data={"unlabeled": "unlabeled"}),
    "teacher data": run("targets", BASE["teacher"] | {"data": "other"}, finetune={"layers": "all", **SHORT}),
    "finetune head": run("targets", finetune={"layers": "head"}),
    "finetune last": run("targets", finetune={"layers": "last", **SHORT}),
    "weights": run("teacher_test", WEIGHTS),
    "onnx teacher": run(teacher={"model": "teacher.onnx", "classes": CLASSES}),
    "own model": run(
        "export",
        student={"model": "models.py:small"},
        data={"image_size": [12, 8], "fit": "crop"},
        export={"fp16": True, "opset": 13, "input": "float_nchw", "batch": 2},
    ),
    "backdrops": run("baseline", data={"path": "flawed", "augment": False}, baseline=True),
    "pretrained": Run({"data": {"path": "photos", "augment": True}, "distill": {"epochs": 1}}),
    "fallback": Run({"data": {"path": "flawed", "image_size": 32, "unlabeled": "unlabeled"}, "distill": {"epochs": 1}}),
    "second teacher": Run(
        {"data": {"path": "large", "augment": True, "image_size": 32, "val_fraction": 0.2}, "distill": {"epochs": 1}}
    ),
    "names": run("frames", {"image_size": 32}, data={"path": None, "unlabeled": "photos", "classes": CLASSES}),
    "own baseline": run("baseline", distill={"method": "labels"}, baseline=True),
    "one line": Run({"data": {"path": "photos"}}, "resolve"),
    "best effort": Run(
        {"data": {"path": "photos", "augment": True}, "effort": "best", "student": BASE["student"]}, "resolve"
    ),
    "automatic student": run("resolve", student={"model": "auto"}, data={"image_size": 16}, gates={"max_size_mb": 0.4}),
    "delivery": run(None, data={"image_size": 12}, baseline=True, export={"int8": True}, gates={"min_recall": 0.0}),
}


def write_inputs(folder):
    """Keys hash these files, so each has the same bytes everywhere: bitmaps, since compressors differ."""
    for seed in range(16):
        for label in CLASSES:
            save(picture(label, seed, 16), folder / f"photos/{label}/{seed}.bmp")
    for seed in range(6):
        for label in CLASSES:
            save(picture(label, seed, 72), folder / f"large/{label}/{seed}.bmp")
    for seed in range(100, 108):
        for label in CLASSES:
            save(picture(label, seed, 16), folder / f"other/{label}/{seed}.bmp")
        save(picture("red", seed + 100, 16), folder / f"unlabeled/{seed}.bmp")
    for seed in range(300, 360):
        image, is_flawed = picture("blue", seed, 16), seed % 6 == 0
        if is_flawed:
            image.putpixel((seed % 16, 7 * seed % 16), (90, 90, 150))
        save(image, folder / f"flawed/{'flawed' if is_flawed else 'good'}/{seed}.bmp")
    (folder / "models.py").write_bytes(OWN_MODEL.encode())
    example = (ROOT / "examples/own_method/relations.py").read_text()
    (folder / "relations.py").write_bytes(example.encode())
    (folder / "teacher.onnx").write_bytes(_colour_classifier().SerializeToString())


def _colour_classifier():
    nodes = [
        helper.make_node("GlobalAveragePool", ["image"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["colour"]),
        helper.make_node("MatMul", ["colour", "weight"], ["logits"]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 16, 16])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 3])
    weight = numpy_helper.from_array(4 * np.eye(3, dtype=np.float32)[::-1], "weight")
    graph = helper.make_graph(nodes, "colour", [image], [logits], [weight])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


class Project:
    """One store for all the runs, so that they share their data and teacher."""

    def __init__(self, folder, session):
        self.folder, self.session, self.stages = folder, session, folder / ".kdpipe/stages"
        write_inputs(folder)
        ids = self.build(run("teacher"))
        trained = load_file(self.stages / ids["teacher"] / "model.safetensors")
        save_file(seeded_weights({key: value.shape for key, value in trained.items()}), folder / WEIGHTS["weights"])

    def build(self, run):
        """Gives every stage's id by its name, each after those that it needs."""
        spec = self.folder / "spec.json"
        spec.write_text(json.dumps(run.spec))
        result = self.session.run(spec, until=run.until)
        assert result.status in ("ok", "gate_missed"), result.error
        planned = self.session.plan(spec)
        assert planned.status == "ok", planned.error
        return {stage.name: stage.id for stage in planned.stages}


@contextlib.contextmanager
def small_session(folder):
    """On a plain CPU, with small default models."""
    with mock.patch.dict(os.environ, PLAIN_CPU | small_hub(folder / "hub")), kdpipe.Session(progress=False) as session:
        yield session


@contextlib.contextmanager
def opened(folder):
    with small_session(folder) as session:
        yield Project(folder, session)
