"""Cuts missing splits by content, and keeps copies of held-out images out of training."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kdpipe.data.similar import COPY, IDENTICAL, Links
from kdpipe.job import Array

TRAIN, VAL, TEST, DROPPED = 0, 1, 2, 3
_CROWD = 8


@dataclass(frozen=True)
class Catalogue:
    """What splitting needs to know of each image. A label or group of -1 means none."""

    hashes: Array
    areas: Array
    labels: Array
    groups: Array
    links: Links


def _components(count: int, first: Array, second: Array) -> Array:
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    clusters: Array = connected_components(graph, directed=False)[1]
    return clusters


def tolerances(images: Catalogue, loosest: int) -> Array:
    """For each image, the loosest likeness that still means "the same picture".

    A fixed camera makes a whole class look alike. Where most of a class would fall into one cluster, likeness
    says nothing about that class, and only closer likeness counts.
    """
    labels, links = images.labels, images.links
    classes = labels.max() + 2
    tolerance = np.full(classes, loosest)
    sizes = np.bincount(labels + 1, minlength=classes)
    for _ in range(loosest):
        own = tolerance[labels + 1]
        used = links.level <= np.minimum(own[links.first], own[links.second])
        clusters = _components(len(labels), links.first[used], links.second[used])
        pairs, counts = np.unique(clusters.astype(np.int64) * classes + labels + 1, return_counts=True)
        largest = np.zeros(classes, int)
        np.maximum.at(largest, pairs % classes, counts)
        # One long burst among many other pictures is still a burst.
        varied = np.bincount(pairs % classes, minlength=classes) >= _CROWD
        crowded = (largest > sizes * np.where(varied, 0.75, 0.5)) & (
            (largest >= _CROWD) | ((largest == sizes) & (sizes > 1))
        )
        crowded[0] = False  # unlabelled images are no class
        tolerance[crowded] -= 1
    result: Array = tolerance[labels + 1]
    return result


def drop_leaks(images: Catalogue, tolerance: Array, splits: Array) -> Array:
    """Drops each image that has a copy in a later split. Look-alikes with different labels are no copies."""
    links, labels = images.links, images.labels
    one, other = labels[links.first], labels[links.second]
    allowed = np.minimum(COPY, np.minimum(tolerance[links.first], tolerance[links.second]))
    copies = (links.level <= allowed) & ((one == other) | (one < 0) | (other < 0))
    copies |= links.level == IDENTICAL
    # Links join the first of several identical images, so compare what each set of identical images holds.
    clusters = _components(len(labels), links.first[copies], links.second[copies])
    latest = np.zeros(len(labels), int)
    np.maximum.at(latest, clusters, splits)
    return np.where(splits < latest[clusters], DROPPED, splits)


def cut(images: Catalogue, tolerance: Array, splits: Array, shares: dict[int, float]) -> Array:
    """Moves about `shares` of the training images to those splits, whole clusters at a time."""
    pool = np.flatnonzero(splits == TRAIN)
    if not shares or not len(pool):
        return splits
    clusters = _clusters(images, tolerance)[pool]
    # A cluster goes where its largest picture's hash says, so a smaller copy added later does not move it.
    # Ties go by the hash's low bits: the least of many whole hashes would nearly always draw the test split.
    order = np.lexsort(
        (images.hashes[pool], images.hashes[pool].astype(np.uint32), -images.areas[pool].astype(np.int64), clusters)
    )
    _, leaders, clusters = np.unique(clusters[order], return_index=True, return_inverse=True)
    pool = pool[order]
    draw = images.hashes[pool[leaders]] / 2.0**64
    placed = np.full(len(leaders), TRAIN)
    placed[draw < shares.get(TEST, 0)] = TEST
    placed[draw > 1 - shares.get(VAL, 0)] = VAL
    sizes, class_sizes = np.bincount(clusters), np.bincount(images.labels[pool])[images.labels[pool[leaders]]]
    placed[(sizes >= _CROWD) & (3 * sizes > class_sizes)] = TRAIN  # or a class could lose most of its images
    _reach_every_split(placed, draw, clusters, images.labels[pool], [TRAIN, *sorted(shares, reverse=True)])
    result = splits.copy()
    result[pool] = placed[clusters]
    return result


def _clusters(images: Catalogue, tolerance: Array) -> Array:
    links = images.links
    used = links.level <= np.minimum(tolerance[links.first], tolerance[links.second])
    grouped = np.flatnonzero(images.groups >= 0)
    _, leaders, inverse = np.unique(images.groups[grouped], return_index=True, return_inverse=True)
    first = np.concatenate([links.first[used], grouped])
    second = np.concatenate([links.second[used], grouped[leaders][inverse]])
    return _components(len(images.labels), first, second)


def _reach_every_split(placed: Array, draw: Array, clusters: Array, labels: Array, wanted: list[int]) -> None:
    """Gives each class a cluster in every split, where one can be spared."""
    pairs = np.unique(np.stack([labels, clusters]), axis=1)
    members = np.split(pairs[1], np.flatnonzero(np.diff(pairs[0])) + 1)
    held = np.zeros((labels.max() + 1, DROPPED), int)
    np.add.at(held, (pairs[0], placed[pairs[1]]), 1)
    for split in wanted:
        for label, own in zip(np.unique(labels), members, strict=True):
            if held[label, split]:
                continue
            for cluster in own[np.argsort(draw[own] * (-1 if split == VAL else 1), kind="stable")]:
                classes = pairs[0][pairs[1] == cluster]
                if split == TRAIN or (held[classes, placed[cluster]] > 1).all():
                    held[classes, placed[cluster]] -= 1
                    held[classes, split] += 1
                    placed[cluster] = split
                    break
