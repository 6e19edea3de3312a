"""Static and dynamic int8 quantisation, by ONNX Runtime's quantiser."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from kdpipe.export import onnx_file
from kdpipe.hardware import cpu_has
from kdpipe.job import Array

Feeds = Sequence[dict[str, Array]]
WEIGHTED = ("Conv", "Gemm", "MatMul")


@dataclass(frozen=True)
class Recipe:
    """Activations are uint8. Signed weights keep to 7 bits, since 8 overflow on x86 without VNNI."""

    per_channel: bool = True
    signed: bool = True
    clipped: bool = True
    """Ranges are the mean of each feed's extremes, which cuts off rare outliers."""
    in_float: tuple[str, ...] = ()

    def __str__(self) -> str:
        words = ["per channel" if self.per_channel else "per tensor"]
        words += ["7-bit weights" if self.signed else "unsigned 8-bit weights", "clipped" if self.clipped else "full"]
        return f"{', '.join(words)} ranges" + (f", {len(self.in_float)} layers in float" if self.in_float else "")


class _Reader:
    def __init__(self, feeds: Feeds) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


@contextmanager
def _workshop(content: bytes, scratch: Path) -> Iterator[tuple[Path, Path]]:
    """The quantiser works on files, and writes others beside them."""
    folder = scratch / "quantizer"
    folder.mkdir(exist_ok=True)
    (folder / "in.onnx").write_bytes(content)
    logging.disable(logging.WARNING)
    try:
        with onnx_file.runtime_errors():
            yield folder / "in.onnx", folder / "out.onnx"
    finally:
        logging.disable(logging.NOTSET)
        shutil.rmtree(folder)


def simplified(content: bytes, scratch: Path) -> bytes:
    """With constants and batch norm folded, using standard operators only."""
    import onnxruntime

    with _workshop(content, scratch) as (source, result):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(result), 3
        onnxruntime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])
        return result.read_bytes()


def _static(content: bytes, feeds: Feeds, recipe: Recipe, scratch: Path, reduce_range: bool) -> onnx.ModelProto:
    from onnxruntime.quantization import QuantType, quantize_static

    nodes = onnx.load_from_string(content).graph.node
    weighted = [i for i, node in enumerate(nodes) if node.op_type in WEIGHTED] or [0]
    # The input's normalisation and the output's softmax stay exact.
    outside = [node.name for i, node in enumerate(nodes) if i < weighted[0] or node.op_type == "Softmax"]
    outside += [node.name for node in nodes if "logits" in node.input]
    options: dict[str, Any] = {"CalibMovingAverage": recipe.clipped, "WeightSymmetric": recipe.signed}
    with _workshop(content, scratch) as (source, result):
        quantize_static(
            source,
            result,
            _Reader(feeds),
            per_channel=recipe.per_channel,
            reduce_range=reduce_range,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8 if recipe.signed else QuantType.QUInt8,
            nodes_to_exclude=[*outside, *recipe.in_float],
            extra_options=options,
        )
        model = onnx.load(result)
    _leave_output_unrounded(model)
    return model


def _leave_output_unrounded(model: onnx.ModelProto) -> None:
    """Logits rounded to 256 levels would tie, and would be cut off at the calibration's range."""
    producers = {output: node for node in model.graph.node for output in node.output}
    name = model.graph.output[0].name
    dequantize = producers[name]
    if dequantize.op_type == "DequantizeLinear":
        quantize = producers[dequantize.input[0]]
        producers[quantize.input[0]].output[0] = name
        model.graph.node.remove(quantize)
        model.graph.node.remove(dequantize)
    used = {name for node in model.graph.node for name in node.input}
    for unused in [tensor for tensor in model.graph.initializer if tensor.name not in used]:
        model.graph.initializer.remove(unused)


def for_delivery(content: bytes, feeds: Feeds, recipe: Recipe, scratch: Path) -> bytes:
    """`content` comes from `simplified`."""
    return onnx_file.converted(_static(content, feeds, recipe, scratch, recipe.signed), content, "int8")


def for_this_machine(content: bytes, feeds: Feeds, convolutional: bool, scratch: Path) -> bytes:
    """For a teacher. Transformers' activations have outliers that only ranges found at run time can bear."""
    from onnxruntime.quantization import quantize_dynamic

    content = simplified(content, scratch)
    reduce_range = cpu_has("avx2") and not cpu_has("avx512_vnni")
    if convolutional:
        return bytes(_static(content, feeds, Recipe(), scratch, reduce_range).SerializeToString())
    with _workshop(content, scratch) as (source, result):
        quantize_dynamic(source, result, ["MatMul"], per_channel=True, reduce_range=reduce_range)
        return result.read_bytes()
