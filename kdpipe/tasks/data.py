"""Stages that decode images, check them, remove leaks and cut splits."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kdpipe import limits
from kdpipe.data import folds, similar, split
from kdpipe.data.decode import Shape, Survey, decode_all, survey, why_unreadable
from kdpipe.data.images import INDEX, Images, Records
from kdpipe.data.items import Item
from kdpipe.data.labels import class_order, spelling_key
from kdpipe.data.listing import SPLITS, is_usual
from kdpipe.data.reading import read_source
from kdpipe.errors import InputError, bullets
from kdpipe.facts.data import DataFacts, Sizes
from kdpipe.files import digest_of
from kdpipe.job import Array, Job
from kdpipe.recipe.data import TINY_SIDE
from kdpipe.record import Built, Nothing
from kdpipe.stages.data import (
    DATA,
    EXTRA,
    FOLDS,
    FRAMES,
    GUESSED_FRAMES,
    DataSettings,
    FoldsSettings,
    FramesSettings,
    GuessedInputs,
    OnData,
)
from kdpipe.tasks import implements
from kdpipe.tasks.splits import check_classes, check_pool, count_by_class, cut_missing, numbered_classes

_CLUSTERS = "clusters.npy"


@implements(DATA)
def main(job: Job[DataSettings, Nothing]) -> DataFacts:
    return _build(job, None)


@implements(EXTRA)
def extra(job: Job[DataSettings, OnData]) -> DataFacts:
    """Unlabelled images, or the teacher's own."""
    return _build(job, job.inputs.data)


@implements(FOLDS)
def in_folds(job: Job[FoldsSettings, OnData]) -> DataFacts:
    """The splits that kdpipe cut go back to training. Each is replaced by all the training images that have a fold."""
    data, cut = job.inputs.data, [SPLITS.index(name) for name in job.inputs.data.facts.cut]
    index, clusters = np.load(data.folder / "index.npy"), np.load(data.folder / _CLUSTERS)
    index["split"][np.isin(index["split"], cut)] = split.TRAIN
    pool = (index["split"] == split.TRAIN) & (index["label"] >= 0)
    dealt = folds.deal(index["label"][pool], clusters[pool], job.settings.count)
    scored = index[pool][dealt != folds.NO_FOLD]
    for number in cut:
        scored["split"] = number
        index = np.concatenate([index, scored])
    np.save(job.out / "index.npy", index)
    np.save(job.out / folds.FILE, dealt)
    shutil.copyfile(data.folder / "images.npy", job.out / "images.npy")
    counts = count_by_class(index["label"], index["split"], len(data.facts.classes))
    images = {name: sum(each) for name, each in counts.items()}
    return replace(data.facts, counts=counts, images=images, folds=int(dealt.max()) + 1, crossed=data.facts.cut)


@implements(FRAMES)
def frames(job: Job[FramesSettings, OnData]) -> Nothing:
    return _frames(job, job.inputs.data, np.load(job.inputs.data.folder / "index.npy"))


@implements(GUESSED_FRAMES)
def guessed_frames(job: Job[FramesSettings, GuessedInputs]) -> Nothing:
    """The teacher's answers are the labels of the splits that have none."""
    data, index = job.inputs.data, np.load(job.inputs.data.folder / "index.npy")
    for name in data.facts.guessed:
        logits = np.load(job.inputs.guesses.folder / f"{name}-logits.npy")
        index["label"][index["split"] == SPLITS.index(name)] = logits.argmax(1)
    return _frames(job, data, index)


def _frames(job: Job[FramesSettings, object], data: Built[DataFacts], index: Array) -> Nothing:
    """Validation and test images exactly as the device will prepare them, from the original files."""
    height, width, channels = job.settings.shape
    index = index[index["split"] > 0]
    positions, items = np.unique(index["position"]), read_source(job.settings.source).items
    chosen = [items[position] for position in positions]
    decode_all(chosen, (height, width, channels), job.settings.fit, data.facts.pixel_range, job.out / "images.npy", job)
    index["position"] = np.searchsorted(positions, index["position"])
    np.save(job.out / "index.npy", index)
    return Nothing()


