"""Decides which augmentations leave the label true, from how a briefly trained model takes them.

The model has seen no augmentation. Where a change keeps the label, it costs every class a little confidence;
where it destroys the label, some class loses most of it. Crops and mirror images help nearly everywhere, so they are
used unless the images show harm. Vertical flips are used only if the images show that there is no right way up.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax
from torch import Tensor

from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN
from kdpipe.facts.data import Augmentation, AugmentFacts, Effect
from kdpipe.job import Array
from kdpipe.labels.single import cautious_recalls
from kdpipe.models.network import Network
from kdpipe.recipe.data import FEW_CLASSES
from kdpipe.recipe.teaching import clear_of_chance
from kdpipe.training.inference import logits_of

_IMAGES, _CROPS = 240, 2
_RARE_IMAGES, _RARE_CROPS = 40, 8
_ABOVE_CHANCE = 1.3
_LEAST_KEPT_UPSIDE_DOWN, _LEAST_KEPT_OF_RARE = 0.9, 0.65


def weigh(network: Network, val: Images, rare: list[int]) -> AugmentFacts:
    """`rare` numbers the classes that have far fewer training images than the commonest."""
    rows = val.sample(_IMAGES)
    labels, plain = val.labels[rows], logits_of(network, val, rows)
    classes, scores, before = plain.shape[1], network.label_kind.scores(plain, labels), _confidence(plain, labels)
    # Where it sees nothing, the classes differ subtly, and nothing shows that a change is safe.
    near_chance = classes <= FEW_CLASSES and scores.balanced_accuracy < clear_of_chance(classes)
    # A quick model is shaky on many classes, so any change costs it more.
    least = 0.75 if classes <= FEW_CLASSES else 0.6

    def effect(after: Array, may_be_safe: bool = True) -> Effect:
        kept = _kept(before, after, labels, classes)
        return Effect(kept, safe=may_be_safe and not near_chance and kept >= least)

    def confidence(change: Callable[[Tensor], Tensor] = lambda x: x, crop: bool = False, view: int = 0) -> Array:
        augmentation = Augmentation(crop=True) if crop else PLAIN
        return _confidence(logits_of(network, val, rows, augmentation, view, change), labels)

    cropped = np.mean([confidence(crop=True, view=view) for view in range(_CROPS)], axis=0)
    harms_a_class = classes <= FEW_CLASSES and (
        _misses_classes(plain, labels)
        or _kept_of_rare(network, val.only(np.isin(val.labels, rare))) < _LEAST_KEPT_OF_RARE
    )
    crop = effect(cropped, not harms_a_class)
    horizontal, upside_down = (
        effect(confidence(lambda images: images.flip(3))),
        confidence(lambda images: images.flip(2)),
    )
    vertical = effect(upside_down, horizontal.safe and _surely_kept(before, upside_down) >= _LEAST_KEPT_UPSIDE_DOWN)
    error = max(scores.error, 2 / len(rows))  # a few images without a mistake are no proof
    return AugmentFacts(scores.balanced_accuracy, error, near_chance, crop, horizontal, vertical)


def _confidence(logits: Array, labels: Array) -> Array:
    confidence: Array = softmax(logits, axis=1)[np.arange(len(labels)), labels]
    return confidence


def _misses_classes(logits: Array, labels: Array) -> bool:
    """Whether it is clearly near chance on a third of the classes. A crop may cut off whatever marks those."""
    counts = np.bincount(labels, minlength=logits.shape[1])
    recall = cautious_recalls(logits, labels)[counts > 0]
    error = np.sqrt(recall * (1 - recall) / (counts[counts > 0] + 2))
    return bool(np.mean(recall + error <= _ABOVE_CHANCE / logits.shape[1]) >= 1 / 3)


def _kept(before: Array, after: Array, labels: Array, classes: int) -> float:
    """The share of its confidence that the worst-hit class keeps, with the benefit of the doubt where it is small."""
    counts = np.bincount(labels, minlength=classes)
    had, has = (np.bincount(labels, values, classes) for values in (before, after))
    seen = (counts > 0) & (had > _ABOVE_CHANCE * counts / classes)
    if not seen.any():
        return 1.0
    doubt = 0.4 if classes <= FEW_CLASSES else 1.0
    by_class = has[seen] / had[seen] + doubt / np.sqrt(had[seen])
    return float(min(by_class.min(), has[seen].sum() / had[seen].sum() + 0.4 / np.sqrt(had[seen].sum())))


def _kept_of_rare(network: Network, images: Images) -> float:
    """The share of their confidence that rare classes' images keep under crops, where a gain offsets no loss.

    A crop that keeps a small flaw enlarges it, which would hide that other crops cut it off.
    """
    if not len(rows := images.sample(_RARE_IMAGES)):
        return 1.0
    labels, crops = images.labels[rows], Augmentation(crop=True)
    before = _confidence(logits_of(network, images, rows), labels)
    after = [_confidence(logits_of(network, images, rows, crops, view), labels) for view in range(_RARE_CROPS)]
    return float(np.minimum(after, before).mean() / before.mean())


def _surely_kept(before: Array, after: Array) -> float:
    """The share of all its confidence that it keeps, less a standard error."""
    return float((after.mean() - (after - before).std() / np.sqrt(len(before))) / before.mean())
