"""ONNX in single precision."""

from kdpipe.device.predict import Classifier
from kdpipe.export import onnx_file
from kdpipe.export.deliverable import Deliverable
from kdpipe.export.formats import Format
from kdpipe.export.packing import packed


class Onnx(Format):
    suffix, runtime = ".onnx", "ONNX Runtime"

    def write(self, student: Deliverable) -> bytes:
        return packed(onnx_file.export(student)) if student.packed else onnx_file.export(student)

    def load(self, content: bytes, threads: int) -> Classifier:
        return Classifier(content, threads)


FORMAT = Onnx()