def _build(job: Job[DataSettings, object], held_out: Built[DataFacts] | None) -> DataFacts:
    """`held_out` is the main data, whose validation and test images this source must not hold."""
    settings = job.settings
    source = read_source(settings.source)
    items = source.items
    if not items:
        raise InputError("None of the images has a label." if settings.source.keep != "all" else "There are no images.")
    limits.refuse_over(len({item.label for item in items}), limits.CLASSES, "classes")
    surveyed = job.once("survey", Survey, lambda: survey(items, settings.pixel_range, job))
    sizes, pixel_range = surveyed.sizes, surveyed.pixel_range
    shape = tuple(settings.shape or _working_shape(sizes, settings))
    decode_all(items, (shape[0], shape[1], shape[2]), settings.fit, pixel_range, job.out / "images.npy", job)
    records = Records(job.out)
    hashes, areas = records.column("hash"), records.column("area")
    unreadable = sorted(
        why_unreadable(items[position], job.out / "images.npy") for position in np.flatnonzero(areas == 0)
    )
    if not areas.any() or (unreadable and not settings.skip_unreadable):
        advice = "Mend or remove them, or set data.skip_unreadable to true"
        raise InputError(bullets(f"{len(unreadable)} of {len(items)} images cannot be read. {advice}:", unreadable))

    found = class_order({item.label for item, area in zip(items, areas, strict=True) if area} - {""})
    classes, numbers = numbered_classes(found, settings.classes)
    labels = np.array([numbers.get(item.label, -1) for item in items])
    given = np.array([SPLITS.index(item.split or "train") for item in items])
    # Content alone sets the order, so that names and the kind of source change nothing.
    positions = np.lexsort((given, labels, hashes))
    positions = positions[areas[positions] > 0]
    # An image that has been labelled since still lies among the unlabelled ones, perhaps as a frame of a clip.
    twins = positions[(labels[positions] < 0) & np.isin(hashes[positions], hashes[(labels >= 0) & (given == 0)])]
    groups_of_twins = {hashes[position]: items[position].group for position in twins}
    positions = positions[~np.isin(positions, twins)]
    items = [
        replace(item, group=item.group or groups_of_twins[digest]) if digest in groups_of_twins else item
        for item, digest in zip(items, hashes, strict=True)
    ]
    items, hashes, labels, given = [items[p] for p in positions], hashes[positions], labels[positions], given[positions]
    thumbnails = _thumbnails(records, positions, job.scratch / "thumbnails.npy", job)
    # Distinct tiny pictures, such as two handwritten ones, are as alike as the frames of a burst.
    loosest = similar.BURST if max(sizes.median) > TINY_SIDE else similar.COPY
    height, width = shape[:2] if settings.aspect else sizes.median
    links = similar.find_links(hashes, thumbnails, loosest, width / height)
    catalogue = split.Catalogue(
        hashes, areas[positions], labels, split.group_numbers([item.group for item in items]), links
    )
    # Where they may be held out, unlabelled images are split as one more class.
    sorts = replace(catalogue, labels=np.where(labels < 0, len(classes), labels)) if settings.classes else catalogue
    tolerance = split.tolerances(sorts, loosest)
    splits = split.drop_leaks(catalogue, tolerance, given)
    apart = catalogue.groups[(given != split.TRAIN) & (catalogue.groups >= 0)]
    splits[(labels < 0) & np.isin(catalogue.groups, apart)] = split.DROPPED
    if held_out:
        kept_apart = set(held_out.facts.held_out_groups)
        splits[[not kept_apart.isdisjoint(item.group.split("\t")) for item in items]] = split.DROPPED
        splits[_copies_of_held_out(hashes, thumbnails, [item.label for item in items], held_out, job)] = split.DROPPED
    cutting = cut_missing(sorts, tolerance, splits, labels, len(classes), settings)
    splits, guessed = cutting.splits, cutting.guessed

    kept, groups = splits != split.DROPPED, _splits_of_groups(items, splits)
    index = np.rec.fromarrays([positions[kept], labels[kept], splits[kept]], dtype=INDEX)
    np.save(job.out / "index.npy", index)
    np.save(job.out / _CLUSTERS, split.clusters_of(catalogue, tolerance)[kept])
    counts = count_by_class(labels, splits, len(classes))
    images = {name: int((splits == number).sum()) for number, name in enumerate(SPLITS)}
    pool = images["train"] - sum(counts["train"]) if settings.classes else 0
    if guessed or (pool and not cutting.cut):
        check_pool(images)
    elif classes and not settings.test_only:
        check_classes(classes, counts, list(settings.shares), int((~kept).sum()), sorted(groups))
    crowded = [classes[label] for label in np.unique(labels[tolerance < loosest]) if label >= 0]
    mean, std = _colour_statistics(records, positions[splits == split.TRAIN])
    content = [shape, settings.fit, classes, *(part[kept].tolist() for part in (hashes, labels, splits))]
    return DataFacts(
        classes=classes,
        counts=counts,
        label_kind=settings.label_kind,
        images=images | {"train": images["train"] - pool},
        pool=pool,
        cut=cutting.cut,
        guessed=guessed,
        shape=list(shape),
        sizes=sizes,
        pixel_range=pixel_range,
        mean=mean,
        std=std,
        fingerprint=digest_of(content if is_usual(pixel_range) else [*content, pixel_range]),
        unreadable=unreadable,
        leaks=[item.name for item, keep in zip(items, kept, strict=True) if not keep],
        conflicts=_conflicts(items, hashes),
        look_alike_classes=crowded,
        shared_groups=sorted(group for group, numbers in groups.items() if len(numbers) > 1),
        held_out_groups=sorted(group for group, numbers in groups.items() if numbers != {split.TRAIN}),
        turned=len(np.union1d(links.first[links.turned], links.second[links.turned])),
        unlabeled=source.unlabeled,
        remarks=source.remarks + cutting.remarks,
    )


