"""Stores low-precision weights in as few bits as they have. Standard operators unpack them when the file is loaded."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kdpipe.export.onnx_file import finish
from kdpipe.job import Array

_BITS = {1: 2, 7: 4, 127: 8}
_FEWEST_WEIGHTS = 256


def _whole_numbers(weight: Array) -> tuple[Array, Array, int] | None:
    """Codes from -levels to levels, each channel's scale, and the levels, if that loses nothing."""
    for levels in _BITS:
        for axis in (0, weight.ndim - 1):
            scale = np.abs(weight).max(tuple(set(range(weight.ndim)) - {axis}), keepdims=True) / np.float32(levels)
            codes = weight / np.where(scale > 0, scale, 1)
            if np.abs(codes - np.rint(codes)).max() < 1e-3:
                return np.rint(codes).astype(int), scale, levels
    return None


def packed(content: bytes) -> bytes:
    model = onnx.load_from_string(content)
    graph, nodes, constants = model.graph, [], {}
    for tensor in list(graph.initializer):
        weight, name = numpy_helper.to_array(tensor), tensor.name
        found = weight.dtype == np.float32 and weight.ndim > 1 and weight.size >= _FEWEST_WEIGHTS
        if not (found and (exact := _whole_numbers(weight))):
            continue
        codes, scale, levels = exact
        shifts, table = np.arange(0, 8, _BITS[levels]), f"unpacking.{levels}"
        constants[table] = (((np.arange(256)[:, None] >> shifts) % 2 ** _BITS[levels]) - levels).astype(np.float32)
        grouped = np.resize(codes + levels, (-(-codes.size // len(shifts)), len(shifts)))
        parts = {"bytes": (grouped << shifts).sum(1).astype(np.uint8), "scale": scale}
        parts |= {key: np.array(value, np.int64) for key, value in {"flat": [-1], "start": [0]}.items()}
        parts |= {"end": np.array([weight.size], np.int64), "shape": np.array(weight.shape, np.int64)}
        constants |= {f"{name}.{key}": value for key, value in parts.items()}
        nodes += [
            helper.make_node("Cast", [f"{name}.bytes"], [f"{name}.0"], to=onnx.TensorProto.INT32),
            helper.make_node("Gather", [table, f"{name}.0"], [f"{name}.1"]),
            helper.make_node("Reshape", [f"{name}.1", f"{name}.flat"], [f"{name}.2"]),
            helper.make_node("Slice", [f"{name}.2", f"{name}.start", f"{name}.end"], [f"{name}.3"]),
            helper.make_node("Reshape", [f"{name}.3", f"{name}.shape"], [f"{name}.4"]),
            helper.make_node("Mul", [f"{name}.4", f"{name}.scale"], [name]),
        ]
        graph.initializer.remove(tensor)
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)
    return finish(model, model.opset_import[0].version)
