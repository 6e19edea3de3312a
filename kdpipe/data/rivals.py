"""Refuses to take labels from folders while the images' names, or a file that kdpipe cannot read, hold others."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kdpipe.data.file_names import labels_in_names
from kdpipe.data.folders import are_batches
from kdpipe.data.labels import spelling_key
from kdpipe.data.listing import Entry
from kdpipe.data.tables import names_image
from kdpipe.data.tree import stem
from kdpipe.errors import InputError, some

_TEXTS = (".json", ".jsonl", ".xml", ".yaml", ".yml", ".csv", ".tsv", ".txt")
_LABEL_WORDS = re.compile(r"label|annotation|categor|class|ground.?truth", re.IGNORECASE)
_NO_CLASS = re.compile(
    r"\d|(?<![a-z])(left|right|front|back|top|bottom|side|aug|orig|flip|rot|crop|mirror|zoom|nois|blur|cam|google|bing)",
    re.IGNORECASE,
)
"""Words for a view, a variant or a source."""
_NAME_SAMPLE = 1000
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


def refuse_labels_in_names(entries: Sequence[Entry]) -> None:
    """As in anna/cat.1.jpg and ben/cat.2.jpg, where the same words recur in the names of several folders."""
    sample = [entry for entry in entries[:: len(entries) // _NAME_SAMPLE + 1] if entry.label]
    named, folders = labels_in_names([entry.path for entry in sample]), defaultdict(set)
    for entry in sample:
        if (word := named.get(entry.path)) and not _NO_CLASS.search(word):
            folders[word].add(spelling_key(entry.label))
    shared = {word for word in folders if len(folders[word]) > 1}
    if len(shared) > 1 and 2 * sum(word in shared for word in named.values()) > len(sample):
        raise InputError(
            f"The images lie in class folders, and their names group them otherwise ({some(sorted(shared), 4)}). "
            'Set data.labels_from to "folders" or "file_names".'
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
