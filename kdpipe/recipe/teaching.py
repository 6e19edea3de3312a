"""How a teacher is adapted, how much of it is stored, and when it is given up."""

from kdpipe.facts.data import Augmentation
from kdpipe.facts.models import Hardware, ModelFacts
from kdpipe.facts.training import Fallback, TargetsFacts
from kdpipe.files import Json
from kdpipe.recipe.effort import EFFORTS, speed
from kdpipe.recipe.schedules import LARGE_FLOPS
from kdpipe.specs.model import Spec, Teacher, Training

_CHEAP_PASSES_FLOPS = 5e12
_VIEWS_FOR_A_HEAD = 3
_SURE_RECALL = 0.95


def method_defaults(spec: Spec, given: Json) -> Json:
    """Where a setting's default follows from the teacher, or from another setting."""
    defaults: Json = {}
    if all(teacher.origin == "pretrained" for teacher in spec.teachers):
        defaults |= EFFORTS[spec.effort].teaching | {"labels_overrule": True}
    if given.get("standardise") or given.get("anneal"):
        defaults["temperature"] = 2.0 if given.get("standardise") else 3.0
    if layers := spec.distill.teacher_layers or spec.distill.student_layers:
        defaults["pairs"] = len(layers)
    return defaults


def finetune_layers(spec: Spec, teacher: Teacher, model: ModelFacts) -> str:
    if spec.finetune and spec.finetune.layers:
        return spec.finetune.layers
    trains = spec.finetune and any(getattr(spec.finetune, name) is not None for name in Training.model_fields)
    # Features learnt on a large, general set carry over as they are; those of a small network do not.
    is_general = teacher.origin == "pretrained" or model.flops > LARGE_FLOPS
    if is_general and model.has_head and not trains:
        return "head" if teacher.model else EFFORTS[spec.effort].layers
    return "all"


def affordable_views(spec: Spec, hardware: Hardware, pass_flops: int, augmentation: Augmentation) -> int:
    """How many views of each image the teachers can afford to see, and how many differ."""
    effort = EFFORTS[spec.effort]
    affordable = round(effort.teacher_flops * speed(hardware) / pass_flops)
    most = effort.most_views * (2 if affordable >= 4 * effort.most_views else 1)
    distinct = 1 << (augmentation.horizontal + augmentation.vertical)
    return min(max(2, affordable), most if augmentation.crop or augmentation.colour else distinct)


def finetune_views(layers: str, affordable: int) -> int:
    return 1 if layers == "all" else min(affordable, _VIEWS_FOR_A_HEAD)


def stored_views(spec: Spec, affordable: int, pass_flops: int, known_views: int) -> int:
    """`known_views` have been computed already, for a new head."""
    if spec.distill.views:
        return 0 if spec.distill.views == "live" else spec.distill.views
    # Only stated epochs count here, so that a sweep's students share their targets.
    if not spec.distill.epochs or affordable * pass_flops <= _CHEAP_PASSES_FLOPS:
        return affordable
    # A short run gains little from more. An ensemble's members must agree on the number.
    return min(affordable, max(known_views if len(spec.teachers) == 1 else 0, spec.distill.epochs // 2, 1))


def may_fall_back(spec: Spec) -> bool:
    """Only the default recipe gives up on its teacher."""
    return spec.entry.may_fall_back and not (spec.teachers[0].model or spec.distill.add)


def clear_of_chance(classes: int) -> float:
    """The least balanced accuracy that shows a teacher or a student to have learnt something."""
    chance = 1 / classes
    return chance + min(max(chance / 2, 0.02), 0.1)


def is_useless(teacher: TargetsFacts, fallback: Fallback) -> bool:
    """Whether it is at chance, unsure of a rare detail, or worse than a student trained for a few seconds."""
    is_unsure = fallback.rare_detail and teacher.least_recall < _SURE_RECALL
    return is_unsure or teacher.near_chance or teacher.val.balanced_accuracy + teacher.val.error < fallback.to_beat
