"""What a source holds, found without decoding anything."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kdpipe.errors import InputError

SPLITS = ("train", "val", "test")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"}
)
_SPLIT_WORDS = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval"),
    "test": ("test", "testing", "t10k"),
}
_SPLIT_NAME = re.compile(r"(?:seg_)?([a-z0-9]+?)[-_ ]?(?:set|data|images|imgs|split|labels|list)?")


class Entry(NamedTuple):
    """One image file or, where `format` says otherwise, a file packed with many."""

    path: str
    label: str = ""
    split: str = ""
    group: str = ""
    format: str = "image"


@dataclass
class Listing:
    kind: str
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)


def split_named(name: str) -> str:
    """The split that a folder, file or cell of this name stands for, or ""."""
    match = _SPLIT_NAME.fullmatch(name.strip().lower())
    return next((split for split, words in _SPLIT_WORDS.items() if match and match[1] in words), "")


def short_name(path: str, root: str) -> str:
    """A file's name within its source, which stays true when the project moves."""
    return path[len(root) + 1 :] if path.startswith(root + os.sep) else Path(path).name


def clean_label(name: str) -> str:
    """One spelling for a name however the system stored its accents, and fit for one line of text."""
    text = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]", " ", text).strip()


def class_order(names: set[str]) -> list[str]:
    """Numbers in numeric order; anything else as torchvision's ImageFolder sorts it."""
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def standing_for(split: str, held: set[str], source: str) -> set[str]:
    """Which of the splits that a source holds are meant when it is given as that one."""
    if len(held) > 1 and split not in held:
        raise InputError(f"{source} has several splits, and none is {split}. Name the folder or file of one.")
    return held if len(held) < 2 else {split}
