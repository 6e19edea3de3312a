"""Finds the input size, normalisation and colour order of a user's weights, where the spec does not say."""

import math
from dataclasses import dataclass, replace

import numpy as np

from kdpipe.data.images import Images
from kdpipe.files import Json, digest_of
from kdpipe.job import Job
from kdpipe.models.network import Blueprint, Network
from kdpipe.models.published import IMAGENET_MEAN, IMAGENET_STD
from kdpipe.report.metrics import fit_temperature, log_loss
from kdpipe.training.inference import logits_of

_IMAGES = 128
_NORMALISATIONS = (([0.0], [1.0]), (IMAGENET_MEAN, IMAGENET_STD), ([0.5], [0.5]), ([0.0], [1 / 255]))
_BGR_NORMALISATIONS = ((IMAGENET_MEAN[::-1], IMAGENET_STD[::-1]), (IMAGENET_MEAN[::-1], [1 / 255]))  # then Caffe's
_CLEARLY_LOWER = 0.85
_BGR_EVIDENCE = math.log(20)  # the labels must be this much likelier, since few models take blue first
_SIDES = (32, 64, 128, 224)


@dataclass(frozen=True)
class Unstated:
    columns: list[int]
    size: bool
    normalisation: bool
    channel_order: bool
    rivals: list[Json]
    """Further changes to the blueprint to try."""


def best(job: Job, network: Network, val: Images, unstated: Unstated) -> Network:
    rows = val.sample(_IMAGES)

    def measure(blueprint: Blueprint) -> Json:
        try:
            logits = logits_of(Network(network.body, blueprint).eval(), val, rows)[:, unstated.columns]
        except (RuntimeError, AssertionError, ValueError):  # it does not take that size
            return {"loss": math.inf}
        if not np.isfinite(logits).all():  # as half precision can be, with the wrong scale
            return {"loss": math.inf}
        return {"loss": log_loss(logits / fit_temperature(logits, val.labels[rows]), val.labels[rows])}

    def loss(blueprint: Blueprint) -> float:
        return float(job.once(digest_of(blueprint.to_json()), lambda: measure(blueprint))["loss"])

    def clearly_best(present: Blueprint, others: list[Blueprint]) -> Blueprint:
        rival = min([present, *others], key=loss)
        return rival if loss(rival) < _CLEARLY_LOWER * loss(present) else present

    def search(chosen: Blueprint) -> Blueprint:
        usual = _NORMALISATIONS + _BGR_NORMALISATIONS * chosen.bgr if unstated.normalisation else ()
        sides = [side for side in _SIDES if side <= 2 * max(val.shape[:2])] if unstated.size else []
        normalisations = [{"mean": mean, "std": std} for mean, std in usual]
        for _ in range(2):  # a wrong size can hide the right normalisation, and the reverse
            for changes in (unstated.rivals, normalisations, [{"size": [side, side]} for side in sides]):
                chosen = clearly_best(chosen, [replace(chosen, **change) for change in changes])
        return chosen

    chosen = search(network.blueprint)
    if unstated.channel_order and len(rows) * loss(chosen) > _BGR_EVIDENCE:
        swapped = search(replace(network.blueprint, bgr=True))
        if len(rows) * (loss(chosen) - loss(swapped)) > _BGR_EVIDENCE:
            chosen = clearly_best(chosen, [swapped])
    return Network(network.body, chosen)
