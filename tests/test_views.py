import numpy as np
import pytest
import torch
from helpers import picture, stage_folder
from hypothesis import given
from hypothesis import strategies as st

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import Views
from kdpipe.facts.data import Augmentation

CPU = torch.device("cpu")
EVERYTHING = Augmentation(True, True, True, True)


def pixels(side):
    return np.stack([np.asarray(picture("red", seed, side)) for seed in range(6)])


@given(st.permutations(range(6)), st.integers(0, 50), st.sampled_from([24, 96]))
def test_a_view_does_not_depend_on_its_batch(order, view, side):
    rows, images = np.array(order[:3]), pixels(side)
    whole = Views(images, EVERYTHING, np.arange(6), view).render((20, 20), CPU)
    assert torch.equal(Views(images[rows], EVERYTHING, rows, view).render((20, 20), CPU), whole[rows])


@pytest.mark.parametrize("size", [(96, 96), (64, 80), (32, 32)])
def test_the_accelerator_path_shows_what_the_cpu_path_shows(size):
    views = Views(pixels(96), Augmentation(True, True, True), np.arange(6), 3)
    assert (views.sampled(size, CPU) - views.resized(size)).abs().mean() < 1.5


@pytest.mark.parametrize("side", [24, 96])
def test_two_views_in_a_row_show_both_sides(side):
    first, second = (
        Views(pixels(side), Augmentation(horizontal=True), None, v).render((side, side), CPU) for v in (4, 5)
    )
    assert torch.allclose(first, second.flip(3), atol=0.01)


def test_an_epoch_shows_each_image_once_and_rare_classes_more_often(finished):
    images = Images(stage_folder(finished, "data"), "train")

    def epoch(rows, balance=1.0):
        feed = Feed(images, EVERYTHING, len(rows), 0, CPU, rows=rows, balance=balance)
        return feed.batch(3, 0).rows

    assert sorted(epoch(np.arange(len(images)))) == list(range(len(images)))
    uneven = np.concatenate([np.flatnonzero(images.labels == 0)[:30], np.flatnonzero(images.labels == 1)[:3]])
    assert 4 <= (images.labels[epoch(uneven, 0.3)] == 1).sum() <= 7
    assert 14 <= (images.labels[epoch(uneven)] == 1).sum() <= 19


def test_the_commonest_class_shows_through_a_backdrop(finished):
    images = Images(stage_folder(finished, "data"), "train")
    images.labels[images.labels == 0] = 2  # now the commonest, and the only one tinted red or blue
    plain, veiled = (
        Feed(images, Augmentation(), 32, 0, torch.device("cpu"), backdrops=on).batch(0, 0) for on in (False, True)
    )
    behind, shares = veiled.backdrop[0], torch.from_numpy(veiled.backdrop[1])
    assert plain.labels.equal(veiled.labels) and 0 < shares.min() < shares.max() < 0.6
    assert (behind.pixels.float().mean((2, 3)).argmax(1) != 1).all()
    expected = plain.images((24, 24)) * (1 - shares) + behind.pixels * shares
    assert torch.allclose(veiled.images((24, 24)), expected, atol=1e-3)
