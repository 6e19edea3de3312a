"""Finds the input size and normalisation that a user's weights were trained with, where the spec does not say."""

import math
from dataclasses import asdict, replace

from kdpipe.data.images import Images
from kdpipe.files import Json, digest_of
from kdpipe.job import Job
from kdpipe.models.network import Blueprint, Network
from kdpipe.models.published import IMAGENET_MEAN, IMAGENET_STD
from kdpipe.report.metrics import fit_temperature, log_loss
from kdpipe.training.inference import logits_of

_IMAGES = 128
_NORMALISATIONS = (([0.0], [1.0]), (IMAGENET_MEAN, IMAGENET_STD), ([0.5], [0.5]), ([0.0], [1 / 255]))
_CLEARLY_LOWER = 0.85
_SIDES = (32, 64, 128, 224)


def best(job: Job, network: Network, val: Images, columns: list[int], size: bool, normalisation: bool) -> Network:
    rows = val.sample(_IMAGES)

    def measure(blueprint: Blueprint) -> Json:
        try:
            logits = logits_of(Network(network.body, blueprint).eval(), val, rows)[:, columns]
        except (RuntimeError, AssertionError, ValueError):  # it does not take that size
            return {"loss": math.inf}
        return {"loss": log_loss(logits / fit_temperature(logits, val.labels[rows]), val.labels[rows])}

    def loss(blueprint: Blueprint) -> float:
        return float(job.once(digest_of(asdict(blueprint)), lambda: measure(blueprint))["loss"])

    def clearly_best(present: Blueprint, others: list[Blueprint]) -> Blueprint:
        rival = min([present, *others], key=loss)
        return rival if loss(rival) < _CLEARLY_LOWER * loss(present) else present

    sizes = [[side, side] for side in _SIDES if side <= 2 * max(val.shape[:2])] if size else []
    chosen = network.blueprint
    for _ in range(2):  # a wrong size can hide the right normalisation, and the reverse
        usual = _NORMALISATIONS if normalisation else ()
        chosen = clearly_best(chosen, [replace(chosen, mean=mean, std=std) for mean, std in usual])
        chosen = clearly_best(chosen, [replace(chosen, size=each) for each in sizes])
    return Network(network.body, chosen)
