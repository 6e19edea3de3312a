"""An ONNX file, which holds its weights and cannot be adapted."""

from kdpipe.teachers.weights import Weights


class Onnx(Weights):
    advice = "Name its outputs in teacher.classes, as the data spells them"


SOURCE = Onnx()