def _working_shape(sizes: Sizes, settings: DataSettings) -> Shape:
    """The stored size: the images' own, up to the largest that any network will ask for."""
    height, width = (min(side, cap) for side, cap in zip(sizes.median, settings.largest, strict=True))
    if settings.aspect:
        height, width = min(height, round(width * settings.aspect)), min(width, round(height / settings.aspect))
    return max(height, 8), max(width, 8), sizes.channels


def _thumbnails(records: Records, positions: Array, path: Path, job: Job) -> Array:
    def block(start: int, stop: int) -> Array:
        return np.stack([similar.thumbnail(pixels) for pixels in records.read(positions[start:stop])])

    return job.rows(path, (len(positions), *similar.THUMBNAIL), np.uint8, block, label="comparing", chunk=256)


def _copies_of_held_out(hashes: Array, thumbnails: Array, names: list[str], data: Built[DataFacts], job: Job) -> Array:
    """Which of a second source's images are copies of the main data's validation and test images."""
    records, facts = Records(data.folder), data.facts
    held = [Images(data.folder, name) for name in ("val", "test")]
    positions = np.concatenate([images.positions for images in held])
    held_thumbnails = _thumbnails(records, positions, job.scratch / "held.npy", job)
    # A class that the main data lacks, or another data set's number, says nothing about whether two pictures differ.
    numbers = {spelling_key(name): number for number, name in enumerate(facts.classes) if not name.isdigit()}
    labels = np.concatenate(
        [[numbers.get(spelling_key(name), -1) for name in names], *(images.labels for images in held)]
    )
    hashes = np.concatenate([hashes, records.column("hash")[positions]])
    links = similar.find_links(hashes, np.concatenate([thumbnails, held_thumbnails]), similar.COPY)
    both = split.Catalogue(hashes, np.ones(len(hashes)), labels, np.full(len(hashes), -1), links)
    splits = np.where(np.arange(len(hashes)) < len(names), split.TRAIN, split.TEST)
    dropped: Array = split.drop_leaks(both, split.tolerances(both, similar.COPY), splits) == split.DROPPED
    return dropped[: len(names)]


def _colour_statistics(records: Records, positions: Array) -> tuple[list[float] | None, list[float] | None]:
    pixels = records.read(positions[:256])[:, ::2, ::2] / np.float32(255)
    if not len(pixels):
        return None, None
    # Rounded, so that one more image seldom changes a network's description.
    mean, std = pixels.mean((0, 1, 2), dtype=float), pixels.std((0, 1, 2), dtype=float).clip(0.05)
    return mean.round(2).tolist(), std.round(2).tolist()


def _conflicts(items: Sequence[Item], hashes: Array) -> list[list[str]]:
    same = defaultdict(list)
    for item, digest in zip(items, hashes.tolist(), strict=True):
        same[digest].append(item)
    conflicting = (group for group in same.values() if len({item.label for item in group} - {""}) > 1)
    return [[f"{item.name} ({item.label})" for item in group] for group in conflicting]


def _splits_of_groups(items: Sequence[Item], splits: Array) -> dict[str, set[int]]:
    seen = defaultdict(set)
    for item, number in zip(items, splits.tolist(), strict=True):
        for group in item.group.split("\t") if item.group and number != split.DROPPED else ():
            seen[group].add(number)
    return seen
