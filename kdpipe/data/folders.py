"""Reads classes and splits from the shape of a folder of images."""

import re
from collections import Counter, defaultdict

from kdpipe.data.labels import clean_label, spelling_key
from kdpipe.data.listing import SPLITS, UNLABELED, Entry, SplitNames, split_named, split_within, unknown_split
from kdpipe.data.tree import Folder, Images
from kdpipe.errors import InputError, some

_WRAPPER = re.compile(r"images?|imgs?|photos?|pics|pictures|jpe?gs?|jpegimages|pngs?|files|data|raw|rgb", re.IGNORECASE)
_NO_CLASS = re.compile(rf"{_WRAPPER.pattern}|unknown|all|all_classes|mixed|none", re.IGNORECASE)
_BATCH_WORDS = (
    "batch|part|chunk|shard|folder|dir|set|fold|upload|export|archive|session|shoot|run|roll|day|week|cam|camera|site"
    "|(?:mon|tues|wednes|thurs|fri|satur|sun)day|old|new|more|extra"
)
_CAMERA_FOLDER = r"\d{3}(?:apple|andro|canon|media|gopro|msdcf|nikon|olymp|_fuji|_pana)"
_BATCH = re.compile(
    rf"(?:{_BATCH_WORDS}|{_WRAPPER.pattern})(?:[-_ ]?\d+|[-_ ][a-z])?|\d{{4}}([-_.]\d\d){{1,2}}|{_CAMERA_FOLDER}"
)


def are_batches(names: set[str]) -> bool:
    """Whether folders are named for how their images were collected, as batch1 or 2026-03-01 are."""
    return all(_BATCH.fullmatch(spelling_key(name)) for name in names)


def are_serial(names: set[str]) -> bool:
    """Whether folders differ only by a number or a last letter. Classes may, but so do patients and machines."""
    return len({re.sub(r"\d+|(?<=[-_ ])[a-z]\Z", "", spelling_key(name)) for name in names}) == 1


def class_folders(images: Images, level: str | None, splits: SplitNames) -> list[Entry]:
    """Every image, with the split and the class that its folders give it, if any."""
    by_split = _by_split(_unwrapped(images, splits), splits)
    training = _without_wrappers(by_split.get("", {}) | by_split.get("train", {}))
    trained = {spelling_key(part) for folder in training for part in folder}
    for split, inside in by_split.items():
        only = next(iter(inside)) if len(inside) == 1 else ()
        unsorted = all(split_named(part) or _NO_CLASS.fullmatch(part) for part in only)
        # Loaders that insist on class folders get test/unknown/ or test/test/.
        if only and unsorted and (split in ("", "train") or spelling_key(only[-1]) not in trained):
            by_split[split] = {(): inside[only]}
        parts = {spelling_key(part) for folder in inside for part in folder}
        if split == "test" and trained and trained.isdisjoint(parts) and are_batches(parts):
            by_split[split] = {(): [path for paths in inside.values() for path in paths]}
    labelled = {split: _without_wrappers(by_split[split]) for split in by_split if split in ("", *SPLITS)}
    names = _class_names(labelled, level)
    return [
        Entry(path, names.get(folder, "") if split in labelled else "", split)
        for split, inside in (by_split | labelled).items()
        for folder, paths in inside.items()
        for path in paths
    ]


def split_folders(images: Images, splits: SplitNames) -> list[Entry]:
    """Every image, with the split of the outermost folder that names one: for folders that name no classes."""
    named = {folder: next(filter(None, (split_named(part, splits) for part in folder)), "") for folder in images}
    return [Entry(path, split=named[folder]) for folder, paths in images.items() for path in paths]


def _unwrapped(images: Images, splits: SplitNames) -> Images:
    """Without the outer folders that hold everything, as unzipping leaves them."""
    while len({folder[0] for folder in images if folder}) == 1 and any(len(folder) > 1 for folder in images):
        inner = {folder[1:]: paths for folder, paths in images.items() if folder}
        if loose := images.get((), []) + inner.get((), []):
            inner[()] = loose
        images = inner
    return dict(images)


