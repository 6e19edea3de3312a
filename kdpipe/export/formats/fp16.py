"""ONNX with half-precision weights and arithmetic."""

import warnings

import onnx

from kdpipe.export.deliverable import Deliverable
from kdpipe.export.formats.float import Onnx
from kdpipe.export.onnx_file import converted


class HalfPrecision(Onnx):
    tolerance = None

    def write(self, student: Deliverable) -> bytes:
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = OnnxModel(onnx.load_from_string(content := super().write(student)))
        with warnings.catch_warnings(action="ignore"):
            model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        model.topological_sort(is_deterministic=True)
        return converted(model.model, content, "fp16")


FORMAT = HalfPrecision()
