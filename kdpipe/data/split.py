"""Cuts missing splits by content, and keeps copies of held-out images out of training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kdpipe.data.similar import COPY, IDENTICAL, Links
from kdpipe.job import Array

TRAIN, VAL, TEST, DROPPED = 0, 1, 2, 3
_CROWD, _MOST_COPIES = 8, 3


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

    A fixed camera makes a whole class look alike. Where most of a class would fall into one cluster, or into a few
    that hold other classes too, likeness says nothing about that class, and only closer likeness counts.
    """
    labels, links = images.labels, images.links
    classes = labels.max() + 2
    tolerance = np.full(classes, loosest)
    sizes, in_scene = np.bincount(labels + 1, minlength=classes), _in_scene(images)
    for _ in range(loosest):
        allowed = tolerance[labels + 1]
        clusters = _upright_clusters(images, links.level <= np.minimum(allowed[links.first], allowed[links.second]))
        pairs, inverse, counts = np.unique(
            clusters.astype(np.int64) * classes + labels + 1, return_inverse=True, return_counts=True
        )
        largest = np.zeros(classes, int)
        np.maximum.at(largest, pairs % classes, counts)
        # One long burst among many other pictures is still a burst.
        varied = np.bincount(pairs % classes, minlength=classes) >= _CROWD
        crowded = (largest > sizes * np.where(varied, 0.75, 0.5)) & (
            (largest >= _CROWD) | ((largest == sizes) & (sizes > 1))
        )
        crowded |= ~varied & (2 * np.bincount(labels + 1, in_scene & (counts[inverse] > 1), classes) > sizes)
        crowded[0] = False  # unlabelled images are no class
        tolerance[crowded] -= 1
    result: Array = tolerance[labels + 1]
    return result


def _upright_clusters(images: Catalogue, used: Array) -> Array:
    used = used & ~images.links.turned
    return _components(len(images.labels), images.links.first[used], images.links.second[used])


def _distinct_in_cluster(images: Catalogue, clusters: Array) -> Array:
    """For each image, how many pictures its cluster has."""
    _, distinct = np.unique(images.hashes, return_index=True)
    counts: Array = np.bincount(clusters[distinct], minlength=len(clusters))[clusters]
    return counts


def _in_scene(images: Catalogue) -> Array:
    """Whether an image is one of several look-alikes with different labels, as a fixed camera's frames are."""
    clusters, labels = _upright_clusters(images, images.links.level >= IDENTICAL), images.labels
    pairs, counts = np.unique(np.stack([clusters, labels])[:, labels >= 0], axis=1, return_counts=True)
    kinds = np.bincount(pairs[0][counts > 1], minlength=len(labels))  # a single odd label may be a mistake
    in_scene: Array = (kinds[clusters] > 1) & (_distinct_in_cluster(images, clusters) > _MOST_COPIES)
    return in_scene


def drop_leaks(images: Catalogue, tolerance: Array, splits: Array) -> Array:
    """Drops each image that has a copy in a later split. Look-alikes with different labels are no copies."""
    links, labels = images.links, images.labels
    one, other = labels[links.first], labels[links.second]
    allowed = np.minimum(COPY, np.minimum(tolerance[links.first], tolerance[links.second]))
    copies = (links.level <= allowed) & ((one == other) | (one < 0) | (other < 0))
    # Nobody saves one photo in many slightly different ways: those are frames of a scene that stands still.
    are_frames = _in_scene(images) | (_distinct_in_cluster(images, _upright_clusters(images, copies)) >= _CROWD)
    copies &= links.turned | ~are_frames[links.first]
    copies |= links.level == IDENTICAL
    # Links join the first of several identical images, so compare what each set of identical images holds.
    clusters = _components(len(labels), links.first[copies], links.second[copies])
    latest = np.zeros(len(labels), int)
    np.maximum.at(latest, clusters, splits)
    return np.where(splits < latest[clusters], DROPPED, splits)


def group_numbers(groups: Sequence[str]) -> Array:
    """-1 for none. Images that share any of their tab-separated names are one group."""
    rows = [(row, name) for row, names in enumerate(groups) for name in names.split("\t") if name]
    if not rows:
        return np.full(len(groups), -1)
    members, (names, numbers) = np.array([row for row, _ in rows]), np.unique([n for _, n in rows], return_inverse=True)
    clusters = _components(len(groups) + len(names), members, len(groups) + numbers)[: len(groups)]
    return np.where(np.array(groups) == "", -1, clusters)


def cut(
    images: Catalogue, tolerance: Array, splits: Array, shares: dict[int, float], among: Array | bool = True
) -> Array:
    """Moves about `shares` of the training images to those splits, whole clusters at a time.

    Only those that `among` marks are moved. The other training images of their clusters are dropped.
    """
    pool = np.flatnonzero((splits == TRAIN) & among)
    if not shares or not len(pool):
        return splits
    clusters = (all_clusters := clusters_of(images, tolerance))[pool]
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
    result[(result == TRAIN) & np.isin(all_clusters, all_clusters[result != splits])] = DROPPED
    return result


def clusters_of(images: Catalogue, tolerance: Array) -> Array:
    """Images with one number must stay together: copies, bursts and groups."""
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
        for label, candidates in zip(np.unique(labels), members, strict=True):
            if held[label, split]:
                continue
            for cluster in candidates[np.argsort(draw[candidates] * (-1 if split == VAL else 1), kind="stable")]:
                classes = pairs[0][pairs[1] == cluster]
                if split == TRAIN or (held[classes, placed[cluster]] > 1).all():
                    held[classes, placed[cluster]] -= 1
                    held[classes, split] += 1
                    placed[cluster] = split
                    break