def _by_split(images: Images, splits: SplitNames) -> dict[str, Images]:
    by_split: dict[str, Images] = defaultdict(dict)

    def add(split: str, folder: Folder, paths: list[str]) -> None:
        by_split[split].setdefault(folder, []).extend(paths)

    rest = {}
    for folder, paths in images.items():
        aside = next((name for part in folder if (name := split_named(part, splits)) not in ("", *SPLITS)), "")
        add(aside, (), paths) if aside else rest.update({folder: paths})
    if any(split == UNLABELED for split in by_split) and len(rest) > 1:  # as in labeled/cat beside unlabeled
        rest = _unwrapped(rest, splits)
    folders = [folder for folder in rest if folder]
    # A folder called "train" that holds photos of trains is a class.
    outer = any(split_named(folder[0], splits) and len(folder) > 1 for folder in folders)
    outer = outer or all(split_named(folder[0], splits) for folder in folders)
    inner = all(len(folder) > 1 and split_named(folder[-1], splits) for folder in folders)
    tops = {folder[0]: split_named(folder[0], splits) for folder in folders}
    if not (outer or inner):
        outer = {"train", "test"} <= set(tops.values()) and len(folders) <= 4
    # Without a training folder, the classes may lie beside the test folder.
    classes_beside = "train" not in tops.values() and any(f[1:] and tops[f[0]] and f[1] in tops for f in folders)
    has_test_folder = "test" in tops.values() and len(tops) > 2  # beside "control" alone, it is a class
    for folder, paths in rest.items():
        if not (folder and (outer or inner)):
            held_out = tops[folder[0]] if len(folder) == 1 and has_test_folder else ""
            add(held_out, (), paths) if held_out in ("val", "test") else add("", folder, paths)
            continue
        name, inside = (folder[0], folder[1:]) if outer else (folder[-1], folder[:-1])
        split = split_named(name, splits)
        if not split and classes_beside:
            add("", folder, paths)
            continue
        if not (split or inside) and split_within(name) == "test":  # test_stg1
            split = "test"
        if inside and not split:
            raise unknown_split("A folder lies beside split folders", name)
        # Unzipping train.zip into train/ gives train/train/CLASS.
        add(split, inside[1:] if len(inside) > 1 and split_named(inside[0], splits) == split else inside, paths)
    return dict(by_split)


def _without_wrappers(images: Images) -> Images:
    """Without a class's only inner folder, where its name says nothing, as in crack/Imgs/."""
    while True:
        children = Counter(start[:-1] for start in {folder[:n] for folder in images for n in range(1, len(folder) + 1)})
        only = [folder for folder in images if len(folder) > 1 and children[folder[:-1]] == 1 and not children[folder]]
        everywhere = len(only) == sum(map(bool, images)) > 1 and len({spelling_key(f[-1]) for f in only}) == 1
        wrappers = [folder for folder in only if everywhere or _WRAPPER.fullmatch(folder[-1])]
        if not wrappers:
            return images
        images = dict(images)
        for folder in wrappers:
            images[folder[:-1]] = images.get(folder[:-1], []) + images.pop(folder)


def _class_names(by_split: dict[str, Images], level: str | None) -> dict[Folder, str]:
    cleaned = {folder: tuple(map(clean_label, folder)) for images in by_split.values() for folder in images if folder}
    if level == "top":
        return {folder: parts[0] for folder, parts in cleaned.items()}
    distinct = set(cleaned.values())
    # One class may be nested differently in each split; only namesakes within a split are ambiguous.
    by_leaf = defaultdict(set)
    for split, images in by_split.items():
        for folder in filter(None, images):
            by_leaf[split, cleaned[folder][-1]].add("/".join(cleaned[folder]))
    repeated = next((sorted(paths) for paths in by_leaf.values() if len(paths) > 1), None)
    mixed = sorted({"/".join(parts[:n]) for parts in distinct for n in range(1, len(parts)) if parts[:n] in distinct})
    if level is None and (repeated or mixed):
        cause = f"{some(repeated, 3)} end in the same name" if repeated else f"{mixed[0]} holds both images and folders"
        raise InputError(
            f'It is not clear which folders are the classes: {cause}. Set data.class_folders to "top" (the outermost '
            'folders) or "leaf" (every folder that holds images).'
        )
    return {folder: "/".join(parts) if repeated else parts[-1] for folder, parts in cleaned.items()}
