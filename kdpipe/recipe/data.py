"""At which size images are stored, and how they are augmented."""

from kdpipe.facts.data import Augmentation, AugmentFacts, DataFacts
from kdpipe.specs.data import Augment
from kdpipe.specs.model import Spec

TINY_SIDE = 64
"""Images up to this size are shifted rather than cropped, and are enlarged for pretrained networks."""
FEW_CLASSES = 12
PHOTO_SIDE = 224
_FEW_IMAGES, _FOLDS = 500, 3
_LEAST_LABELS_TO_SPARE, _MOST_GUESSED = 10, 200


def rare_classes(counts: list[int]) -> list[int]:
    most = max(counts, default=0)
    return [number for number, count in enumerate(counts) if 0 < 4 * count <= most]


def is_unbalanced(counts: list[int]) -> bool:
    return bool(rare_classes(counts))


def largest_size(spec: Spec) -> list[int]:
    """The largest that any network will ask for."""
    sizes = [[PHOTO_SIDE] * 2, *filter(None, (spec.data.image_size, *(each.image_size for each in spec.teachers)))]
    return [max(sides) for sides in zip(*sizes, strict=True)]


def _states_fractions(spec: Spec) -> bool:
    return bool(spec.data.model_fields_set & {"val_fraction", "test_fraction"})


def folds(spec: Spec, data: DataFacts, teachable: int) -> int:
    """How many folds take the place of the splits that kdpipe cut; 0 where the images are enough to spare some."""
    is_few = teachable + sum(data.images[name] for name in data.cut) <= _FEW_IMAGES
    is_open = spec.leaves_teacher_open and spec.leaves_method_open and not _states_fractions(spec)
    return _FOLDS if is_open and is_few and data.cut and not data.guessed else 0


def holds_out_labels(counts: list[int], unlabelled: int) -> bool:
    """Whether the splits are cut from the labelled images. Beside many unlabelled ones, few labels all teach."""
    if sum(counts) > _FEW_IMAGES and min(counts) >= _LEAST_LABELS_TO_SPARE:
        return True
    return not unlabelled or (unlabelled < sum(counts) and min(counts) >= _FOLDS)


def most_guessed(spec: Spec) -> int | None:
    return None if _states_fractions(spec) else _MOST_GUESSED


def augment_without_labels(asked: Augment, data: DataFacts, teacher_sees_views: bool) -> Augment:
    """Nothing shows whether a flip keeps the class, so it is used only if the teacher labels each flipped view."""
    is_writing = data.sizes.channels == 1 and max(data.sizes.median) <= TINY_SIDE
    flips = teacher_sees_views and not (data.images["train"] or is_writing)
    return Augment(
        crop=asked.crop is not False, flips=flips if asked.flips is None else asked.flips, colour=asked.colour
    )


def _may_have_rare_detail(asked: Augment, data: DataFacts) -> bool:
    """Turning crops off does not say whether they would harm a class."""
    return not asked.crop and len(data.classes) <= FEW_CLASSES and is_unbalanced(data.counts["train"])


def needs_evidence(spec: Spec, data: DataFacts, pretrained: bool) -> bool:
    """Besides the augmentation, it shows what the default teachers and a pretrained student are up against."""
    asked, is_open = spec.data.augment, spec.leaves_teacher_open and spec.leaves_method_open
    if not data.has_enough_labels:
        return False
    if is_open and pretrained and max(data.sizes.median) > TINY_SIDE:
        return True
    return asked.crop is None or asked.flips is None or _may_have_rare_detail(asked, data)


def has_rare_detail(asked: Augment, data: DataFacts, evidence: AugmentFacts | None) -> bool:
    """Whether a rare class seems to differ by a small detail, as flawed parts do: crops then harm it."""
    return bool(evidence and _may_have_rare_detail(asked, data) and not evidence.crop.safe)


def are_flaws_scarce(data: DataFacts) -> bool:
    """Whether the commonest class has four in five of the images, so that always saying it would nearly pay."""
    counts = data.counts["train"]
    return 5 * max(counts) >= 4 * sum(counts)


def is_subtle(data: DataFacts, evidence: AugmentFacts | None, pretrained: bool) -> bool:
    """Whether a few classes differ by details, as grades of a defect do.

    Among a few kinds of thing, a pretrained network gets more than halfway from chance to perfect within seconds.
    """
    if not (evidence and pretrained) or len(data.classes) > FEW_CLASSES or max(data.sizes.median) <= TINY_SIDE:
        return False
    return evidence.balanced_accuracy + evidence.error < (1 + 1 / len(data.classes)) / 2


def augmentation(
    asked: Augment, evidence: AugmentFacts | None, subtle: bool, common_flaws: bool = False
) -> Augmentation:
    """As the spec says or, where it is silent, as validation images show.

    With `common_flaws`, full crops harm a class, but there are enough examples to bear the few that gentle ones spoil.
    """
    crop = (evidence.crop.safe or common_flaws) if evidence and asked.crop is None else bool(asked.crop)
    gentle = crop and (subtle or common_flaws) and asked.crop is None
    horizontal, vertical = asked.flips in (True, "horizontal", "both"), asked.flips in ("vertical", "both")
    if evidence and asked.flips is None:
        # Beside full crops, upside-down images add more variety than a short run can use.
        horizontal, vertical = evidence.horizontal.safe, evidence.vertical.safe and (gentle or not crop)
    return Augmentation(crop, horizontal, vertical, asked.colour, gentle)
