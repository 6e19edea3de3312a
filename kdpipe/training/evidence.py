"""Decides which augmentations leave the label true, from how a briefly trained model takes them.

The model has seen no augmentation. Where a change keeps the label, it costs every class a little confidence;
where it destroys the label, some class loses most of it.
"""

import numpy as np
from scipy.special import softmax

from kdpipe.data.images import Images
from kdpipe.facts.data import Augmentation, AugmentFacts, Effect
from kdpipe.job import Array
from kdpipe.labels.single import recalls
from kdpipe.models.network import Network
from kdpipe.recipe.data import FEW_CLASSES
from kdpipe.training.inference import logits_of

_IMAGES = 320
_CHANGES = {"crop": (Augmentation(crop=True), 3), "horizontal": (Augmentation(horizontal=True), 2)}


def weigh(network: Network, val: Images) -> AugmentFacts:
    rows = val.sample(_IMAGES)
    labels, plain = val.labels[rows], logits_of(network, val, rows)
    classes, recall = plain.shape[1], recalls(plain, labels)
    # With few classes, one that it cannot see at all differs subtly, and nothing shows that a change is safe.
    near_chance = classes <= FEW_CLASSES and bool(np.mean(recall[~np.isnan(recall)] <= 1.3 / classes) >= 1 / 3)
    before, effects = _confidence(plain, labels), {}
    # A quick model is shaky on many classes, so any change costs it more.
    least = 0.75 if classes <= FEW_CLASSES else 0.6
    for name, (change, draws) in _CHANGES.items():
        after = np.mean([_confidence(logits_of(network, val, rows, change, v), labels) for v in range(draws)], axis=0)
        if name == "horizontal":  # each image was mirrored in one of the two draws
            after = 2 * after - before
        kept = _kept(before, after, labels, classes)
        effects[name] = Effect(kept, safe=not near_chance and kept >= least)
    return AugmentFacts(network.label_kind.scores(plain, labels).balanced_accuracy, near_chance, **effects)


def _confidence(logits: Array, labels: Array) -> Array:
    confidence: Array = softmax(logits, axis=1)[np.arange(len(labels)), labels]
    return confidence


def _kept(before: Array, after: Array, labels: Array, classes: int) -> float:
    """The share of its confidence that the worst-hit class keeps; among many classes, give or take their noise."""
    counts = np.bincount(labels, minlength=classes)
    had, has = (np.bincount(labels, values, classes) for values in (before, after))
    seen = (counts > 0) & (had > 1.3 * counts / classes)
    if not seen.any():
        return 1.0
    doubt = 0.0 if classes <= FEW_CLASSES else 1.0
    by_class = has[seen] / had[seen] + doubt / np.sqrt(had[seen])
    return float(min(by_class.min(), has[seen].sum() / had[seen].sum()))
