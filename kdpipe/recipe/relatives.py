"""Larger and smaller relatives of the built-in models."""

from kdpipe.errors import InputError
from kdpipe.facts.models import ModelFacts
from kdpipe.specs.catalog import Builtin, builtin, family
from kdpipe.specs.model import Init

SMALLEST = "lenet5_half"
_FLOPS_AT_32_PX = {"cifar_resnet20": 8.2e7, "cifar_resnet8": 2.5e7, "lenet5": 8.4e5}


def smaller(teacher: str) -> str | None:
    """The default student where there are no images to choose by."""
    if not (shape := builtin(teacher)):
        return None
    resnet = "cifar_resnet20" if shape.depth > 3 else "cifar_resnet8"
    return {"lenet": "lenet5_half", "mlp": f"mlp_{max(1, 2 * shape.widths[0] // 3)}"}.get(shape.family, resnet)


def cheaper(teacher: ModelFacts) -> str:
    """The same for a user's model of tiny images: the largest built-in one with at most half of its cost."""
    height, width = teacher.blueprint.size
    for student, flops in _FLOPS_AT_32_PX.items():
        scale = 1 if family(student) == "lenet" else height * width / 32**2  # a LeNet resizes its input
        if 2 * flops * scale <= teacher.flops:
            return student
    return SMALLEST


def grown(teacher: str, student: str | None, init: Init) -> str:
    """The student that `init` makes of the teacher: the one asked for, or else one twice as wide and deeper."""
    old, method = builtin(teacher), init.method
    if not old or old.family == "projection":
        raise InputError(f"init: {method} can grow the built-in MLPs, LeNets and ResNets only, and not {teacher}.")
    student = student or _next_size(old, kernel=old.kernel + 2 * (not init.entry.copies_units))
    new = builtin(student)
    if not new or new.family != old.family:
        raise InputError(
            f"init: {method} grows {teacher} into one of its own kind, such as {_next_size(old, old.kernel)}."
        )
    pairs = zip((*old.widths, old.depth, old.kernel), (*new.widths, new.depth, new.kernel), strict=True)
    if any(after < before for before, after in pairs):
        raise InputError(f"init: {method} only grows, and {student} is in some way smaller than {teacher}.")
    if new.kernel > old.kernel and init.entry.copies_units:
        raise InputError(f'init: {method} adds width and depth. For larger kernels, use "morphism".')
    return student


def _next_size(old: Builtin, kernel: int) -> str:
    depth, kernel = old.depth + 1, min(kernel, 9)
    if old.family == "mlp":
        return f"mlp_{min(2 * old.widths[0], 9999)}_d{min(depth, 9)}"
    if old.family == "lenet":
        times = min(old.widths[0] // 3, 8)
        return f"lenet5{f'x{times}' * (times > 1)}_d{min(depth, 9)}" + f"_k{kernel}" * (kernel > 5)
    return f"cifar_resnet{6 * depth + 2}x{min(old.widths[1] // 8, 8)}" + f"_k{kernel}" * (kernel > 3)
