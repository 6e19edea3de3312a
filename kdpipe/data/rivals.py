"""Refuses to take labels from folders or file names while a file that kdpipe cannot read seems to hold others."""

import re
from collections.abc import Sequence
from pathlib import Path

from kdpipe.data.folders import are_batches
from kdpipe.data.listing import Entry
from kdpipe.data.tables import names_image
from kdpipe.data.tree import stem
from kdpipe.errors import InputError

_TEXTS = (".json", ".jsonl", ".xml", ".yaml", ".yml", ".csv", ".tsv", ".txt")
_LABEL_WORDS = re.compile(r"label|annotation|categor|class|ground.?truth", re.IGNORECASE)
_MOST_FILES, _MOST_BYTES, _ENOUGH_NAMES = 20, 5_000_000, 100


def refuse_unread_labels(entries: Sequence[Entry], unread: list[Path], sidecars: list[Path]) -> None:
    """`sidecars` are named after the images, as 7.txt is after 7.jpg."""
    classes = {entry.label for entry in entries} - {""}
    suspects = [file for file in unread if file.suffix.lower() in _TEXTS][:_MOST_FILES]
    if are_batches(classes):  # the folders say so little that any sign of labels outweighs them
        named = [file for file in unread if _LABEL_WORDS.search(file.stem)][:_MOST_FILES]
        signs = [file for file in named if not classes <= _values(_text(file))]
        signs += [file for file in suspects if len(_mentioned(_text(file))) >= min(_ENOUGH_NAMES, len(entries) / 2)]
        rival = next(iter(signs), sidecars[0] if 2 * len(sidecars) > len(entries) else None)
    else:
        rival = next((file for file in suspects if _labels_otherwise(_text(file), entries, classes)), None)
    if rival:
        raise InputError(
            f"{rival} seems to hold labels, but it is empty, names other images or has a form that kdpipe cannot read. "
            "Save them as a CSV file with the columns image and label or, if the folders are the classes, set "
            'data.labels_from to "folders".'
        )


def _labels_otherwise(text: str, entries: Sequence[Entry], classes: set[str]) -> bool:
    """Whether it speaks of labels and of many of the images, and lacks the name of some class."""
    mentioned = _mentioned(text) if _LABEL_WORDS.search(text) else set()
    count = sum(stem(entry.path) in mentioned for entry in entries) if mentioned else 0
    return count >= min(_ENOUGH_NAMES, len(entries) / 2) and not classes <= _values(text)


def _text(file: Path) -> str:
    """Good enough to find names in, whatever the encoding."""
    with file.open("rb") as opened:
        return opened.read(_MOST_BYTES).replace(b"\0", b"").decode(errors="replace")


def _mentioned(text: str) -> set[str]:
    """The stems of the images that it names."""
    return {stem(word) for word in re.split(r"[\\/\"'<>,;\s]+", text) if names_image(word)}


def _values(text: str) -> set[str]:
    return {value.strip() for value in re.split(r"[\"'<>,;:\n]", text)}
