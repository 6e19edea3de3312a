"""Logits for images that a network has learnt from, given by networks that were trained without them."""

from collections.abc import Callable

import numpy as np

from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Array
from kdpipe.record import Built

FILE = "held-out.npy"


def known_logits(network: Built[NetworkFacts]) -> dict[str, Array]:
    """By split, for those that the network itself must not score."""
    return {split: np.load(network.folder / FILE) for split in network.facts.crossed}


def fair_logits(network: Built[NetworkFacts], split: str, own: Callable[[], Array]) -> Array:
    """`own` runs the network itself on the split."""
    known = known_logits(network)
    return known[split] if split in known else own()
