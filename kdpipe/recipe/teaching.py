"""How a teacher is adapted, how much of it is stored, and when it is given up."""

import re

from kdpipe.facts.data import Augmentation, LabelledFacts
from kdpipe.facts.models import Hardware, ModelFacts
from kdpipe.facts.training import TargetsFacts
from kdpipe.files import Json
from kdpipe.recipe.effort import EFFORTS, speed
from kdpipe.recipe.schedules import LARGE_FLOPS
from kdpipe.specs.catalog import family, is_published
from kdpipe.specs.methods import SETTINGS
from kdpipe.specs.model import Init, Spec, Teacher, Training

HINTS = Init(method="hint")
_FROM_SCRATCH = {"features": 4.0, "alpha": 0.5, "temperature": 2.0}
"""A small network has no room for all that a general teacher knows."""
_CHEAP_PASSES_FLOPS = 5e12
_VIEWS_FOR_TUNING = 3
_LEAST_TEST_SAMPLE = 500
_SURE_RECALL = 0.95


def _is_deep_and_fresh(spec: Spec) -> bool:
    """Whether the recipe is to teach a student of many layers that starts from nothing."""
    model = spec.student.model or EFFORTS[spec.effort].student
    if model == "auto" or spec.distill.model_fields_set & SETTINGS.keys() or not spec.leaves_method_open:
        return False
    return (not is_published(model) or spec.student.pretrained is False) and family(model) in (None, "resnet")


def starts_from_hints(spec: Spec) -> bool:
    """Such a student gains little from soft targets, and much from the maps of a teacher that has learnt the task."""
    teacher, *others = spec.teachers
    return _is_deep_and_fresh(spec) and not others and teacher.has_layers and teacher.origin != "pretrained"


def method_defaults(spec: Spec, given: Json) -> Json:
    """Where a setting's default follows from the networks, or from another setting."""
    defaults: Json = {"anneal": True} if starts_from_hints(spec) else {}
    if all(teacher.origin == "pretrained" for teacher in spec.teachers):
        defaults |= (_FROM_SCRATCH if _is_deep_and_fresh(spec) else EFFORTS[spec.effort].teaching) | {
            "labels_overrule": True
        }
    if given.get("standardise") or (defaults | given).get("anneal"):
        defaults["temperature"] = 2.0 if given.get("standardise") else 3.0
    if layers := spec.distill.teacher_layers or spec.distill.student_layers:
        defaults["pairs"] = len(layers)
    return defaults


def prompts(classes: dict[str, list[str]]) -> list[list[str]]:
    """For each class. SigLIP's tokenizer deletes underscores and hyphens, which would join the words."""
    return [
        [re.sub(r"[_-]+", " ", f"a photo of {text}.".lower()) for text in descriptions or [name]]
        for name, descriptions in classes.items()
    ]


def finetune_layers(spec: Spec, teacher: Teacher, model: ModelFacts) -> str:
    if spec.finetune and spec.finetune.layers:
        return spec.finetune.layers
    trains = spec.finetune and any(getattr(spec.finetune, name) is not None for name in Training.model_fields)
    # Features learnt on a large, general set carry over as they are; those of a small network do not.
    is_general = teacher.origin == "pretrained" or model.flops > LARGE_FLOPS
    return "head" if is_general and model.has_head and not trains else "all"


def test_sample(spec: Spec, data: LabelledFacts) -> int | None:
    """How many test images the default teacher is scored on, where all would cost more than its teaching."""
    most = max(_LEAST_TEST_SAMPLE, data.images["train"] // 5)
    return most if spec.leaves_teacher_open and "test" not in data.crossed and data.images["test"] > most else None


def affordable_views(spec: Spec, hardware: Hardware, pass_flops: int, augmentation: Augmentation) -> int:
    """How many views of each image the teachers can afford to see, and how many differ."""
    effort = EFFORTS[spec.effort]
    affordable = round(effort.teacher_flops * speed(hardware) / pass_flops)
    most = effort.most_views * (2 if affordable >= 4 * effort.most_views else 1)
    distinct = 1 << (augmentation.horizontal + augmentation.vertical)
    return min(max(2, affordable), most if augmentation.crop or augmentation.colour else distinct)


def finetune_views(layers: str, affordable: int) -> int:
    return 0 if layers == "all" else min(affordable, _VIEWS_FOR_TUNING)


def stored_views(spec: Spec, affordable: int, pass_flops: int, has_new_head: bool) -> int:
    if spec.distill.views:
        return 0 if spec.distill.views == "live" else spec.distill.views
    # A frozen backbone has much to say about a whole frame. A teacher that has learnt the frame says only its label.
    if has_new_head:
        return 1
    # Only stated epochs count here, so that a sweep's students share their targets.
    if not spec.distill.epochs or affordable * pass_flops <= _CHEAP_PASSES_FLOPS:
        return affordable
    return min(affordable, max(spec.distill.epochs // 2, 1))  # a short run gains little from more


def may_fall_back(spec: Spec, rare_detail: bool) -> bool:
    """A few validation images cannot choose between two students on a rare detail, so the teacher must prove itself."""
    return rare_detail and spec.leaves_method_open and not spec.teachers[0].model


def clear_of_chance(classes: int) -> float:
    """The least balanced accuracy that shows a teacher or a student to have learnt something."""
    chance = 1 / classes
    return chance + min(max(chance / 2, 0.02), 0.1)


def sees_every_class(teacher: TargetsFacts) -> bool:
    return teacher.least_recall >= _SURE_RECALL
