"""What a source holds, found without decoding anything."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kdpipe.errors import InputError

SPLITS = ("train", "val", "test")
UNLABELED, IGNORED = "unlabeled", "ignore"
"""What a name may stand for in the place of a split."""
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"}
)
VIDEO = "video"
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv", ".3gp"}
    | {".ogv", ".h264", ".h265", ".mjpeg", ".mjpg"}
)
USUAL_WHITES = (1, 255, 65535)
WHOLE_SPLIT = "whole split"
"""The role of a Parquet file that the spec gives as data.val or data.test."""
SplitNames = Mapping[str, str]
"""The spec's `data.splits`."""

_SPLIT_WORDS = {
    "train": "train training trn trainval",
    "val": "val valid validation validate dev eval evaluation",
    "test": "test testing t10k",
    UNLABELED: "unlabeled unlabelled notlabeled notlabelled unannotated unsorted unsupervised nolabel nolabels tolabel "
    "tosort pred predict inference",
}
_SPLIT_OF_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}
_SPLIT_ENDINGS = "set|data|dataset|images|imgs|photos|pool|split|labels|list"
_SPLIT_NAME = re.compile(rf"(?:seg)?({'|'.join(_SPLIT_OF_WORD)})(?:{_SPLIT_ENDINGS})?\d*")


class Entry(NamedTuple):
    """One image file or, where `format` says otherwise, a file packed with many."""

    path: str
    label: str = ""
    """Empty for an unlabelled image. For a packed file, its role, if it has a special one."""
    split: str = ""
    group: str = ""
    """Tab-separated, if several columns name groups."""
    format: str = "image"

    @property
    def is_unlabeled(self) -> bool:
        return self.format in ("image", VIDEO) and not self.label


@dataclass
class Listing:
    kind: str
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The files and rows that are not used, by what they are."""

    def leave_out(self, reason: str, names: Iterable[str]) -> None:
        if names := list(names):
            self.left_out[reason] += names

    def take_remarks(self, other: "Listing") -> None:
        self.notes += other.notes
        for reason, names in other.left_out.items():
            self.leave_out(reason, names)


def split_named(name: str, names: SplitNames | None = None) -> str:
    """The split that a folder, file or cell of this name stands for: one of SPLITS, UNLABELED, IGNORED or ""."""
    plain = name.strip().lower()
    if stated := next((split for key, split in (names or {}).items() if key.lower() == plain), ""):
        return stated
    match = _SPLIT_NAME.fullmatch(re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", plain)))
    return _SPLIT_OF_WORD[match[1]] if match else ""


def split_within(path: str, names: SplitNames | None = None) -> str:
    """The split that the last telling word of a file's path names, as in data/train-00000.parquet."""
    words = [word for part in re.split(r"[./\\]", path) for word in (part.partition("-")[0], *re.split("[-_ ]", part))]
    stated = (split_named(word, names) for word in words if word.lower() in map(str.lower, names or ()))
    found = [split for split in map(split_named, words) if split]
    if re.search(r"train(?:ing)?[-_ ](?:and[-_ ])?(val|test)[^/\\]*\Z", path, re.IGNORECASE):  # it holds both
        found = ["" if "test" in found else "train"]
    return next(stated, "") or "".join(found[-1:])


def unknown_split(where: str, name: str) -> InputError:
    return InputError(
        f'{where}: it is not clear which split "{name}" is. Say so in data.splits, as in {{"{name}": "test"}}. '
        'The choices are "train", "val", "test", "unlabeled" and "ignore".'
    )


def is_usual(pixel_range: Sequence[float] | None) -> bool:
    return not pixel_range or (pixel_range[0] == 0 and pixel_range[1] in USUAL_WHITES)


def short_name(path: str, root: str) -> str:
    """A file's name within its source, which stays true when the project moves."""
    return path[len(root) + 1 :] if path.startswith(root + os.sep) else Path(path).name


def standing_for(split: str, held: set[str], source: str) -> set[str]:
    """Which of the splits that a source holds are meant when it is given as that one."""
    if len(held) > 1 and split not in held:
        raise InputError(f"{source} has several splits, and none is {split}. Name the folder or file of one.")
    return held if len(held) < 2 else {split}
