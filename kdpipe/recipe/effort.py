"""How much work the defaults spend."""

from kdpipe.facts.models import Hardware
from kdpipe.files import Json
from kdpipe.record import Record

CONVNEXT = "timm:convnext_tiny.fb_in22k"
SIGLIP = "hf:google/siglip-base-patch16-224"
MOBILENET_V3 = "timm:mobilenetv3_large_100.ra_in1k"
MOBILENET_V4 = "timm:mobilenetv4_conv_small.e2400_r224_in1k"
_SPEEDS = {"cuda": 8.0, "mps": 3.0, "cpu bfloat16": 1.0, "cpu": 0.4}


class Effort(Record):
    student: str
    side: int
    second_side: int
    """The second teacher's input size, or 0 for none."""
    teacher_flops: float
    student_flops: float
    """The most forward work to spend on the teachers' passes, and on training one student."""
    most_views: int
    epochs: int
    """For a pretrained student and a thousand images."""
    most_epochs: int
    teaching: Json
    """Methods' settings with a pretrained teacher."""
    second_needs_error: float = 0.1
    """The share of the images that a quick model must get wrong, for the second teacher to be worth its pass."""


EFFORTS = {
    "fast": Effort(MOBILENET_V4, 160, 0, 2.5e13, 8e12, 3, 5, 15, {"features": 20.0}),
    "default": Effort(MOBILENET_V4, 224, 160, 8e13, 4e13, 6, 10, 30, {"features": 20.0}),
    "best": Effort(MOBILENET_V3, 224, 224, 3e14, 1.12e14, 12, 24, 60, {"features": 8.0, "alpha": 0.5}, 0),
}


def speed(hardware: Hardware) -> float:
    return _SPEEDS["cpu bfloat16" if hardware.device == "cpu" and hardware.bfloat16 else hardware.device]
