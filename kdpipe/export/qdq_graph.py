"""Runs an ONNX graph in torch, with its rounding simulated, so that a quantised file can be probed and trained."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional as F

Attributes = dict[str, Any]
_BIAS_STEP = 256  # a bias counts in far finer units than a weight, so its steps are scaled up to match


def _padded(x: Tensor, a: Attributes, value: float = 0.0) -> tuple[Tensor, list[int]]:
    top, left, bottom, right = a.get("pads", [0] * 4)
    if (top, left) == (bottom, right):
        return x, [top, left]
    return F.pad(x, (left, right, top, bottom), value=value), [0, 0]


def _conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, padding = _padded(x.contiguous(memory_format=torch.channels_last), a)
    return F.conv2d(x, weight, bias, a.get("strides", 1), padding, a.get("dilations", 1), a.get("group", 1))


def _max_pool(a: Attributes, x: Tensor) -> Tensor:
    x, padding = _padded(x, a, -torch.inf)
    return F.max_pool2d(x, a["kernel_shape"], a.get("strides", 1), padding, ceil_mode=bool(a.get("ceil_mode")))


def _average_pool(a: Attributes, x: Tensor) -> Tensor:
    x, padding = _padded(x, a)
    options = bool(a.get("ceil_mode")), bool(a.get("count_include_pad"))
    return F.avg_pool2d(x, a["kernel_shape"], a.get("strides", 1), padding, *options)


def _mean(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.mean(a["axes"] if axes is None else axes.tolist(), keepdim=bool(a.get("keepdims", 1)))


# The operators of ordinary convolutional classifiers. The first axis is always the batch, whatever the file fixed.
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda a, x, y: x + y,
    "AveragePool": _average_pool,
    "Cast": lambda a, x: x.float(),
    "Clip": lambda a, x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "Conv": _conv,
    "Div": lambda a, x, y: x / y,
    "Flatten": lambda a, x: x.flatten(1),
    "Gemm": lambda a, x, w, b=None: F.linear(x, w if a.get("transB") else w.T, b),
    "GlobalAveragePool": lambda a, x: x.mean((2, 3), keepdim=True),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": lambda a, x: F.hardswish(x),
    "Identity": lambda a, x: x,
    "LeakyRelu": lambda a, x: F.leaky_relu(x, a.get("alpha", 0.01)),
    "MatMul": lambda a, x, y: x @ y,
    "MaxPool": _max_pool,
    "Mul": lambda a, x, y: x * y,
    "ReduceMean": _mean,
    "Relu": lambda a, x: x.relu(),
    "Reshape": lambda a, x, shape: x.reshape(len(x), *shape[1:].tolist()),
    "Resize": lambda a, x, _, scales, sizes: F.interpolate(x, sizes[2:].tolist(), mode="bilinear"),
    "Sigmoid": lambda a, x: x.sigmoid(),
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1)),
    "Sub": lambda a, x, y: x - y,
    "Transpose": lambda a, x: x.permute(a["perm"]),
}


def can_simulate(content: bytes) -> bool:
    used = {node.op_type for node in onnx.load_from_string(content).graph.node}
    return used <= {*_OPERATORS, "QuantizeLinear", "DequantizeLinear"}


class QdqGraph(nn.Module):
    """Its parameters are the file's integer weights, held as floats. Scales and zero points stay fixed."""

    def __init__(self, content: bytes, unrounded: bytes | None = None) -> None:
        """`unrounded` is the float file that was quantised, from which the weights get their fractions back."""
        super().__init__()
        self.model = onnx.load_from_string(content)
        graph = self.model.graph
        self.nodes = [(n, {a.name: onnx.helper.get_attribute_value(a) for a in n.attribute}) for n in graph.node]
        self.planar = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        self.constants = _tensors(self.model)
        self.pooled = [node.input[0] for node in graph.node if node.op_type in ("Gemm", "MatMul", "Conv")][-1]
        floats = _tensors(onnx.load_from_string(unrounded)) if unrounded else {}
        self.integers = nn.ParameterList()
        self.places: dict[str, int] = {}
        for node, attributes in self.nodes:
            name = node.input[0]
            if node.op_type == "DequantizeLinear" and name in self.constants and name not in self.places:
                stored, (scale, zero) = self.constants[name], self._grid(node, attributes)
                exact = floats.get(name.removesuffix("_quantized"))
                value = exact / scale + zero if exact is not None and exact.shape == stored.shape else stored.float()
                self.places[name] = len(self.integers)
                self.integers.append(nn.Parameter(value / _limits(stored)[2]))

    def _grid(self, node: onnx.NodeProto, attributes: Attributes) -> tuple[Tensor, Tensor]:
        scale = self.constants[node.input[1]]
        zero = self.constants[node.input[2]].float() if len(node.input) > 2 else torch.zeros_like(scale)
        shape = [-1] + [1] * (self.constants[node.input[0]].ndim - 1 - attributes.get("axis", 1))
        return (scale.view(shape), zero.view(shape)) if scale.numel() > 1 else (scale, zero)

    def _integers(self, name: str, rounded: bool = True) -> Tensor:
        low, high, step = _limits(self.constants[name])
        value: Tensor = (self.integers[self.places[name]] * step).clamp(low, high)
        return value + (value.round() - value).detach() if rounded else value  # gradients pass straight through

    def values(self, images: Tensor, only: str | None = None) -> dict[str, Tensor]:
        """Every tensor, by name. With `only`, just that tensor or weight is rounded."""
        values = self.constants | {"image": images if self.planar else images.permute(0, 2, 3, 1)}
        for node, attributes in self.nodes:
            source = node.input[0]
            if node.op_type == "QuantizeLinear":
                scale, zero = float(values[node.input[1]]), int(values[node.input[2]])
                if only in (None, source):
                    result = torch.fake_quantize_per_tensor_affine(values[source], scale, zero, 0, 255)
                else:  # the quantiser folds each ReLU into the clamp that follows it
                    result = values[source].clamp(-zero * scale, (255 - zero) * scale)
            elif source in self.places:
                scales, zeros = self._grid(node, attributes)
                result = (self._integers(source, only in (None, source)) - zeros) * scales
            elif node.op_type == "DequantizeLinear":
                result = values[source]
            else:
                result = _OPERATORS[node.op_type](attributes, *(values.get(name) for name in node.input))
            values[node.output[0]] = result
        return values

    def forward(self, images: Tensor) -> Tensor:
        return self.values(images)["logits"]

    def rounding_points(self) -> dict[str, list[str]]:
        """Each rounded activation, with the operators that must stay in float to spare it."""
        nodes = self.model.graph.node

        def readers(tensor: str) -> list[onnx.NodeProto]:
            direct = [node for node in nodes if tensor in node.input]
            return [n for node in direct for n in (readers(node.output[0]) if "uantize" in node.op_type else [node])]

        rounded = [node.input[0] for node in nodes if node.op_type == "QuantizeLinear"]
        return {t: [n.name for n in nodes if t in n.output] + [n.name for n in readers(t)] for t in rounded}

    def content(self) -> bytes:
        """The file, with the present weights."""
        for tensor in self.model.graph.initializer:
            if tensor.name in self.places:
                values = self._integers(tensor.name).detach().round().to(self.constants[tensor.name].dtype)
                tensor.CopyFrom(numpy_helper.from_array(values.contiguous().numpy(), tensor.name))
        return bytes(self.model.SerializeToString())


def _tensors(model: onnx.ModelProto) -> dict[str, Tensor]:
    return {
        tensor.name: torch.from_numpy(np.array(numpy_helper.to_array(tensor))) for tensor in model.graph.initializer
    }


def _limits(stored: Tensor) -> tuple[int, int, int]:
    """The least and greatest value of a stored tensor, and the size of its training steps."""
    return {torch.int8: (-64, 64, 1), torch.uint8: (0, 255, 2), torch.int32: (-(2**30), 2**30, _BIAS_STEP)}[
        stored.dtype
    ]
