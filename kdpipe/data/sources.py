"""Recognises what kind of source a path is, and lists it. Each of its files is used, or left out for a reason."""

import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kdpipe.data import packs
from kdpipe.data.finder import Finder
from kdpipe.data.labelling import FOLDERS, LIST, Labelling, Layout
from kdpipe.data.listing import SUFFIXES, VIDEO, VIDEO_SUFFIXES, Entry, Listing, split_named
from kdpipe.data.lists import ImageList, read_lists
from kdpipe.data.masks import take_masks
from kdpipe.data.rivals import refuse_labels_in_names, refuse_unread_labels
from kdpipe.data.tables import TABLE_SUFFIXES, UnreadableTableError
from kdpipe.data.tree import Tree, stem, walk
from kdpipe.errors import InputError
from kdpipe.specs.data import Data

_KINDS = (
    "class folders, labels in file names, a label list (CSV, text, Excel or JSON Lines), Parquet files, IDX files, "
    "CIFAR batches or an .npz file"
)
_NO_LIST = re.compile(
    r"readme|to-label\.\d|licen[cs]e.*\.txt|.*submission|predictions\.|(sha|md)\d*sum|checksum", re.IGNORECASE
)
_SURELY_A_LIST = re.compile(r"label|annotation|metadata", re.IGNORECASE)
_FOLDER_OF_LISTS = re.compile(r"annotations?|labels?|lists?|meta(data)?|splits?|csvs?", re.IGNORECASE)
_VIDEO_EXTRA = 'the "video" extra of kdpipe: pip install av'
_NOT_IMAGES, _MASKS = "files that are not images", "masks"


def list_source(path: Path, data: Data, skip: frozenset[Path] = frozenset()) -> Listing:
    """Its images may all be unlabelled."""
    if not path.is_file():
        return _list_folder(path, data, skip)
    if packs.packed_format(path) and not _is_list_in_parquet(path):
        return packs.list_packs(packs.with_fellows(path), path.parent, data.splits)
    if path.suffix.lower() in (*TABLE_SUFFIXES, ".parquet"):
        return _list_table(path, data)
    advice = "Unpack it first." if path.suffix in (".zip", ".gz", ".tar") else f"kdpipe reads {_KINDS}."
    raise InputError(f"{path} is not a kind of data that kdpipe knows. {advice}")


def require_labels(listing: Listing, path: str) -> None:
    if all(entry.is_unlabeled for entry in listing.entries):
        found = "images, but no labels" if listing.entries else "no images"
        hint = ["To do without labels, give the folder as data.unlabeled, with data.classes."] * bool(listing.entries)
        raise InputError(" ".join([f"{path} holds {found}.", *listing.notes, f"kdpipe reads {_KINDS}.", *hint]))


def list_unlabeled(path: Path, skip: frozenset[Path]) -> Listing:
    tree, listing = walk(path, skip) if path.is_dir() else Tree(others=[path]), Listing("images")
    clips = [str(file) for file in tree.others if file.suffix.lower() in VIDEO_SUFFIXES]
    if not (tree.images or clips):
        raise InputError(f"data.unlabeled: {path} is not a folder with images or video clips in it.")
    listing.leave_out(_MASKS, take_masks(tree))
    listing.leave_out(_NOT_IMAGES, (str(file) for file in tree.others if file.suffix.lower() not in VIDEO_SUFFIXES))
    listing.entries = [Entry(file) for file in tree.paths]
    if not clips or find_spec("av"):
        listing.entries += [Entry(clip, format=VIDEO) for clip in clips]
    elif tree.images:
        listing.leave_out(f"video clips, which need {_VIDEO_EXTRA}", clips)
    else:
        raise InputError(f"data.unlabeled: video clips need {_VIDEO_EXTRA}.")
    return listing


def _is_list_in_parquet(path: Path) -> bool:
    return path.name.lower() == "metadata.parquet"


def _list_folder(root: Path, data: Data, skip: frozenset[Path]) -> Listing:
    tree = walk(root, skip)
    packed = [file for file in tree.others if packs.packed_format(file) and not _is_list_in_parquet(file)]
    masks = take_masks(tree)
    layout = Layout.of(tree.images, data)
    stems = set(map(stem, tree.paths)) if tree.others else set()
    sidecars = [file for file in tree.others if file.stem in stems or stem(file.stem) in stems]
    others = sorted(set(tree.others) - set(sidecars if len(sidecars) > 2 else ()))
    lists = [] if data.class_folders and not data.labels_from else _lists_among(others, root, tree, data)
    # A few pictures beside packed files illustrate them.
    if packed and not lists and len({entry.label for entry in layout.entries.values()} - {""}) < 2:
        packs.refuse_missing_shards(packed)
        listing, used = packs.list_packs(packed, root, data.splits), set(packed)
        listing.leave_out("images beside the packed files", tree.paths)
    else:
        listing, used = Labelling(layout, data).read(lists), {each.table.path for each in lists}
        if listing.kind == FOLDERS and listing.entries and not (data.labels_from or data.class_folders):
            unread = [file for file in others if file not in used and not _NO_LIST.match(file.name)]
            refuse_unread_labels(listing.entries, unread, sidecars)
            refuse_labels_in_names([] if lists else listing.entries)
        if listing.kind != LIST and data.labels_from == "list":
            raise InputError(f"data.labels_from: no list in {root} labels its images.")
    listing.leave_out(_MASKS, masks)
    listing.leave_out(_NOT_IMAGES, (str(file) for file in tree.others if file not in used))
    listing.leave_out("empty folders", (str(root / folder) for folder in tree.empty))
    return listing


def _lists_among(files: list[Path], root: Path, tree: Tree, data: Data) -> list[ImageList]:
    finder, lists = Finder(root, cache(lambda: tree.paths)), []
    for file in files if tree.images else ():
        if (file.suffix.lower() in TABLE_SUFFIXES or _is_list_in_parquet(file)) and not _NO_LIST.match(file.name):
            try:
                lists += read_lists(file, finder, data, by_chance=True)
            except UnreadableTableError:
                if (_SURELY_A_LIST.search(file.stem) or split_named(file.stem)) and not data.labels_from:
                    raise
    return lists


def _list_table(path: Path, data: Data) -> Listing:
    root = path.parent.parent if _FOLDER_OF_LISTS.fullmatch(path.parent.name) else path.parent

    @cache
    def images() -> list[str]:
        take_masks(tree := walk(root))
        return tree.paths

    if not (lists := read_lists(path, Finder(root, images), data)):
        raise InputError(f"{path} is not a label list: no row names an image.")
    listing = Labelling(Layout(LIST, {}), data.model_copy(update={"labels_from": "list"})).read(lists)
    listed = {os.path.normpath(file) for each in lists for file in each.files}
    for folder in filter(Path.is_dir, map(Path, sorted({file.rpartition(os.sep)[0] for file in listed}))):
        beside = (entry.path for entry in os.scandir(folder) if entry.name[0] != "." and entry.path not in listed)
        unlisted = (file for file in beside if file[file.rfind(".") :].lower() in SUFFIXES)
        listing.leave_out("images that no list names", sorted(unlisted))
    return listing
