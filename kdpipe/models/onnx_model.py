"""An ONNX file in the place of a torch module."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from kdpipe.errors import InputError
from kdpipe.facts.models import Blueprint
from kdpipe.job import Array, Job
from kdpipe.models import user_file
from kdpipe.models.outputs import are_probabilities

_INPUT_TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8, "int8": np.int8}
_FLOATS, _BYTES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE), (TensorProto.UINT8, TensorProto.INT8)
_KEEPS_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "QuantizeLinear", "DequantizeLinear")
_HALF_A_STEP = 1 / 512  # of a quantised probability


def _graph_of(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # protobuf's
        raise InputError(f"{path} is not an ONNX file: {error}") from None


def side_files(path: Path) -> list[Path]:
    """The files that hold its weights, if it does not hold them itself."""

    def tensors(message: Any) -> Iterator[TensorProto]:
        for field, value in message.ListFields():
            for part in (value if hasattr(value, "extend") else [value]) if field.message_type else ():
                yield from [part] if isinstance(part, TensorProto) else tensors(part)

    entries = (entry for tensor in tensors(_graph_of(path)) for entry in tensor.external_data)
    files = [path.parent / name for name in dict.fromkeys(e.value for e in entries if e.key == "location")]
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"{path} keeps its weights in {missing[0]}, which does not exist. Copy that file too.")
    return files


def _expose_logits(graph: onnx.GraphProto) -> dict[str, bool]:
    """Moves each output to before its softmax or sigmoid, whose result is rounded, and makes it float32.

    Returns the outputs that can hold scores, each with whether it is still quantised.
    """
    makers = {name: node for node in graph.node for name in node.output}
    outputs, quantised = [(each.name, each.type.tensor_type.elem_type) for each in graph.output], {}
    del graph.output[:]
    for name, kind in outputs:
        node, rounding = makers.get(name), None
        while node and node.op_type in _KEEPS_VALUES:
            rounding = rounding or (node if node.op_type == "QuantizeLinear" else None)
            node = makers.get(node.input[0])
        if kind not in _FLOATS + _BYTES:
            continue
        if node and node.op_type in ("Softmax", "Sigmoid"):
            source = node.input[0]
        elif node and node.op_type in ("QLinearSoftmax", "QLinearSigmoid"):
            source = f"{name}/dequantised"
            graph.node.append(helper.make_node("DequantizeLinear", node.input[:3], [source]))
        elif kind in _FLOATS:
            source = name
        elif rounding:
            source = rounding.input[0]
        else:
            continue
        graph.node.append(helper.make_node("Cast", [source], [f"{name}/logits"], to=TensorProto.FLOAT))
        graph.output.append(helper.make_tensor_value_info(f"{name}/logits", TensorProto.FLOAT, None))
        quantised[name] = source == name and rounding is not None
    return quantised


def _open(model: onnx.ModelProto, path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"ONNX Runtime cannot load {path}: {error}") from None


class OnnxModel(nn.Module):
    """Takes [batch, channels, height, width] floats, whatever the file wants, and returns each output as logits."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        model = _graph_of(path)
        self.output_names = [output.name for output in model.graph.output]
        self._quantised = _expose_logits(model.graph)
        self._are_probabilities: dict[str, bool] | None = None
        if not self._quantised:
            raise InputError(f"{path} has no output of class scores, as floats or with a known scale.")
        self.session = _open(model, path)
        entry, *others = self.session.get_inputs()
        kind = entry.type.removeprefix("tensor(").removesuffix(")")
        if others or len(entry.shape) != 4 or kind not in _INPUT_TYPES:
            raise InputError("An ONNX teacher needs one input: a batch of float or 8-bit images.")
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.labels: list[str] | None = json.loads(metadata["labels"]) if {"labels", "fit"} <= set(metadata) else None
        self.name, self.input_type, self.bytes = entry.name, _INPUT_TYPES[kind], "int8" in kind
        self.planar = entry.shape[1] in (1, 3) or entry.shape[3] not in (1, 3)
        self.batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in entry.shape)
        self.channels, *self.size = sides if self.planar else sides[2:] + sides[:2]

    def __deepcopy__(self, memo: object) -> "OnnxModel":
        return self

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        if self._are_probabilities is None:
            self._are_probabilities = self._probe(images.shape[1:])
        logits = {}
        for name, scores in self._run(images).items():
            if self._are_probabilities[name]:
                scores = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
                scores = scores.clamp_min(_HALF_A_STEP if self._quantised[name] else 1e-30).log()
            elif scores.shape[1] == 1:  # the log-odds of the second of two classes
                scores = torch.cat([-scores, scores], 1) / 2
            logits[name] = scores.to(images.device)
        return next(iter(logits.values())) if len(self.output_names) == len(logits) == 1 else logits

    def _probe(self, shape: torch.Size) -> dict[str, bool]:
        """Which outputs are probabilities still, from a softmax or sigmoid that is spelt out in other operators."""
        noise = torch.rand(6, *shape, generator=torch.Generator().manual_seed(0))
        tints = torch.tensor([[0, 0, 0], [1, 1, 1], [-2, 1, 2], [255, 0, 0], [0, 255, 0], [0, 0, 255]])
        found = {}
        for name, scores in self._run(noise * tints[:, : shape[0], None, None]).items():
            scores = scores[scores.isfinite().all(1)]
            tolerance = 0.01 + self._quantised[name] * scores.shape[1] * _HALF_A_STEP
            in_range = bool(len(scores) and scores.min() >= 0 and scores.max() <= 1.01)
            found[name] = in_range and (scores.shape[1] == 1 or are_probabilities(scores, tolerance))
        return found

    def _run(self, images: Tensor) -> dict[str, Tensor]:
        values: Array = (images if self.planar else images.permute(0, 2, 3, 1)).cpu().numpy()
        if self.bytes:
            values = values.round().clip(0, 255) - (128 if self.input_type is np.int8 else 0)
        values = np.ascontiguousarray(values, self.input_type)
        step = self.batch or len(values)
        padded = np.resize(values, (-len(values) // step * -step, *values.shape[1:])) if self.batch else values
        try:
            parts = [self.session.run(None, {self.name: part}) for part in np.split(padded, len(padded) // step)]
        except Exception as error:  # as above
            raise RuntimeError(str(error)) from None
        return {
            name: torch.from_numpy(np.concatenate([part.reshape(step, -1) for part in output])[: len(values)])
            for name, output in zip(self._quantised, zip(*parts, strict=True), strict=True)
            if step == 1 or output[0].shape[:1] == (step,)
        }


def build(blueprint: Blueprint, job: Job, pretrained: bool) -> nn.Module:
    return OnnxModel(user_file.locate(blueprint.model, job, blueprint.reads))
