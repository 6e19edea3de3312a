"""Refuses to take labels from folders or file names while a file that kdpipe cannot read seems to hold others."""

import re
from collections.abc import Sequence
from pathlib import Path

from kdpipe.data.folders import are_batches
from kdpipe.data.listing import Entry
from kdpipe.data.tree import stem
from kdpipe.errors import InputError

_TEXTS = (".json", ".jsonl", ".xml", ".yaml", ".yml", ".csv", ".tsv", ".txt")
_LABEL_WORDS = re.compile(r"label|annotation|categor|class|ground.?truth", re.IGNORECASE)
_MOST_FILES, _MOST_BYTES, _ENOUGH_NAMES = 20, 5_000_000, 100


def refuse_unread_labels(entries: Sequence[Entry], unread: list[Path], sidecars: list[Path]) -> None:
    """`sidecars` are named after the images, as 7.txt is after 7.jpg."""
    classes = {entry.label for entry in entries} - {""}
    suspects = [file for file in unread if file.suffix.lower() in _TEXTS][:_MOST_FILES]
    rival = next((file for file in suspects if _labels_otherwise(file, entries, classes)), None)
    if are_batches(classes):  # the folders say so little that any sign of labels outweighs them
        named = (file for file in unread if _LABEL_WORDS.search(file.stem))
        rival = rival or next(named, sidecars[0] if 2 * len(sidecars) > len(entries) else None)
    if rival:
        raise InputError(
            f"{rival} seems to hold labels, but it is empty or in a form that kdpipe cannot read. Save them as a "
            "CSV file with the columns image and label or, if the folders are the classes, set data.labels_from to "
            '"folders".'
        )


def _labels_otherwise(file: Path, entries: Sequence[Entry], classes: set[str]) -> bool:
    """Whether it speaks of labels and of many of the images, and lacks the name of some class."""
    with file.open("rb") as opened:
        text = opened.read(_MOST_BYTES).decode(errors="replace")
    mentioned = set(re.findall(r"([^\\/\"'<>,;\s]{1,255})\.[A-Za-z]{3,4}\b", text)) if _LABEL_WORDS.search(text) else ()
    count = sum(stem(entry.path) in mentioned for entry in entries) if mentioned else 0
    values = set(re.split(r"\s*[\"'<>,;:\n]\s*", text)) if count else set()
    return count >= min(_ENOUGH_NAMES, len(entries) / 2) and not classes <= values
