"""Reads labels from file names, as in cat.12.jpg, Abyssinian_100.jpg and 0007_dog.png."""

import re
from collections import Counter
from collections.abc import Sequence

from kdpipe.data.labels import clean_label, spelling_key
from kdpipe.data.listing import split_named
from kdpipe.data.tree import stem

_COUNTER = r"[-_. ()\d]*\d[-_. ()\d]*"
_EXPORT_TAIL = re.compile(r"(?:_[a-z]{3,4})?\.rf\.[0-9a-f]+\Z|(?: - copy| copy)\Z", re.IGNORECASE)
_FORMS = (
    re.compile(r"(.*[^\W_])[-_. ]+\(?\d+\)?(?: ?\(\d+\))?"),  # keeps a class's own digits: grade2_017
    re.compile(rf"(\D*[^\W\d_]){_COUNTER}"),
    re.compile(rf"(?:[a-z]{{0,5}}{_COUNTER})(\D+)", re.IGNORECASE),
    re.compile(r"([^\W\d_]+(?:[-_ ][^\W\d_]+)*)[-_.](?=.*\d).*"),
)
_CAMERAS = re.compile(
    r"(?:img|image|imag|dsc[a-z]?|dcim|dji|pxl|gopr|mvimg|pano|vid|pic|pict|picture|photo|frame|scan|snap|snapshot|shot"
    r"|capture|file|sample|screen ?shot|whatsapp image|download|untitled|images|copy|[a-z])(?:[-_ .\d].*)?"
)
_LEAST_SHARE, _LEAST_IMAGES_A_CLASS = 0.9, 3


def labels_in_names(paths: Sequence[str]) -> dict[str, str]:
    """By path, if nearly all of the names begin or end with one of a few words. Otherwise nothing."""
    stems = [_EXPORT_TAIL.sub("", stem(path)) for path in paths]
    for form in _FORMS:
        found = {path: match[1] for path, name in zip(paths, stems, strict=True) if (match := form.fullmatch(name))}
        counts = Counter(found.values())
        words = {word: clean_label(word) for word in counts if not _is_no_label(spelling_key(word))}
        named = sum(counts[word] for word in words)
        # One class with a second counter, as in cat_1_001 and cat_2_001, is not several classes.
        counters = sum(bool(re.search(r"[-_. ]\d+\Z", word)) for word in words) == len(words) and form is _FORMS[0]
        several_stems = len({re.sub(r"[-_. \d]+\Z", "", word) for word in words}) > 1
        enough = named >= _LEAST_SHARE * len(paths) and 2 <= len(words) <= named / _LEAST_IMAGES_A_CLASS
        if enough and not (counters and several_stems):
            return {path: words[word] for path, word in found.items() if word in words}
    return {}


def label_among(path: str, classes: dict[str, str]) -> str:
    """The class that a file's name gives, if any. `classes` are by their spelling key."""
    words = (match[1] for form in _FORMS if (match := form.fullmatch(stem(path))))
    return next((classes[key] for key in map(spelling_key, words) if key in classes), "")


def origin(path: str) -> str:
    """The photo that an augmented export's file was made from, if its name tells, as in p7_jpg.rf.0f3a.jpg."""
    return stem(path).rpartition(".rf.")[0] if ".rf." in path else ""


def _is_no_label(word: str) -> bool:
    return bool(_CAMERAS.fullmatch(word) or re.fullmatch(r"[-_. \d]{4,}|[0-9a-f-]{16,}", word) or split_named(word))
