"""torch's new ONNX exporter can take the legacy one's place."""

import os
import subprocess

import numpy as np
import onnx
import pytest
import torch
from helpers import CLASSES, network

from kdpipe.device.predict import Classifier
from kdpipe.export import onnx_file, tracing
from kdpipe.export.formats import Deliverable
from kdpipe.export.formats.float import FORMAT
from kdpipe.export.scoring import check_parity
from kdpipe.facts.delivery import Interface

FRAMES = np.random.default_rng(0).integers(0, 256, (5, 24, 24, 3), np.uint8)
ON_THE_OLD_RUNTIME = """
import numpy, onnxruntime
assert onnxruntime.__version__.startswith("1.15.")
session = onnxruntime.InferenceSession("student.onnx")
numpy.save("logits.npy", session.run(["logits"], {"image": numpy.load("frames.npy")})[0])
"""


@pytest.fixture(scope="module")
def student():
    return network("cifar_resnet8")


def by_the_new_exporter(student, opset=17, input="uint8_nhwc", batch=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "HAS_LEGACY_EXPORTER", False)
        patch.delattr(tracing, "_legacy_exporter")
        return onnx_file.export(Deliverable(student, Interface(3, "stretch", opset, input, batch), list(CLASSES)))


@pytest.fixture(scope="module")
def content(student):
    return by_the_new_exporter(student)


def test_the_tested_torch_has_the_faster_legacy_exporter():
    assert tracing.HAS_LEGACY_EXPORTER


def test_the_file_keeps_the_contract(student, content):
    model = onnx.load_from_string(content)
    assert (model.ir_version, [(each.domain, each.version) for each in model.opset_import]) == (8, [("", 17)])
    assert Classifier(content).session.get_inputs()[0].shape == ["batch", 24, 24, 3]
    assert check_parity(FORMAT, content, student, FRAMES) < 1e-5  # at batches of 1 and 5; traced at 2
    assert not any(place in content for place in (b"site-packages", b"kdpipe/", b"stack_trace"))


def test_the_accelerator_form(student):
    content = by_the_new_exporter(student, opset=13, input="float_nchw", batch=2)
    model = onnx.load_from_string(content)
    assert (model.ir_version, model.opset_import[0].version) == (7, 13)
    assert Classifier(content).session.get_inputs()[0].shape == [2, 3, 24, 24]
    assert check_parity(FORMAT, content, student, FRAMES) < 1e-5


@pytest.mark.skipif("KDPIPE_OLD_RUNTIME" not in os.environ, reason="set it to a Python that has onnxruntime 1.15")
def test_an_old_runtime_gives_the_same_answers(student, content, tmp_path):
    (tmp_path / "student.onnx").write_bytes(content)
    np.save(tmp_path / "frames.npy", FRAMES)
    subprocess.run([os.environ["KDPIPE_OLD_RUNTIME"], "-c", ON_THE_OLD_RUNTIME], cwd=tmp_path, check=True)
    with torch.no_grad():
        expected = student.eval()(torch.from_numpy(FRAMES).permute(0, 3, 1, 2).float())
    assert np.allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-5)
