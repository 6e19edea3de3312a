"""The names that a spec can use for models and methods, known without importing torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kdpipe.errors import did_you_mean

ModelKind = Literal["builtin", "timm", "torchvision", "source", "onnx"]
BUILTIN_MODELS = ("lenet5", "lenet5_half", "mlp_1200", "mlp_800")
CIFAR_RESNET = re.compile(r"cifar_resnet(\d{1,4})(x4)?")


@dataclass(frozen=True)
class MethodInfo:
    target: str
    """The class, as `module:name` under kdpipe.methods."""
    needs_teacher: bool = True


METHODS = {
    "labels": MethodInfo("labels:Labels", needs_teacher=False),
    "kd": MethodInfo("kd:SoftTargets"),
}
INIT_METHODS = {
    "hint": MethodInfo("hint:Hints"),
    "fsp": MethodInfo("fsp:FlowOfSolution"),
}


def model_kind(name: str) -> ModelKind:
    if name.startswith("timm:"):
        return "timm"
    if name.startswith("torchvision:"):
        return "torchvision"
    if name.lower().endswith(".onnx"):
        return "onnx"
    if re.fullmatch(r".+\.py:\w+", name):
        return "source"
    if resnet := CIFAR_RESNET.fullmatch(name):
        if int(resnet[1]) < 8 or int(resnet[1]) % 6 != 2:
            raise ValueError("A CIFAR ResNet's depth is 6n+2: 8, 14, 20, 26, 32, ...")
        return "builtin"
    if name in BUILTIN_MODELS:
        return "builtin"
    raise ValueError(
        f'Unknown model "{name}".{did_you_mean(name, (*BUILTIN_MODELS, "cifar_resnet8", "cifar_resnet20"))} '
        f"Use {', '.join(BUILTIN_MODELS)}, cifar_resnetN, timm:NAME, torchvision:NAME or FILE.py:FUNCTION."
    )


def architecture(model: str, size: Sequence[int], precision: str) -> str:
    """What a timing is filed under: latency does not depend on the weights."""
    name = (
        model.partition(".")[0] if model.startswith("timm:") else re.sub(r"\A([0-9a-f]{8})[0-9a-f]{56}", r"\1", model)
    )
    return f"{name} {size[0]}x{size[1]} {precision}"
