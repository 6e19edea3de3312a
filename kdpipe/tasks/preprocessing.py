"""Finds the input size, normalisation and colour order of a user's weights, where the spec does not say."""

import math
from dataclasses import replace

import numpy as np

from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN
from kdpipe.facts.data import Augmentation
from kdpipe.facts.models import Blueprint, Variant, varied
from kdpipe.files import digest_of
from kdpipe.job import Array, Job
from kdpipe.models.network import Network
from kdpipe.models.published import IMAGENET_MEAN, IMAGENET_STD
from kdpipe.record import to_json
from kdpipe.teachers.weights import Unstated
from kdpipe.training.inference import logits_of

_IMAGES = 128
_NORMALISATIONS = (([0.0], [1.0]), (IMAGENET_MEAN, IMAGENET_STD), ([0.5], [0.5]), ([0.0], [1 / 255]))
_BGR_NORMALISATIONS = ((IMAGENET_MEAN[::-1], IMAGENET_STD[::-1]), (IMAGENET_MEAN[::-1], [1 / 255]))  # then Caffe's
_CLEARLY_LOWER = 0.85
_BGR_EVIDENCE = math.log(20)  # the labels must be this much likelier, since few models take blue first
_SMALL_SHIFT, _DOUBT = Augmentation(crop=True, gentle=True), 0.05
_SIDES = (32, 64, 128, 224)


def best(job: Job, network: Network, val: Images, unstated: Unstated) -> Network:
    rows, kind = val.sample(_IMAGES), network.label_kind

    def measure(blueprint: Blueprint) -> float:
        def logits_under(augmentation: Augmentation, view: int = 0) -> Array:
            tried = Network(network.body, blueprint).eval()
            return logits_of(tried, val, rows, augmentation, view)[:, unstated.columns]

        try:
            logits = logits_under(PLAIN)
        except (RuntimeError, AssertionError, ValueError):  # it does not take that size
            return math.inf
        if not np.isfinite(logits).all():  # as half precision can be, with the wrong scale
            return math.inf
        if not val.labelled:
            return _unsteadiness(logits, [logits_under(_SMALL_SHIFT, view) for view in range(2)])
        return kind.log_loss(logits / kind.fit_temperature(logits, val.labels[rows]), val.labels[rows])

    def loss(blueprint: Blueprint) -> float:
        return job.once(digest_of(to_json(blueprint)), float, lambda: measure(blueprint))

    def clearly_best(present: Blueprint, others: list[Blueprint]) -> Blueprint:
        rival = min([present, *others], key=loss)
        return rival if loss(rival) < _CLEARLY_LOWER * loss(present) else present

    def search(chosen: Blueprint) -> Blueprint:
        usual = _NORMALISATIONS + _BGR_NORMALISATIONS * chosen.bgr if unstated.normalisation else ()
        sides = [side for side in _SIDES if side <= 2 * max(val.shape[:2])] if unstated.size else []
        normalisations = [Variant(mean, std) for mean, std in usual]
        for _ in range(2):  # a wrong size can hide the right normalisation, and the reverse
            for changes in (unstated.rivals, normalisations, [Variant(size=[side, side]) for side in sides]):
                chosen = clearly_best(chosen, [varied(chosen, change) for change in changes])
        return chosen

    chosen = search(network.blueprint)
    if unstated.channel_order and val.labelled and len(rows) * loss(chosen) > _BGR_EVIDENCE:
        swapped = search(replace(network.blueprint, bgr=True))
        if len(rows) * (loss(chosen) - loss(swapped)) > _BGR_EVIDENCE:
            chosen = clearly_best(chosen, [swapped])
    return Network(network.body, chosen)


def _unsteadiness(logits: Array, shifted: list[Array]) -> float:
    """How often a small shift changes the answer, against how often two images' answers differ.

    A network that is given its input wrongly either answers at random or gives every image one class.
    """
    answers = logits.argmax(1)
    changes = np.mean([each.argmax(1) != answers for each in shifted])
    differences = 1 - ((np.bincount(answers) / len(answers)) ** 2).sum()
    return float((changes + _DOUBT) / (differences**2 + 1e-6))
