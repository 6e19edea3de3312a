"""The names that a spec can use for models, known without importing torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kdpipe.errors import did_you_mean

HUB, HF = "hf-hub:", "hf:"
USER_CODE = re.compile(r".+\.py:\w+")
_USUAL = ("lenet5", "lenet5_half", "mlp_1200", "mlp_800", "cifar_resnet8", "cifar_resnet20", "projection_net")
_BUILTIN = re.compile(
    r"cifar_resnet(?P<layers>\d{1,4})(x(?P<wider>[2-8]))?(_k(?P<kernel>[3579]))?"
    r"|lenet5(?P<half>_half)?(x(?P<times>[2-8]))?(_d(?P<hidden>[1-9]))?(_k(?P<window>[579]))?"
    r"|mlp_(?P<units>[1-9]\d{0,3})(_d(?P<deep>[2-9]))?"
    r"|projection_net(_(?P<bits>[1-9]\d{0,3})(x(?P<width>\d{1,4}))?)?"
)


@dataclass(frozen=True)
class Builtin:
    """What a built-in model's name says."""

    family: Literal["resnet", "lenet", "mlp", "projection"]
    widths: tuple[int, ...]
    depth: int = 1
    """A ResNet's blocks in each group; otherwise the hidden linear layers."""
    kernel: int = 1


def builtin(name: str) -> Builtin | None:
    if not (match := _BUILTIN.fullmatch(name)):
        return None
    said = {key: int(value) for key, value in match.groupdict().items() if value and value.isdigit()}
    if "layers" in said:
        if said["layers"] < 8 or said["layers"] % 6 != 2:
            raise ValueError("A CIFAR ResNet's depth is 6n+2: 8, 14, 20, 26, 32, ...")
        wider = said.get("wider", 1)
        widths = (max(16, 8 * wider), 16 * wider, 32 * wider, 64 * wider)
        return Builtin("resnet", widths, said["layers"] // 6, said.get("kernel", 3))
    if name.startswith("lenet"):
        scaled = (width * said.get("times", 1) // (2 if match["half"] else 1) for width in (6, 16, 120, 84))
        return Builtin("lenet", tuple(scaled), said.get("hidden", 1), said.get("window", 5))
    if "units" in said:
        return Builtin("mlp", (said["units"],), said.get("deep", 2))
    return Builtin("projection", (said.get("bits", 840), said.get("width", 256)))


def family(name: str) -> str | None:
    return found.family if (found := builtin(name)) else None


@dataclass(frozen=True)
class ModelKind:
    pattern: str
    """Matches its names."""
    build: str
    """The function that makes the module, as `module:name` under kdpipe."""
    is_published: bool = False
    is_for_photos: bool = False
    is_file: bool = False
    """Whether the name is a path, which a key replaces by the file's digest."""
    is_code: bool = False
    has_layers: bool = True
    """Whether it has feature maps and gradients, and not outputs alone."""
    teacher_source: str = ""
    """For a model that comes with its weights and can only teach: its module in kdpipe.teachers."""


MODEL_KINDS = [
    ModelKind("(timm|torchvision):.*", "models.published:build", is_published=True, is_for_photos=True),
    ModelKind(f"{HF}.*", "models.hub:build", is_published=True, is_for_photos=True, teacher_source="hub"),
    # A Hugging Face model's folder goes by its config.json.
    ModelKind(
        r".*\.json", "models.hub:build", is_published=True, is_for_photos=True, is_file=True, teacher_source="hub"
    ),
    ModelKind(
        r"(?i).*\.onnx",
        "models.onnx_model:build",
        is_for_photos=True,
        is_file=True,
        has_layers=False,
        teacher_source="onnx",
    ),
    ModelKind(USER_CODE.pattern, "models.user_file:build", is_file=True, is_code=True),
    ModelKind(_BUILTIN.pattern, "models.builtin:build"),
]


def model_kind(name: str) -> ModelKind:
    builtin(name)  # which refuses an impossible size
    if kind := next((kind for kind in MODEL_KINDS if re.fullmatch(kind.pattern, name)), None):
        return kind
    raise ValueError(
        f'Unknown model "{name}".{did_you_mean(name, _USUAL)} '
        f"Use a built-in name such as {', '.join(_USUAL)}, or timm:NAME, torchvision:NAME or FILE.py:FUNCTION. "
        "A teacher may also be hf:NAME, an ONNX file, or the folder of a bundle or of a Hugging Face model."
    )


def is_published(model: str) -> bool:
    return model_kind(model).is_published


def architecture(model: str, size: Sequence[int], precision: str) -> str:
    """What a timing is filed under: latency does not depend on the weights."""
    name = (
        model.partition(".")[0] if model.startswith("timm:") else re.sub(r"\A([0-9a-f]{8})[0-9a-f]{56}", r"\1", model)
    )
    return f"{name} {size[0]}x{size[1]} {precision}"
