"""ONNX teachers as converters and quantisers write them."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from helpers import built, facts_of, photos, ran, write_spec
from onnx import TensorProto, helper, numpy_helper

from kdpipe.errors import InputError
from kdpipe.models.onnx_model import OnnxModel, side_files

FLOAT, HALF, BYTE = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8
IMAGES = torch.rand(5, 3, 1, 1, generator=torch.Generator().manual_seed(0)).expand(5, 3, 24, 24)
BY_TINT = 40 * np.eye(3, dtype="f4")[::-1]  # the classes are blue, green and red
STEPS = {"step": np.float32(1 / 256), "zero": np.uint8(0), "coarse": np.float32(0.25)}


def write(path, nodes, outputs, weight=BY_TINT, kind=FLOAT, **saving):
    """`z` is each channel's mean times `weight`. Nodes are written as "Operator inputs... output"."""
    steps = [line.split() for line in ("GlobalAveragePool x mean", "Flatten mean pooled", "MatMul pooled w z", *nodes)]
    path.parent.mkdir(exist_ok=True)
    constants = {"axis": np.array([1]), **STEPS}
    used = {name for step in steps for name in step}
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [output]) for operator, *inputs, output in steps],
        "teacher",
        [helper.make_tensor_value_info("x", kind, ["n", 3, 24, 24])],
        [helper.make_tensor_value_info(name, each, None) for name, each in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants | {"w": weight}).items() if k in used],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path, **saving)
    return path


QUANTISED = ["Softmax z p", "QuantizeLinear p step zero q"]


@pytest.mark.parametrize(
    ("nodes", "outputs", "kind"),
    [
        (["Softmax z p"], {"p": HALF}, HALF),
        (QUANTISED, {"q": BYTE}, FLOAT),
        ([*QUANTISED, "DequantizeLinear q step zero out"], {"out": FLOAT}, FLOAT),
        (["QuantizeLinear z coarse zero q"], {"q": BYTE}, FLOAT),
        (["Exp z e", "ReduceSum e axis sum", "Div e sum p"], {"p": FLOAT}, FLOAT),
        (["Sigmoid z p"], {"p": FLOAT}, FLOAT),
    ],
)
def test_scores_become_the_logits_behind_them(tmp_path, nodes, outputs, kind):
    weight = BY_TINT.astype("f2" if kind == HALF else "f4") / 2
    logits = OnnxModel(write(tmp_path / "t.onnx", nodes, outputs, weight, kind))(IMAGES)
    expected = 20 * IMAGES.mean((2, 3)).flip(1)
    assert torch.allclose(logits.log_softmax(1), expected.log_softmax(1), atol=0.05)


@pytest.mark.parametrize(("nodes", "output"), [([], "z"), (["Sigmoid z p", "Squeeze p axis out"], "out")])
def test_one_score_is_the_second_of_two_classes(tmp_path, nodes, output):
    model = OnnxModel(write(tmp_path / "t.onnx", nodes, {output: FLOAT}, np.array([[3], [-3], [0]], "f4")))
    expected = (3 * (IMAGES[:, 0, 0, 0] - IMAGES[:, 1, 0, 0])).sigmoid()
    assert torch.allclose(model(IMAGES).softmax(1)[:, 1], expected, atol=1e-4)


def with_side_file(path, weight):
    path.with_name("t.data").unlink(missing_ok=True)
    return write(path, [], {"z": FLOAT}, weight, save_as_external_data=True, location="t.data", size_threshold=0)


def test_a_missing_side_file_is_named(tmp_path):
    path = with_side_file(tmp_path / "t.onnx", BY_TINT)
    (tmp_path / "t.data").unlink()
    with pytest.raises(InputError, match=r"t\.data, which does not exist"):
        side_files(path)


def test_side_files_are_part_of_the_key_and_move_with_the_project(session, project):
    teachers = [{"model": f"{name}/t.onnx", "mean": 0, "std": 1} for name in "ab"]

    def heard(folder):
        result = session.run(write_spec(folder, teachers), until="distill")
        views = [np.load(built(folder, result, name) / "view-0.npy") for name in ("targets", "targets_2")]
        return ran(result), round(float(views[1].sum() / views[0].sum()), 3)

    first, second = with_side_file(project / "a/t.onnx", BY_TINT), with_side_file(project / "b/t.onnx", 2 * BY_TINT)
    assert first.read_bytes() == second.read_bytes()
    assert heard(project)[1] == 2
    with_side_file(second, 3 * BY_TINT)
    again, ratio = heard(project)
    assert (ratio, "teacher" in again, "teacher_2" in again) == (3, False, True)
    assert heard(shutil.move(project, project.with_name("moved"))) == (set(), 3)


@pytest.mark.parametrize("stated", [{}, {"channel_order": "bgr", "output": 2, "mean": 0, "std": 1}])
def test_colour_order_and_output_are_found_or_stated(session, project, stated):
    outputs = {"label": TensorProto.INT64, "first": FLOAT, "z": FLOAT}
    write(project / "t.onnx", ["ArgMax z label", "Neg z first"], outputs, BY_TINT[::-1])
    result = session.run(write_spec(project, {"model": "t.onnx"} | stated), until="targets")
    blueprint = facts_of(project, result, "teacher")["blueprint"]
    assert (blueprint["bgr"], blueprint["output"]) == (True, "z")
    assert facts_of(project, result, "targets")["val"]["top1"] > 0.9


def test_a_teacher_that_may_have_seen_the_test_images_is_marked(session, project):
    write(project / "t.onnx", [], {"z": FLOAT})
    result = session.run(write_spec(project, {"model": "t.onnx"}))
    assert "bgr" not in facts_of(project, result, "teacher")["blueprint"]
    assert "may be inflated" in " ".join(result.notes) and "teacher (may be inflated)" in result.report.read_text()
    assert result.details["scores"]["teacher"]["may_be_inflated"]
    photos(project / "unseen", 3, start=100)
    result = session.run(write_spec(project, {"model": "t.onnx"}, data={"test": "unseen"}), until="teacher_test")
    assert facts_of(project, result, "teacher_test") == {}
