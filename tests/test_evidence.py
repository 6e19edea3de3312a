"""What is concluded from few images: folds, intervals, and which model is better."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from torch import nn

from kdpipe.data.folds import NO_FOLD, deal
from kdpipe.data.images import INDEX, Images
from kdpipe.facts.models import Blueprint
from kdpipe.labels.single import KIND
from kdpipe.models.network import Network
from kdpipe.training.evidence import weigh


def answers(right, wrong):
    """Logits for images of class 0."""
    return np.array([[1.0, 0.0]] * right + [[0.0, 1.0]] * wrong).reshape(-1, 2)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=60))
def test_a_cluster_stays_in_one_fold_and_every_student_sees_every_class(images):
    labels, clusters = np.array(images).T
    folds = deal(labels, clusters, 3)
    assert all(len(set(folds[clusters == cluster])) == 1 for cluster in clusters)
    for fold in range(folds.max() + 1):
        assert (folds == fold).any() and set(labels[folds != fold]) == set(labels)


@given(st.lists(st.integers(2, 20), min_size=2, max_size=6))
def test_distinct_images_are_all_scored_and_spread_evenly(counts):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    folds = deal(labels, np.arange(len(labels)), 3)
    assert NO_FOLD not in folds
    assert all(np.ptp(np.bincount(folds[labels == label], minlength=3)) <= 1 for label in labels)


@pytest.mark.parametrize("count", [16, 60, 400])
def test_the_interval_holds_the_true_accuracy_about_95_times_in_100(count):
    intervals = [KIND.interval(answers(right, count - right), np.zeros(count, int)) for right in range(count + 1)]
    low, high = np.array(intervals).T
    truths = np.linspace(0.5, 0.99, 50)
    covered = [
        binom.pmf(np.arange(count + 1), count, truth)[(low <= truth) & (truth <= high)].sum() for truth in truths
    ]
    assert 0.94 < np.mean(covered) < 0.965


@pytest.mark.parametrize(("won", "lost", "clear"), [(2, 0, False), (3, 0, True), (9, 6, False), (12, 6, True)])
def test_a_lead_of_a_few_images_decides_nothing(won, lost, clear):
    first = np.concatenate([answers(won, lost), answers(80, 0)])
    second = np.concatenate([answers(0, won), answers(lost + 80, 0)])
    assert KIND.is_clearly_better(first, second, np.zeros(len(first), int), np.ones(len(first))) == clear


class DotFinder(nn.Module):
    """Sees a white dot, and is surer of one that a crop has enlarged."""

    def forward(self, images):
        area = (images > 0.5).flatten(1).sum(1).float()
        return torch.stack([torch.full_like(area, 3), area / 4], 1)


@pytest.mark.parametrize(("reach", "safe"), [(44, False), (4, True)])
def test_crops_are_refused_if_they_cut_off_a_rare_dot_that_they_otherwise_enlarge(tmp_path, reach, safe):
    labels = (np.arange(60) < 8).astype(int)
    records = np.zeros(len(labels), [("pixels", "u1", (96, 96, 1))])
    for row, corner in enumerate([(-1, 1), (1, 1), (0, -1), (1, 0), (0, 0), (0, 0), (0, 0), (-1, 0)]):
        top, left = 46 + reach * np.array(corner)
        records["pixels"][row, top : top + 4, left : left + 4] = 255
    np.save(tmp_path / "images.npy", records)
    np.save(tmp_path / "index.npy", np.rec.fromarrays([np.arange(60), labels, np.ones(60)], dtype=INDEX))
    network, val = Network(DotFinder(), Blueprint("dots", 2, 1, [96, 96], [0.0], [1.0])), Images(tmp_path, "val")
    assert weigh(network, val, rare=[1]).crop.safe == safe
    assert weigh(network, val, rare=[]).crop.safe, "the gains hide the losses"
