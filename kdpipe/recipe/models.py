"""Which networks are used, and at which input size."""

from dataclasses import replace

from kdpipe.facts.data import Augmentation, AugmentFacts, DataFacts
from kdpipe.facts.models import Blueprint, Hardware, ModelFacts
from kdpipe.recipe import relatives
from kdpipe.recipe.data import TINY_SIDE, is_unbalanced
from kdpipe.recipe.effort import CONVNEXT, EFFORTS, SIGLIP, speed
from kdpipe.specs.catalog import family, model_kind
from kdpipe.specs.methods import ON_LABELS
from kdpipe.specs.model import Spec, Teacher

_PROBE_SIDE, _PROBE_FLOPS_A_PIXEL = 48, 25_000
_PRETRAINED_PROBE_SIDE = 160
_MOST_SECOND_PASSES = 20_000
_ENLARGEMENT = 32
_LEAST_PHOTO_SIDE = 128


def teachers(spec: Spec) -> list[Teacher]:
    """Only an image-text model can teach from the classes' names."""
    named = {"model": SIGLIP, "image_size": [EFFORTS[spec.effort].side] * 2}
    return [
        each.model_copy(update=named | each.model_dump(include=set(named), exclude_none=True))
        if spec.data.classes and not each.model
        else each
        for each in spec.teachers
    ]


def teacher_model(teacher: Teacher) -> str:
    return teacher.model or CONVNEXT


def second_teacher(
    spec: Spec, hardware: Hardware, data: DataFacts, images: int, evidence: AugmentFacts | None, has_details: bool
) -> Teacher | None:
    """SigLIP joins the default teacher where there is time for its pass, and room for it to help."""
    effort = EFFORTS[spec.effort]
    if not (effort.second_side and spec.leaves_teacher_open and spec.leaves_method_open):
        return None
    if spec.distill.views or spec.data.classes:
        return None
    # General features say little about subtle differences, and tiny images show it nothing that ConvNeXt misses.
    if has_details or max(data.sizes.median) <= TINY_SIDE or images > _MOST_SECOND_PASSES * speed(hardware):
        return None
    # The slower its pass, the more a quick model must get wrong.
    mistakes = 1 - evidence.balanced_accuracy + evidence.error if evidence else 1
    if mistakes * speed(hardware) < effort.second_needs_error:
        return None
    return Teacher().model_copy(update={"model": SIGLIP, "image_size": [effort.second_side] * 2})


def delivered_size(spec: Spec, size: list[int], augmentation: Augmentation, data: DataFacts) -> list[int] | None:
    """Crops enlarge what a student sees in training, so it does better on whole frames that are a little larger."""
    is_open = spec.leaves_method_open and not (spec.student.model or spec.data.image_size)
    is_cropped = augmentation.crop and not augmentation.gentle and max(data.sizes.median) > TINY_SIDE
    return [side + _ENLARGEMENT for side in size] if is_open and is_cropped else None


def freezes_lower(spec: Spec, student: ModelFacts, pretrained: bool, rare_detail: bool) -> bool:
    """Whether only the student's last stage learns, which is quicker and, from few photos, far more accurate.

    The lower layers must still learn to see a rare detail, or images far smaller than those of their pretraining.
    A rate that the spec states was meant for the whole network.
    """
    is_plain = spec.method in ("kd", ON_LABELS) and not (spec.init or spec.distill.add)
    is_open = is_plain and not (spec.distill.lr or spec.distill.optimizer)
    is_suited = pretrained and student.convolutional and min(student.blueprint.size) >= _LEAST_PHOTO_SIDE
    return is_open and is_suited and not rare_detail


def student_model(spec: Spec) -> str:
    asked, first = spec.student.model, spec.teachers[0]
    if spec.init and spec.init.grows:
        return relatives.grown(teacher_model(first), asked, spec.init)
    if spec.is_data_free:
        asked = asked or relatives.smaller(teacher_model(first))
    trainable_teacher = first.model if first.model and not model_kind(first.model).teacher_source else None
    return spec.entry.student(asked, trainable_teacher) or EFFORTS[spec.effort].student


def _usual_size(spec: Spec, model: str, data: DataFacts) -> list[int]:
    side, is_tiny = EFFORTS[spec.effort].side, max(data.sizes.median) <= TINY_SIDE
    if model_kind(model).is_for_photos:
        return [side // 64 * 32 if is_tiny else side] * 2
    return data.sizes.median if is_tiny else [32 if family(model) in ("lenet", "mlp", "projection") else 64] * 2


def student_size(spec: Spec, model: str, data: DataFacts) -> list[int]:
    return spec.data.image_size or _usual_size(spec, model, data)


def teacher_size(spec: Spec, teacher: Teacher, data: DataFacts) -> list[int]:
    """`data` is what the teacher learns from."""
    model = teacher_model(teacher)
    if teacher.weights and family(model) in ("resnet", "lenet"):
        return [32, 32] if max(data.sizes.median) > 32 else data.sizes.median
    if spec.data.image_size and (teacher.origin == "trained" or not model_kind(model).is_for_photos):
        return spec.data.image_size
    if teacher.weights and model_kind(model).is_code:
        return data.shape[:2]
    return _usual_size(spec, model, data)


def teacher_size_without_data(model: str) -> list[int]:
    return [28 if family(model) == "mlp" else 32] * 2


def probe_network(data: DataFacts) -> tuple[Blueprint, int]:
    """What tries out augmentations for a student that is not pretrained, and its cost."""
    assert data.mean and data.std
    size = [min(side, _PROBE_SIDE) for side in data.shape[:2]]
    resnet = Blueprint(
        "cifar_resnet8", len(data.classes), data.shape[2], size, data.mean, data.std, label_kind=data.label_kind
    )
    return resnet, _PROBE_FLOPS_A_PIXEL * size[0] * size[1]


def pretrained_probe(student: ModelFacts, data: DataFacts) -> tuple[Blueprint, int]:
    """The student itself, and its cost. Only a rare class, which may be a small flaw, needs it at its full size."""
    height, width = student.blueprint.size
    scale = _PRETRAINED_PROBE_SIDE / max(height, width)
    if scale >= 1 or not student.convolutional or is_unbalanced(data.counts["train"]):
        return student.blueprint, student.flops
    size = [round(scale * height), round(scale * width)]
    return replace(student.blueprint, size=size), round(scale**2 * student.flops)
