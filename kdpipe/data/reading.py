"""Turns a listed source into images that can be opened, with one spelling for each class."""

import struct
import zipfile
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from kdpipe import limits
from kdpipe.data import arrays, notes, video
from kdpipe.data.items import Item, file_item
from kdpipe.data.labels import spellings
from kdpipe.data.listing import IGNORED, UNLABELED, VIDEO, WHOLE_SPLIT, Entry, short_name, standing_for
from kdpipe.errors import InputError, some
from kdpipe.facts.data import Source
from kdpipe.specs.data import Data

_ENOUGH_CLIPS = 10
_DAMAGE = (ValueError, TypeError, OSError, EOFError, IndexError, struct.error, zlib.error, zipfile.BadZipFile)


@dataclass(frozen=True)
class Contents:
    items: list[Item]
    """In the listing's order."""
    unlabeled: list[str]
    """The names of packed images that have no label, where labelled ones are asked for."""
    remarks: list[str]


def read_source(source: Source) -> Contents:
    remarks: list[str] = []
    items = [replace(item, name=short_name(item.name, source.root)) for item in _items(source, remarks)]
    if ignored := [item.name for item in items if item.split == IGNORED]:
        remarks.append(notes.left_out("rows of other splits", ignored))
    items = [item for item in items if item.split != IGNORED]
    unlabeled = [replace(item, label="", split="") for item in items if not item.label or item.split == UNLABELED]
    if source.keep == "unlabeled":
        return Contents(unlabeled, [], [])
    items = [item for item in items if item.label and item.split != UNLABELED]
    if source.keep == "test":
        items = [replace(item, split="test") for item in items if item.split in ("", "test")]
    names = spellings(item.label for item in items)
    if merged := [f'{_shown(label)} as "{name}"' for label, name in sorted(names.items()) if label != name]:
        remarks.append(f"Letter case, spacing and invisible characters make no class. Read {some(merged)}.")
        items = [replace(item, label=names[item.label]) for item in items]
    if source.keep == "all":
        return Contents(items + unlabeled, [], list(dict.fromkeys(remarks)))
    return Contents(items, [item.name for item in unlabeled], list(dict.fromkeys(remarks)))


def _shown(label: str) -> str:
    return '"' + "".join(letter if letter.isprintable() else f"<U+{ord(letter):04X}>" for letter in label) + '"'


def _items(source: Source, remarks: list[str]) -> list[Item]:
    entries = [Entry(*row[1:]) for row in source.rows]
    items: list[Item] = []
    given: dict[str, list[Item]] = defaultdict(list)
    # A few clips may each show one class, which holding a whole clip out would keep from the student.
    clips = len(list(Path(source.frames).glob("*.zip"))) if source.frames else 0
    if in_stretches := source.keep == "all" and 0 < clips < _ENOUGH_CLIPS:
        remarks.append(
            f"With under {_ENOUGH_CLIPS} clips, stretches of them are held out, so agreement may be too high."
        )
    for entry, (digest, *_) in zip(entries, source.rows, strict=True):
        try:
            if entry.format == "image":
                items.append(file_item(entry, digest))
            elif entry.format == VIDEO:
                items += video.frames_of(entry.path, digest, Path(source.frames), in_stretches)
            elif entry.format == "npz":
                items += arrays.read_npz(entry, source.keep == "test")
            elif entry.format == "parquet":
                from kdpipe.data.parquet import read_parquet

                found = read_parquet(
                    entry, Data(columns=source.columns, splits=source.splits, multi_label=source.multi_label), remarks
                )
                (given[entry.split] if entry.label == WHOLE_SPLIT else items).extend(found)
            elif not entry.label:
                items += (arrays.read_idx if entry.format == "idx" else arrays.read_cifar)(entry, entries)
        except _DAMAGE as e:
            cause = "it holds Python objects; save plain arrays" if "allow_pickle" in str(e) else e
            raise InputError(f"Cannot read {entry.path} as {entry.format}: {cause}.") from None
        limits.refuse_over(len(items), limits.IMAGES, "images")
    for split, found in given.items():
        meant = standing_for(split, {item.split for item in found}, f"data.{split}")
        items += [replace(item, split=split if item.split in meant else IGNORED) for item in found]
    return items
