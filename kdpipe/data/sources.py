"""Recognises what kind of source a path is, and lists it."""

import re
from pathlib import Path

from kdpipe.data.columns import Asked
from kdpipe.data.folders import class_folders, walk
from kdpipe.data.listing import Entry, Listing, split_named
from kdpipe.data.lists import LIST_SUFFIXES, divides_further, labels_otherwise, read_list
from kdpipe.errors import InputError, some

_KINDS = "class folders, a label list (CSV, TSV or text), Parquet files, IDX files, CIFAR batches or an .npz file"
_PACKED = {
    "npz": r".*\.npz",
    "parquet": r".*\.parquet",
    "idx": r".*(images|labels)[-.]idx[13]-ubyte(\.gz)?",
    "cifar": r"(data_batch_\d+|test_batch|train|test)\.bin|batches\.meta\.txt|fine_label_names\.txt",
}


def list_source(path: Path, columns: Asked, level: str | None, skip: frozenset[Path] = frozenset()) -> Listing:
    if path.is_file():
        if path.suffix.lower() in LIST_SUFFIXES:
            return read_list(path, columns)
        if _format(path) in ("npz", "parquet"):
            return _packed([path], path.parent)
        if _format(path):  # with the file that holds its labels or their names
            fellows = [file for file in path.parent.iterdir() if _format(file) == _format(path)]
            return _packed(
                [file for file in fellows if _set_name(file) == _set_name(path) or file.suffix == ".txt"], path.parent
            )
        advice = "Unpack it first." if path.suffix in (".zip", ".gz", ".tar") else f"kdpipe reads {_KINDS}."
        raise InputError(f"{path} is not a kind of data that kdpipe knows. {advice}")
    tree = walk(path, skip)
    if not tree.images and any(map(_format, tree.others)):
        return _packed([file for file in tree.others if _format(file)], path)
    lists = [file for file in tree.others if file.suffix.lower() in LIST_SUFFIXES]
    lists = [file for file in lists if not file.stem.lower().startswith(("readme", "licen", "classes"))]
    listing = class_folders(tree, level)
    if listing and len({entry.label for entry in listing.entries}) > 1:
        beside = [file for file in lists if level is None and file.parent == path]
        for file in beside:
            if labels_otherwise(file, listing.entries):
                raise InputError(
                    f"{path} has class folders, and {file.name} groups the same images otherwise. To use the list, "
                    'name it as data.path; to use the folders, set data.class_folders to "leaf".'
                )
        lists = [file for file in beside if divides_further(file, listing.entries, columns)]
        if not lists:
            return listing
    by_split = [file for file in lists if split_named(file.stem)]
    if by_split or len(lists) == 1 or (lists and all(split_named(file.parent.name) for file in lists)):
        entries = [
            entry._replace(split=entry.split or (split_named(file.parent.name) if file.parent != path else ""))
            for file in by_split or lists
            for entry in read_list(file, columns).entries
        ]
        return Listing("label list", entries)
    if lists:
        raise InputError(f"{path} holds several lists ({some(file.name for file in lists)}). Name the one to use.")
    if listing:
        return listing
    found = "images, but no class folders or label list" if tree.images else "no images"
    raise InputError(f"{path} holds {found}. kdpipe reads {_KINDS}.")


def list_unlabeled(path: Path, skip: frozenset[Path]) -> Listing:
    images = walk(path, skip).images if path.is_dir() else {}
    if not images:
        raise InputError(f"data.unlabeled: {path} is not a folder with images in it.")
    return Listing("images", [Entry(file, split="train") for files in images.values() for file in files])


def _format(path: Path) -> str:
    return next((name for name, pattern in _PACKED.items() if re.fullmatch(pattern, path.name.lower())), "")


def _set_name(path: Path) -> str:
    """What a file shares with its labels file and its unpacked copy."""
    return re.sub(r"(images|labels)[-.]idx.*", "", str(path))


def _packed(files: list[Path], root: Path) -> Listing:
    formats = {_format(file) for file in files}
    kind = min(formats)
    entries = []
    for file in sorted(files):
        words = re.split(r"[-_./\\]", str(file.relative_to(root)).lower())
        split = next(filter(None, map(split_named, reversed(words))), "")
        # The role is part of the key, so that two files cannot swap places unnoticed.
        role = "labels" if kind == "idx" and "labels" in words else "names" if file.suffix == ".txt" else ""
        entries.append(Entry(str(file), role, "" if kind == "npz" else split, format=kind))
    # Shards of one split lie in one folder; IDX and .npz files are never sharded.
    sharded = kind in ("parquet", "cifar")
    sets = {(e.split, str(Path(e.path).parent) if sharded else _set_name(Path(e.path))) for e in entries if not e.label}
    if len(formats) > 1 or len(sets) > len({split for split, _ in sets}):
        shown = some(str(file.relative_to(root)) for file in sorted(files))
        raise InputError(f"{root} holds several data sets ({shown}). Name the folder or file of the one to use.")
    return Listing(f"{kind} files", entries)
