"""Walks a folder of images and reads classes and splits from its shape."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from kdpipe import limits
from kdpipe.data.listing import SUFFIXES, Entry, Listing, clean_label, split_named
from kdpipe.errors import InputError, some
from kdpipe.files import OUTPUT_LEDGER

Folder = tuple[str, ...]
Images = dict[Folder, list[str]]

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "icon\r"}
_LITTER |= {"thumbs.db", "ehthumbs.db", "desktop.ini"}
_NEVER_IMAGES = {".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".py", ".ipynb", ".gz", ".zip", ".npz", ".parquet"}
_NEVER_IMAGES |= {".bin", ".pt", ".pth", ".safetensors", ".onnx", ".html", ".pdf", ".yaml", ".yml"}


@dataclass
class Tree:
    images: Images = field(default_factory=lambda: defaultdict(list))
    others: list[Path] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    files: int = 0


def walk(root: Path, skip: frozenset[Path] = frozenset()) -> Tree:
    """Every file under `root`, following links, without litter and without the folders in `skip`."""
    tree = Tree()

    def visit(folder: Path, parts: Folder, above: frozenset[Path]) -> None:
        real = folder.resolve()
        if real in above or any(real in parent.parents for parent in above if folder.is_symlink()):
            raise InputError(f"{folder} is a link to a folder that contains it: a loop. Remove the link.")
        if parts and (real in skip or (folder / OUTPUT_LEDGER).exists()):
            return
        limits.refuse_over(len(parts), limits.FOLDER_DEPTH, f"nested folders in {root}")
        with os.scandir(folder) as scan:
            found = sorted((entry for entry in scan if not _is_litter(entry.name)), key=lambda entry: entry.name)
        tree.files += len(found)
        limits.refuse_over(tree.files, limits.IMAGES, f"files in {root}")
        if not found and parts:
            tree.empty.append("/".join(parts))
        for entry in found:
            if entry.is_dir():
                visit(Path(entry.path), (*parts, entry.name), above | {real})
            elif _is_image(entry):
                tree.images[parts].append(entry.path)
            elif entry.is_symlink() and not entry.is_file():
                raise InputError(f"{entry.path} is a link to something that does not exist. Mend or remove it.")
            else:
                tree.others.append(Path(entry.path))

    try:
        visit(root, (), frozenset())
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return tree


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER or name.endswith(":Zone.Identifier")


def _is_image(entry: os.DirEntry[str]) -> bool:
    suffix = entry.name[entry.name.rfind(".") :].lower()
    if suffix in SUFFIXES:
        return True
    if suffix in _NEVER_IMAGES or not entry.is_file():
        return False
    from kdpipe.device.predict import open_image  # a cached run need not import NumPy

    try:  # downloads often lose their extension
        open_image(entry.path).close()
    except (OSError, ValueError):
        return False
    return True


def class_folders(tree: Tree, level: str | None) -> Listing | None:
    """Labels from folder names; None if the folders name no classes."""
    notes = []
    by_split = _by_split(_unwrapped(tree.images))
    for split, images in by_split.items():
        if loose := images.pop((), None):
            where = f" of the {split} split" if split else ""
            notes.append(f"Left out {len(loose)} images{where} that lie in no class folder: {some(loose, 3)}.")
    if not any(by_split.values()):
        return None
    names = _class_names(by_split, level)
    entries = [
        Entry(path, names[folder], split)
        for split, images in by_split.items()
        for folder, paths in images.items()
        for path in paths
    ]
    if tree.empty:
        notes.append(f"Empty folders: {some(tree.empty)}.")
    if tree.others:
        notes.append(f"Ignored, as not images: {some(dict.fromkeys(path.name for path in tree.others), 3)}.")
    return Listing("class folders", entries, notes)


def _unwrapped(images: Images) -> Images:
    """Without the outer folders that hold everything, as unzipping leaves them."""
    while len({folder[0] for folder in images if folder}) == 1 and any(len(folder) > 1 for folder in images):
        inner = {folder[1:]: paths for folder, paths in images.items() if folder}
        if loose := images.get((), []) + inner.get((), []):
            inner[()] = loose
        images = inner
    return dict(images)


def _by_split(images: Images) -> dict[str, Images]:
    folders = [folder for folder in images if folder]
    # A folder called "train" that holds photos of trains is a class.
    outer = any(split_named(folder[0]) and len(folder) > 1 for folder in folders)
    outer = outer or all(split_named(folder[0]) for folder in folders)
    inner = all(len(folder) > 1 and split_named(folder[-1]) for folder in folders)
    if not (outer or inner) or not folders:
        return {"": images}
    by_split: dict[str, Images] = defaultdict(dict)
    for folder, paths in images.items():
        name, rest = (folder[0], folder[1:]) if outer and folder else ("".join(folder[-1:]), folder[:-1])
        if rest and not split_named(name):
            raise InputError(
                f'The folder "{name}" lies beside split folders and is not one itself. Rename it train, val or '
                "test, move it away, or name it as data.unlabeled."
            )
        by_split[split_named(name)].setdefault(rest, []).extend(paths)
    return {split: _without_own_wrapper(split, inside) for split, inside in by_split.items()}


def _without_own_wrapper(split: str, images: Images) -> Images:
    """Unzipping train.zip into train/ gives train/train/CLASS."""
    if all(len(folder) > 1 and split_named(folder[0]) == split for folder in images):
        return {folder[1:]: paths for folder, paths in images.items()}
    return images


def _class_names(by_split: dict[str, Images], level: str | None) -> dict[Folder, str]:
    cleaned = {folder: tuple(map(clean_label, folder)) for images in by_split.values() for folder in images}
    if level == "top":
        return {folder: parts[0] for folder, parts in cleaned.items()}
    distinct = set(cleaned.values())
    # One class may be nested differently in each split; only namesakes within a split are ambiguous.
    by_leaf = defaultdict(set)
    for split, images in by_split.items():
        for folder in images:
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
