"""Turns a module into ONNX. Only this file knows which of torch's two exporters does it."""

import io
import warnings

import onnx
import torch
from torch import Tensor, nn

from kdpipe.errors import KdpipeError

# The legacy exporter is deprecated, but many times faster. A public function that only it has shows that it is there.
HAS_LEGACY_EXPORTER = hasattr(torch.onnx, "register_custom_op_symbolic")
_OLDEST_NEW_OPSET = 18  # asked for an older one, the new exporter may write this one without a word


class ExportError(KdpipeError):
    pass


def trace(module: nn.Module, example: Tensor, outputs: list[str], opset: int = 17, any_batch: bool = True) -> bytes:
    exporter = _legacy_exporter if HAS_LEGACY_EXPORTER else _new_exporter
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # attention's fused operator has no ONNX form
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return exporter(module.eval(), example, outputs, opset, any_batch)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ExportError(
            f"it cannot be exported at opset {opset}: {str(error).strip().splitlines()[0][:300]}"
        ) from error
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _legacy_exporter(module: nn.Module, example: Tensor, outputs: list[str], opset: int, any_batch: bool) -> bytes:
    content = io.BytesIO()
    torch.onnx.export(
        module,
        (example,),
        content,  # type: ignore[arg-type]
        input_names=["image"],
        output_names=outputs,
        opset_version=opset,
        dynamic_axes={name: {0: "batch"} for name in ["image", *outputs]} if any_batch else None,
        dynamo=False,
    )
    return content.getvalue()


def _new_exporter(module: nn.Module, example: Tensor, outputs: list[str], opset: int, any_batch: bool) -> bytes:
    program = torch.onnx.export(  # given no file, it keeps the weights inside the model
        module,
        (example,),
        input_names=["image"],
        output_names=outputs,
        opset_version=max(opset, _OLDEST_NEW_OPSET),
        dynamic_shapes=({0: "batch"},) if any_batch else None,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    if opset < _OLDEST_NEW_OPSET:
        for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "allowzero"):
            attribute.i = 0  # opset 13 lacks it, and it matters only to empty tensors
        model = onnx.version_converter.convert_version(model, opset)
    # It writes IR 10 whatever the opset, which old runtimes refuse, and stack traces that name local paths.
    model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import))
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        part.ClearField("metadata_props")
    return bytes(model.SerializeToString())
