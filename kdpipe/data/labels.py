"""Which texts are classes: not a missing value, not a second spelling, and not several labels at once."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

from kdpipe.data.listing import UNLABELED, split_named
from kdpipe.errors import InputError

_MISSING = re.compile(
    r"|#(\w/\w|nv|[¡¿]?[\w/]+[!?])|n/a|nan|<na>|null|\\n", re.IGNORECASE
)  # Excel's errors, in any language
_MISSING_OR_A_CODE = {"NA", "-", "--", "?"}
_ENUMERATION = re.compile(r"\A\[|[^\W\d_],[^\W\d_]")  # prose has a space after a comma
_JOINERS = "\u200c\u200d"  # invisible, but part of Persian words and of emoji
_SAME_LETTERS = {0xFE0F: None} | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # emoji style, full width
_LEAST_LETTERS_IN_BOTH_CASES = 5
SEVERAL_LABELS = "kdpipe takes one label an image, and cannot yet learn several (multi-label data)"


def clean_label(name: str) -> str:
    """One spelling for a name however the system stored its accents, and fit for one line of text."""
    text = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]", " ", text).strip()


def cell_label(cell: str) -> str:
    """Spreadsheets and data frames write the class 3 as 3.0 or 3.00E+00, and a list of one tag in brackets."""
    label = re.sub(r"""\A\[\s*(['"]?)([^'",]*)\1\s*\]\Z""", r"\2", clean_label(cell))
    label = re.sub(r"\A'(?=[=+@-])", "", label)  # which keeps a spreadsheet from running it
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"\A(-?\d+)[.,]00?\Z", r"\1", label)


def _visible(name: str, kept: str = "") -> str:
    letters = (letter for letter in name if letter in kept or unicodedata.category(letter) != "Cf")
    return " ".join("".join(letters).split())


@lru_cache(maxsize=1 << 16)
def spelling_key(name: str) -> str:
    """The same for names that differ only by letter case, spacing or invisible characters."""
    return _visible(name).translate(_SAME_LETTERS).lower()


def positions_among(known: list[str], names: Iterable[str]) -> list[int]:
    """Where each name stands in `known`, or -1.

    Spelt exactly so if it can be, since an alphabet's capitals are classes of their own. Failing that, it may be one
    of the synonyms in "tabby, tabby cat", if no other class has that one too.
    """
    numbers = {spell(name): number for spell in (spelling_key, str) for number, name in enumerate(known)}
    synonyms = defaultdict(set)
    for number, name in enumerate(known):
        for synonym in (name, *name.split(", ")):
            synonyms[spelling_key(synonym.replace("_", " "))].add(number)
    loose = {synonym: min(found) for synonym, found in synonyms.items() if len(found) == 1}
    return [
        numbers.get(name, numbers.get(spelling_key(name), loose.get(spelling_key(name.replace("_", " ")), -1)))
        for name in names
    ]


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(spelling_key(cell)))


def non_labels(cells: Collection[str]) -> set[str]:
    """Those of a column's distinct values that mean "no label"."""
    missing = {cell for cell in cells if is_missing(cell) or split_named(cell) == UNLABELED}
    others = set(cells) - missing - _MISSING_OR_A_CODE
    # Among other short codes, NA may be North America and - a minus sign.
    if not (all(len(cell) <= 2 for cell in others) and any(not re.fullmatch(r"-?\d+|[A-Za-z]", c) for c in others)):
        missing |= _MISSING_OR_A_CODE
    if others not in ({"-1", "1"}, {"-1", "0", "1"}) and not any(re.fullmatch(r"-[2-9]", cell) for cell in others):
        missing.add("-1")
    return missing


def spellings(labels: Iterable[str]) -> dict[str, str]:
    """For each label, its class's name: the commonest of its spellings."""
    counts, variants = Counter(labels), defaultdict(list)
    for label in counts:
        variants[spelling_key(label)].append(label)
    letters = [key for key, found in variants.items() if len(key) == 1 and len(found) > 1]
    if len(letters) >= _LEAST_LETTERS_IN_BOTH_CASES:  # an alphabet, whose capitals are classes of their own
        for label in [label for key in letters for label in variants.pop(key)]:
            variants[_visible(label)].append(label)
    names: dict[str, str] = {}
    for found in variants.values():
        commonest = max(
            found, key=lambda label: (label == _visible(label).translate(_SAME_LETTERS), counts[label], label)
        )
        names |= dict.fromkeys(found, _visible(commonest, _JOINERS).strip(_JOINERS))
    return names


def refuse_several(labels: Collection[str], where: str) -> None:
    """`labels` are a column's distinct values. A separator alone proves nothing: "tench, Tinca tinca" is one class."""
    if found := _joined(labels, r"[,;|]", least_share=0) or _joined(labels, r"[\s/+&]", least_share=0.1):
        raise InputError(
            f'{where}: the cell "{found}" holds several labels. {SEVERAL_LABELS}. Give each image one label or, if '
            "that is the name of one class, set data.multi_label to false."
        )


def _joined(labels: Collection[str], separator: str, least_share: float) -> str:
    """A label made of parts that also occur without each other. Spaces need more evidence than commas."""
    parts = {
        label: frozenset(filter(None, (part.strip(" []'\"") for part in re.split(separator, spelling_key(label)))))
        for label in labels
        if label and not re.fullmatch(r"-?\d+,\d{3,}", label)  # one number
    }
    alone = {part for found in parts.values() if len(found) == 1 for part in found}
    uses = Counter(part for found in set(parts.values()) for part in found)
    several = {label: found for label, found in sorted(parts.items()) if len(found) > 1}
    if least_share:
        certain = [label for label, found in several.items() if found <= alone]
        distinct = set(parts.values())
        likely = [label for label, found in several.items() if any(found - {part} in distinct for part in found)]
    else:
        certain = [label for label, found in several.items() if found & alone or _ENUMERATION.search(label)]
        likely = list(several)
    likely = [label for label in likely if all(uses[part] > 1 for part in several[label])]
    if len(certain) > least_share * len(parts):
        return certain[0]
    return likely[0] if len(likely) >= max(3, len(parts) / 3) else ""


def class_order(names: set[str]) -> list[str]:
    """Numbers in numeric order; anything else as torchvision's ImageFolder sorts it."""
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)
