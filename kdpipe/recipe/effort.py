"""How much work the defaults spend."""

from kdpipe.facts.models import Hardware
from kdpipe.files import Json
from kdpipe.record import Record

CONVNEXT = "timm:convnext_tiny.fb_in22k"
MOBILENET_V3 = "timm:mobilenetv3_large_100.ra_in1k"
MOBILENET_V4 = "timm:mobilenetv4_conv_small.e2400_r224_in1k"
_SPEEDS = {"cuda": 8.0, "mps": 3.0, "cpu bfloat16": 1.0, "cpu": 0.4}


class Effort(Record):
    teacher: str
    student: str
    side: int
    teacher_flops: float
    student_flops: float
    """Forward work to spend on stored views, and on training one student."""
    most_views: int
    most_epochs: int
    teaching: Json
    """Methods' settings with a pretrained teacher."""
    lr: float = 5e-4
    """For a pretrained student."""
    layers: str = "head"
    """What is adapted of the default teacher."""


EFFORTS = {
    "fast": Effort(CONVNEXT, MOBILENET_V4, 160, 2.5e13, 2e12, 3, 15, {"features": 20.0}),
    "default": Effort(CONVNEXT, MOBILENET_V4, 224, 8e13, 1e13, 6, 30, {"features": 20.0}),
    "best": Effort(CONVNEXT, MOBILENET_V3, 224, 1.5e14, 2.8e13, 12, 60, {"features": 8.0, "alpha": 0.5}, 1e-3, "last"),
}


def speed(hardware: Hardware) -> float:
    return _SPEEDS["cpu bfloat16" if hardware.device == "cpu" and hardware.bfloat16 else hardware.device]
