"""Writes a network as one self-contained ONNX file, and checks the file itself."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from kdpipe.export.deliverable import Deliverable
from kdpipe.export.tracing import ExportError, trace
from kdpipe.job import Array
from kdpipe.models.folding import folded
from kdpipe.models.network import Network
from kdpipe.specs.catalog import architecture

_NEWEST_IR = 9  # of ONNX Runtime 1.15


class _Delivered(nn.Module):
    def __init__(self, network: Network, planar: bool, temperature: float) -> None:
        super().__init__()
        self.network, self.planar, self.temperature = network, planar, temperature

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(image if self.planar else image.permute(0, 3, 1, 2).float())
        return logits, self.network.label_kind.activation(logits / self.temperature)


def export(student: Deliverable) -> bytes:
    network, interface = student.network, student.interface
    planar = interface.input == "float_nchw"
    example = torch.zeros(interface.batch or 2, *network.size, interface.channels, dtype=torch.uint8)
    example = example.permute(0, 3, 1, 2).float() if planar else example
    # A sum of branches would no longer have low-precision weights.
    delivered = _Delivered(network if student.packed else folded(network), planar, student.temperature)
    model = onnx.load_from_string(
        trace(delivered, example, ["logits", "probabilities"], interface.opset, not interface.batch)
    )
    for output in model.graph.output:  # shape inference can lose the number of classes
        output.type.tensor_type.shape.dim[1].dim_value = len(student.labels)
    metadata = {
        "labels": json.dumps(student.labels),
        "fit": interface.fit,
        "architecture": architecture(network.blueprint.model, network.blueprint.size, "float"),
    }
    if interface.pixel_range:
        metadata["pixel_range"] = json.dumps(interface.pixel_range)
    onnx.helper.set_model_props(model, metadata)
    return finish(model, interface.opset)


def converted(model: onnx.ModelProto, original: bytes, precision: str) -> bytes:
    """Finishes a model made from `original`, with its metadata and nothing that the converter added."""
    source = onnx.load_from_string(original)
    metadata = {entry.key: entry.value for entry in source.metadata_props}
    metadata["architecture"] = f"{metadata['architecture'].rpartition(' ')[0]} {precision}"
    onnx.helper.set_model_props(model, metadata)
    model.ir_version = source.ir_version
    return finish(model, source.opset_import[0].version)


def finish(model: onnx.ModelProto, opset: int) -> bytes:
    """Strips what old runtimes refuse or what names local paths, and checks what is left."""
    standard = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if vendor := sorted({f"{node.domain}.{node.op_type}" for node in model.graph.node if node.domain}):
        raise ExportError(f"it needs operators outside the standard: {', '.join(vendor)}")
    if set(standard) != {opset} or model.ir_version > _NEWEST_IR:
        raise ExportError(f"the exporter wrote opset {standard} and IR {model.ir_version}, not opset {opset}")
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.append(onnx.helper.make_opsetid("", opset))
    for node in model.graph.node:
        node.ClearField("doc_string")
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def require_close(outputs: Array, expected: Array, tolerance: float = 1e-3) -> float:
    gap = float(np.abs(outputs - expected).max()) if outputs.shape == expected.shape else math.inf
    if not gap <= tolerance * max(1.0, float(np.abs(expected).max())):
        raise ExportError(f"its outputs differ from PyTorch's by up to {gap:.3g}; does its code branch on values?")
    return gap


@contextmanager
def runtime_errors() -> Iterator[None]:
    """ONNX Runtime's errors share no base class."""
    try:
        yield
    except (ExportError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ExportError(f"{type(error).__name__}: {str(error)[:300]}") from error
