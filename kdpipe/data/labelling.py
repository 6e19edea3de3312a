"""Gives each image of a folder its label, split and group, from its folders, its name and any lists."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from kdpipe.data import file_names
from kdpipe.data.columns import same_partition
from kdpipe.data.folders import are_batches, are_serial, class_folders, split_folders
from kdpipe.data.labels import SEVERAL_LABELS, clean_label, spelling_key
from kdpipe.data.listing import IGNORED, SPLITS, UNLABELED, Entry, Listing, split_named
from kdpipe.data.lists import ImageList
from kdpipe.data.tree import Images
from kdpipe.errors import InputError, some
from kdpipe.specs.data import Data

FOLDERS, NAMES, LIST = "class folders", "labels in file names", "label list"
_PRECEDENCE = ("", UNLABELED, *SPLITS, IGNORED)
"""An image that lists put in two splits goes to the later, as a copy would."""
_CHOOSE = 'Set data.labels_from to "list" or "folders".'
_NUMBERED_LIST = re.compile(r"(sheet|list|split)[-_ ]?\d*", re.IGNORECASE)
_LAYOUTS = ("folders", "file_names")
_MOST_CONFLICTS = 0.05
_MOST_VARIANTS = 50  # more of one name are different photos that were all called image.jpg


@dataclass
class Layout:
    """What the paths alone say."""

    kind: str
    entries: dict[str, Entry]
    """By normalised path."""
    problem: InputError | None = None
    """Why the folders give no classes. It matters only if no list gives any."""

    @classmethod
    def of(cls, images: Images, data: Data) -> "Layout":
        try:
            entries, problem = class_folders(images, data.class_folders, data.splits), None
        except InputError as error:
            entries, problem = split_folders(images, data.splits), error
        kind, classes = FOLDERS, {entry.label for entry in entries} - {""}
        undecided = not (data.labels_from or data.class_folders or problem)
        if data.labels_from == "file_names" or (undecided and (len(classes) < 2 or are_batches(classes))):
            training = [entry.path for entry in entries if entry.split in ("", "train")]
            if named := file_names.labels_in_names(training or [entry.path for entry in entries]):
                kind, problem, entries = NAMES, None, [e._replace(label=named.get(e.path, "")) for e in entries]
            elif data.labels_from:
                raise InputError(
                    "data.labels_from: the files are not named for classes, as cat.12.jpg or dog_7.png are."
                )
        return cls(kind, {os.path.normpath(entry.path): entry for entry in _held_out_by_name(entries)}, problem)

    def labels(self, files: list[str]) -> list[str]:
        found = (self.entries.get(os.path.normpath(file)) for file in files)
        return [entry.label if entry else "" for entry in found]


def _held_out_by_name(entries: list[Entry]) -> list[Entry]:
    """Labels the loose images of a validation or test folder, if they are named for the training classes."""
    classes = {spelling_key(entry.label): entry.label for entry in entries if entry.label}
    named: dict[str, str] = {}
    for split in SPLITS[1:]:
        loose = [entry.path for entry in entries if entry.split == split and not entry.label]
        found = {path: label for path in loose if (label := file_names.label_among(path, classes))}
        named |= found if len(found) >= 0.9 * len(loose) else {}
    return [entry._replace(label=named[entry.path]) if entry.path in named else entry for entry in entries]


def _with_origins(entries: list[Entry]) -> list[Entry]:
    """The variants that an export made of one photo form a group, however much they were sheared or cropped."""
    origins = [f"{entry.label}/{name}" if (name := file_names.origin(entry.path)) else "" for entry in entries]
    counts = Counter(filter(None, origins))
    return [
        entry._replace(group=f"{entry.group}\tvariants of {origin}".strip())
        if 0 < counts[origin] <= _MOST_VARIANTS
        else entry
        for entry, origin in zip(entries, origins, strict=True)
    ]


def _classes_of_bare_lists(lists: list[ImageList]) -> list[str]:
    """Lists or sheets such as cat.txt and dog.txt each hold a class, if they share out the images."""
    names = [clean_label(each.table.sheet or each.table.path.stem) for each in lists]
    if len(set(names)) < 2 or are_batches(set(names)) or any(map(_NUMBERED_LIST.fullmatch, names)):
        return []
    if any(each.split or each.roles.columns[1:] for each in lists):
        return []
    files = [file for each in lists for file in set(each.files)]
    return names if len(files) - len(set(files)) < _MOST_CONFLICTS * min(len(each.files) for each in lists) else []


class Labelling:
    """Weighs lists against the layout. Where both name real classes and they differ, the user must choose."""

    def __init__(self, layout: Layout, data: Data) -> None:
        self.layout, self.data, self.listing = layout, data, Listing(layout.kind)
        self._classes = {entry.label for entry in layout.entries.values()} - {""}
        self._has_classes = len(self._classes) > 1 and not are_batches(self._classes)
        self._overruled = data.labels_from == "list"
        self._renamed: dict[str, str] = {}
        self._listed: dict[str, Entry] = {}
        self._labels: dict[str, dict[str, str]] = defaultdict(dict)
        """For each image, its labels in the lists, each with the list that first gave it."""
        self._vocabulary: set[str] = set()
        self._moved: set[str] = set()
        self._stated: set[str] = set()
        """The images whose label a header or the spec points to."""
        self._remarks: dict[str, list[str]] = defaultdict(list)
        """Notes with a place for the lists that they hold for."""

    def read(self, lists: list[ImageList]) -> Listing:
        if len(lists) == 1 and lists[0].is_split_guessed:
            lists = [replace(lists[0], split="")]
        stated = [(each, self._stated_labels(each)) for each in lists]
        if not (self._has_classes or self.data.labels_from in _LAYOUTS) and (names := _classes_of_bare_lists(lists)):
            stated = [(each, [name] * len(each.files)) for each, name in zip(lists, names, strict=True)]
        # The surest lists come first, and show what the others' labels must look like.
        stated.sort(key=lambda pair: (pair[1] is None, pair[0].split != "train", not pair[0].split))
        for each, labels in stated:
            self._add(
                each, self._unstated_labels(each, len(lists) == 1) if labels is None else self._weighed(each, labels)
            )
        self.listing.notes += [note.replace("\0", some(files, 3)) for note, files in self._remarks.items()]
        if 2 * len(self._moved) > len(self._listed):
            if self._labels:
                shown = some(dict.fromkeys(each.table.path.name for each in lists))
                raise InputError(f"The lists split the images in several ways ({shown}). Name the one to use.")
            listing = Labelling(self.layout, self.data).read([])
            listing.leave_out("lists that split the images in several ways", (each.table.name for each in lists))
            return listing
        if self.layout.problem and not self._labels:
            raise self.layout.problem
        self._refuse_several_rows()
        named = {split_named(each.table.sheet or each.table.path.stem, self.data.splits) for each in lists}
        self._settle(lists_training="train" in named and bool(self._labels or named & {"val", "test"}))
        if self.data.columns.group is not False:
            self.listing.entries = _with_origins(self.listing.entries)
        return self.listing

    def _are_classes(self, folders: set[str]) -> bool:
        """Whether the folders that a list's images lie in may be classes."""
        return self.layout.kind == FOLDERS and self._has_classes and not (self._overruled or are_batches(folders))

    def _stated_labels(self, each: ImageList) -> list[str] | None:
        if self.data.labels_from in _LAYOUTS:
            return [""] * len(each.files)
        try:
            return each.roles.stated_labels()
        except InputError as error:
            folders = set(self.layout.labels(each.files)) - {""}
            hint = '\nTo use the class folders in its place, set data.labels_from to "folders".'
            raise InputError(f"{error}{hint * (self._are_classes(folders) and len(folders) > 1)}") from None

    def _unstated_labels(self, each: ImageList, is_alone: bool) -> list[str]:
        """For each row of a list whose header does not say where the labels are; nothing if it adds none."""
        roles, placed = each.roles, self.layout.labels(each.files)
        folders = set(placed) - {""}
        are_classes = self._are_classes(folders)
        if are_classes or (folders and self.layout.kind == NAMES):
            if agreeing := [c for c in roles.free if any(c.labels) and same_partition(c.labels, placed)]:
                roles.used += agreeing
                return []
            if are_classes:
                rivals = [c for c in roles.label_candidates if 2 <= len(c.values) <= len(placed) / 2]
                rivals = [c for c in rivals if not all(a in b.split() for a, b in zip(placed, c.cells, strict=True))]
                if rivals and len(folders) > 1:
                    raise self._disagreement(each, f"in {rivals[0]}")
                return []
        known = self._vocabulary or set(map(spelling_key, self._classes if self._has_classes and not folders else ()))
        if known:  # of a test list's columns, only one that names the known classes is a label
            alike = [c for c in roles.free if 2 * sum(spelling_key(v) in known for v in c.labels) > len(placed)]
            if len(alike) == 1:
                return roles.labels_of(alike[0])
            is_beside_labels = not self._stated.isdisjoint(map(os.path.normpath, each.files))
            if not alike and (is_beside_labels or each.split in ("test", UNLABELED)):
                return []
        labels = roles.only_labels()
        if is_alone and not (any(labels) or self._has_classes or each.split in ("test", UNLABELED)):
            labels = roles.last_resort_labels()
        self._overruled |= any(labels) and (bool(folders) or not self._has_classes)
        return labels if any(labels) else []

    def _weighed(self, each: ImageList, stated: list[str]) -> list[str]:
        """For each row of a list that states labels: those that stand against the layout's."""
        placed = self.layout.labels(each.files)
        are_classes = self._are_classes(set(placed) - {""})
        self._stated |= {os.path.normpath(file) for file, label in zip(each.files, stated, strict=True) if label}
        pairs = {(a, b) for a, b in zip(placed, stated, strict=True) if a and b}
        folders = {folder for folder, _ in pairs}
        keys = set(map(spelling_key, folders))
        clashes = [(a, b) for a, b in pairs if spelling_key(a) != spelling_key(b) in keys and not b.isdigit()]
        numbers_names = self.layout.kind == NAMES and not self._overruled and all(b.isdigit() for _, b in pairs)
        if (are_classes or numbers_names) and pairs and same_partition(placed, stated) and not clashes:
            # A list that divides the images further is the fuller account, so its names are used.
            if are_classes and (each.roles.group_columns or each.split or any(each.splits)):
                self._renamed |= dict(pairs)
            return [self._renamed.get(a, "") if a else b for a, b in zip(placed, stated, strict=True)]
        chosen = each.roles.asked_label or each.table.path.stem == "metadata"  # Hugging Face's rule
        namesakes = sum(spelling_key(a) == spelling_key(b) for a, b in pairs)
        if are_classes and pairs and not (chosen or (are_serial(folders) and 2 * namesakes <= len(folders))):
            folder, label = min(
                clashes or pairs, key=lambda pair: (spelling_key(pair[0]) == spelling_key(pair[1]), pair)
            )
            raise self._disagreement(each, f'an image in "{folder}" is "{label}" there')
        self._overruled |= bool(pairs) or (any(stated) and not self._has_classes)
        return stated

    @staticmethod
    def _disagreement(each: ImageList, example: str) -> InputError:
        return InputError(
            f"There are class folders, and {each.table.name} groups the same images otherwise ({example}). {_CHOOSE}"
        )

    def _add(self, each: ImageList, labels: list[str]) -> None:
        name, repeated = each.table.name, []
        self._vocabulary |= set(map(spelling_key, set(labels) - {""}))
        seen, groups = set(), each.roles.groups()
        for row, file in enumerate(each.files):
            key, label = os.path.normpath(file), labels[row] if labels else ""
            before = self._listed.get(key, Entry(file))
            split = each.splits[row] or each.split
            if len({before.split, split} - {""}) > 1:
                self._moved.add(key)
            split = max(before.split, split, key=_PRECEDENCE.index)
            self._listed[key] = Entry(file, "", split, "\t".join(sorted({before.group, groups[row]} - {""})))
            if (key, label) in seen:
                repeated.append(f"{name}, line {each.lines[row]}")
            elif label and spelling_key(label) not in map(spelling_key, self._labels[key]):
                self._labels[key][label] = name
            seen.add((key, label))
        self.listing.leave_out("rows that repeat another", repeated)
        self.listing.leave_out("rows that name no image", (f"{name}, line {line}" for line in each.imageless))
        if grouping := " or ".join(map(str, each.roles.group_columns)):
            self._remarks[f"Images with the same {grouping} in \0 stay in one split."].append(each.table.path.name)
        if ignored := some(map(str, each.roles.ignored), 20):
            self._remarks[f"These columns of \0 are ignored: {ignored}."].append(each.table.path.name)

    def _refuse_several_rows(self) -> None:
        several = {key: labels for key, labels in self._labels.items() if len(labels) > 1}
        for key, labels in several.items():
            shown = f"{Path(key).name} is {' and '.join(labels)}"
            if len(lists := list(dict.fromkeys(labels.values()))) > 1:
                raise InputError(
                    f"{lists[0]} and {lists[1]} give other labels: {shown}. Name the one to use as data.path."
                )
            if len(several) > _MOST_CONFLICTS * len(self._labels):
                raise InputError(f"{lists[0]} gives {len(several)} images several labels: {shown}. {SEVERAL_LABELS}.")

    def _settle(self, lists_training: bool) -> None:
        """With `lists_training`, one list names the training images, so an image without a split is none of them."""
        listing, layout = self.listing, self.layout.entries
        if self._labels and (self._overruled or self._renamed or len(self._classes) < 2):
            listing.kind = LIST
        if self._overruled and self.layout.kind == FOLDERS and len(self._classes) > 1:
            listing.notes.append(
                f"The labels are the list's. These folders are no classes: {some(sorted(self._classes))}."
            )
        unlabelled, are_unlisted = [], not self._listed
        for key in layout | self._listed:
            placed, listed = layout.get(key), self._listed.get(key)
            if are_unlisted and placed and placed.label and placed.split not in (UNLABELED, IGNORED):
                listing.entries.append(placed)
                continue
            entry = placed or self._listed[key]
            if listed:
                entry = entry._replace(split=listed.split or entry.split, group=listed.group)
            stands = (
                listing.kind != LIST or self._renamed or (not listed and spelling_key(entry.label) in self._vocabulary)
            )
            placed_label = self._renamed.get(entry.label, entry.label) if stands and entry.split != UNLABELED else ""
            labels = list(self._labels.get(key) or filter(None, [placed_label]))
            is_needed = labels and listing.kind == LIST  # if it is missing, it is reported as unreadable
            if entry.split == IGNORED:
                listing.leave_out("images that data.splits ignores", [entry.path])
            elif not (placed or is_needed or os.path.isfile(entry.path)):  # noqa: PTH113
                listing.leave_out("listed images that do not exist", [entry.path])
            elif labels and lists_training and not entry.split:
                listing.leave_out("images that the lists put in no split", [entry.path])
            elif labels:
                split = "" if entry.split == UNLABELED else entry.split
                listing.entries += [entry._replace(label=label, split=split) for label in labels]
            else:
                unlabelled.append((entry._replace(label=""), bool(listed)))
        labelled_splits = {entry.split for entry in listing.entries} | {"", "train"} if listing.entries else set()
        stray = {LIST: "images that no list names", FOLDERS: "images that lie in no class folder"}
        for entry, is_listed in unlabelled:
            if is_listed or entry.split not in labelled_splits:
                listing.entries.append(entry)
            else:
                listing.leave_out(stray.get(listing.kind, "images whose names give no label"), [entry.path])
