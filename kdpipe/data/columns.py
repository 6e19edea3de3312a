"""Decides which columns of a table hold the image, the label, the split and the group, and reads them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

from kdpipe.data.labels import SEVERAL_LABELS, cell_label, is_missing, non_labels, refuse_several, spelling_key
from kdpipe.data.listing import split_named, unknown_split
from kdpipe.errors import InputError, bullets, some
from kdpipe.specs.data import Data

_GROUPS = "group|patient|lesion|video|clip|sequence|participant|specimen|slide|study|encounter|burst"
_GROUPS_WITH_ID = "subject|case|person|session|scene|track|series|seq|exam|visit|individual|serial|animal|plant|object"
_IDS = "id|uid|no|nr|number"
_LABELS = "labels?|class|classes|category|target|tags?"
# By role, from the surest names to the least sure. Names are compared in lower case, letters only.
_USUAL_NAMES = {
    "path": (r"(image|img|file|photo|picture)?(s|name|path|file|filename|id|upload)?",),
    "label": (
        rf"({_LABELS})(name|text|str)?",
        rf"({_LABELS})(id|idx|index)",
        r"y|dx|diagnosis|species|breed|choice|annotations",
    ),
    "split": (r"(data)?(split|set)(name)?(?<!dataset)|subset|partition|usage",),
    "group": (rf"({_GROUPS})({_IDS}|name)?|({_GROUPS_WITH_ID})({_IDS})",),
}
_NEVER_LABELS = re.compile(
    r"|unnamed|id|index|(image)?(width|height|size)|channels|bytes|format|[xy](min|max)|bbox|url|licen[cs]e|author"
    r"|photographer|annotator|source|camera|date|time|timestamp|md|sha|hash|k?fold|text|caption|description|notes?"
    r"|comments?|mask(path)?|(cre|upd)atedat|leadtime"
)
_FLAGS = {"1": True, "true": True, "yes": True, "y": True, "x": True, "wahr": True, "vrai": True, "verdadero": True}
_FLAGS |= {
    "0": False,
    "false": False,
    "no": False,
    "n": False,
    "": False,
    "falsch": False,
    "faux": False,
    "falso": False,
}


@dataclass(frozen=True, eq=False)
class Column:
    number: int
    """From 1."""
    name: str
    cells: Sequence[str]

    def __str__(self) -> str:
        return self.name or f"column {self.number}"

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @cached_property
    def plain_name(self) -> str:
        return re.sub(r"[\W\d_]", "", self.name.lower())

    @cached_property
    def is_flag(self) -> bool:
        return len(self.values) <= 6 and all(_flag(value) is not None for value in self.values)

    @cached_property
    def labels(self) -> list[str]:
        """Empty where a cell means "no label"."""
        cleaned = {cell: cell_label(cell) for cell in {"", *self.values}}
        missing = non_labels(set(cleaned.values()))
        return ["" if cleaned[cell] in missing else cleaned[cell] for cell in self.cells]


@cache
def _flag(cell: str) -> bool | None:
    return _FLAGS.get(cell_label(cell).lower())


def has_usual_name(name: str) -> bool:
    plain = Column(0, name, []).plain_name
    return bool(plain) and any(
        re.fullmatch(pattern, plain) for patterns in _USUAL_NAMES.values() for pattern in patterns
    )


class Roles:
    """`images` are the columns that could hold the image. The label's column is left for the caller to ask for."""

    def __init__(self, columns: list[Column], images: list[Column], data: Data, where: str, is_test: bool) -> None:
        """A table of test images may lack the label's column."""
        self.columns, self.data, self.where = columns, data, where
        self.used: list[Column] = []
        self.asked_label = self._asked("label", required=not is_test)
        path, split, group = (self._asked(role, role == "path" or not is_test) for role in ("path", "split", "group"))
        self.path = path or self._take(self._image_column([column for column in images if column not in self.used]))
        self.used += images
        self.split_columns = [split] if split else [] if data.columns.split is False else self._split_columns()
        self.used += self.split_columns
        self.group_columns = [group] if group else [] if data.columns.group is False else self._named("group")
        self.used += self.group_columns
        self._images = [column for column in images if column is not self.path]

    @property
    def free(self) -> list[Column]:
        return [column for column in self.columns if column not in self.used and column.values]

    @property
    def ignored(self) -> list[Column]:
        return sorted([*self.free, *(c for c in self._images if c is not self.asked_label)], key=lambda c: c.number)

    def ambiguous(self, role: str, problem: str, more: str = "") -> InputError:
        heading = f"{self.where}: {problem}.{more} Set data.columns.{role} to a column's name or number:"
        shown = (
            f"{c.number}: {c.name or '(no name)'}, such as {next(filter(None, c.cells), '')[:80]!r}"
            for c in self.columns[:50]
        )
        return InputError(bullets(heading, shown))

    def _take(self, column: Column) -> Column:
        self.used.append(column)
        return column

    def _asked(self, role: str, required: bool) -> Column | None:
        if not (wanted := getattr(self.data.columns, role)):
            return None
        key = spelling_key(str(wanted))
        matches = [c for c in self.columns if wanted == c.number or key == spelling_key(c.name)]
        if not matches and not (required and self.columns[1:]):
            return None
        if len(matches) != 1 or matches[0] in self.used:
            raise self.ambiguous(role, f"the column {wanted!r} is missing, repeated or used twice")
        return self._take(matches[0])

    def _named(self, role: str, among: list[Column] | None = None) -> list[Column]:
        free = [c for c in (self.columns if among is None else among) if c not in self.used and c.plain_name]
        found = ([c for c in free if re.fullmatch(pattern, c.plain_name)] for pattern in _USUAL_NAMES[role])
        return next(filter(None, found), [])

    def _image_column(self, images: list[Column]) -> Column:
        # Small whole numbers, such as labels, may be the names of files too.
        most = max((len(column.values) for column in images), default=0)
        images = [column for column in images if 2 * len(column.values) > most]
        found = images if len(images) == 1 else self._named("path", images)
        found = [column for column in found if "." in column.cells[0]] or found
        if not found or (len(found) > 1 and not all(_file_name(found[0]) == _file_name(c) for c in found)):
            raise self.ambiguous("path", "it is not clear which column holds the image")
        return max(found, key=lambda column: len(column.cells[0]))

    def _split_columns(self) -> list[Column]:
        free = self.free
        flags = [column for column in free if _flagged_split(column) and column.is_flag]
        # Among one-hot columns, "train" is a vehicle.
        if flags and (flags[1:] or flags[0].plain_name.startswith("is") or sum(c.is_flag for c in free) == 1):
            for flag in flags:  # "valid" may as well mean "usable"
                if _flagged_split(flag) == "val" and 2 * sum(bool(_flag(c)) for c in flag.cells) > len(flag.cells):
                    raise self.ambiguous("split", f"{flag} marks most images", " If it is no split, give false.")
            return flags
        by_value = [c for c in free if all(split_named(v, self.data.splits) or is_missing(v) for v in c.values)]
        labels = self._named("label")
        by_value = [c for c in by_value if c not in labels and any(map(split_named, c.values))]
        found = self._named("split", free) or by_value
        if len(found) > 1:
            raise self.ambiguous("split", "it is not clear which column holds the split")
        return found

    def splits(self) -> list[str]:
        """For each row, as `split_named` gives them."""
        found = [""] * len(self.path.cells)
        for column in self.split_columns:
            if column.is_flag and (flagged := _flagged_split(column)) and not self.data.splits:
                other = "test" if flagged == "train" else "train"
                named = [flagged if _flag(cell) else "" for cell in column.cells]
                named = [name or other for name in named] if len(self.split_columns) == 1 else named
            else:
                names = {value: split_named(cell_label(value), self.data.splits) for value in column.values}
                if unknown := sorted(value for value in names if not (names[value] or is_missing(value))):
                    raise unknown_split(f"{self.where}, {column}", unknown[0])
                named = [names.get(cell, "") for cell in column.cells]
            found = [new or old for old, new in zip(found, named, strict=True)]
        return found

    def groups(self) -> list[str]:
        """For each row. Images that share a value in any of the columns belong together."""

        def named(column: Column) -> list[str]:
            kind = re.sub(rf"({_IDS}|name)\Z", "", column.plain_name) or "group"
            keys = {value: spelling_key(cell_label(value)) for value in column.values}
            names = {value: f"{kind} {key}" for value, key in keys.items() if not (is_missing(key) or key == "na")}
            return [names.get(cell, "") for cell in column.cells]

        rows = zip([""] * len(self.path.cells), *map(named, self.group_columns), strict=True)
        return ["\t".join(filter(None, row)) for row in rows]

    def stated_labels(self) -> list[str] | None:
        """For each row, if the spec or the header says where the labels are."""
        named = [self.asked_label] if self.asked_label else self._named("label")
        for one, other in pairwise(named):
            pairs = set(zip(one.labels, other.labels, strict=True))
            if one.plain_name == other.plain_name and any(a and b and a != b for a, b in pairs):
                raise self._several(named)
            # A class's number and its name say the same, and the name says it better.
            if not same_partition(one.labels, other.labels):
                raise self.ambiguous("label", "it is not clear which column holds the label")
        if named:
            self.used += named
            return self.labels_of(max(named, key=lambda column: not all(map(str.isdigit, column.values))))
        return self._one_hot()

    def labels_of(self, column: Column) -> list[str]:
        self.used.append(column)
        if any(value.startswith(("{", "[{")) for value in column.values):
            raise self.ambiguous("label", f"{column} holds nested records, such as boxes, and no plain labels")
        if self.data.multi_label is None:
            refuse_several(set(column.labels), self.where)
        for other in self.free:  # a.jpg,cat,dog
            if column.name and not other.name and other.number > column.number and other.values & column.values:
                raise self._several([column, other])
        return column.labels

    @property
    def label_candidates(self) -> list[Column]:
        """The free columns that nothing rules out as labels."""
        free = [c for c in self.free if not (c.name and _NEVER_LABELS.fullmatch(c.plain_name) and c.plain_name)]
        rows = len(self.path.cells)
        return [column for column in free if len(column.values) < rows or rows < 4]

    def only_labels(self) -> list[str]:
        """For each row, from the one column that could hold them. A list of images alone gives none."""
        candidates = self.label_candidates
        if len(candidates) > 1:
            raise self.ambiguous("label", "it is not clear which column holds the label")
        return self.labels_of(candidates[0]) if candidates else [""] * len(self.path.cells)

    def last_resort_labels(self) -> list[str]:
        """Where nothing else labels the images, the only other column does, though it be called lesion or source."""
        others = [c for c in self.columns if c.values and c is not self.path and c not in self.split_columns]
        if len(others) != 1 or self.data.columns.group or others[0].plain_name.endswith("id"):
            return []
        if not 2 <= len(others[0].values) <= len(self.path.cells) / 2:
            return []
        self.group_columns = []
        return self.labels_of(others[0])

    def _one_hot(self) -> list[str] | None:
        free = [column for column in self.columns if column not in self.used and column.name]
        flags = [column for column in free if column.is_flag]
        if len(flags) < 2:
            return None
        rows = zip(*(column.cells for column in flags), strict=True)
        marked = [[column for column, cell in zip(flags, row, strict=True) if _flag(cell)] for row in rows]
        others = [column for column in self.label_candidates if column not in flags]
        if any(len(row) > 1 for row in marked):
            if others:
                return None
            raise self._several(max(marked, key=len))
        if others and 2 * sum(map(bool, marked)) < len(marked):
            return None
        # Empty rows are unlabelled, but many rows of zeros are a class that has no column.
        zeros = sum(bool(cell) and not row for cell, row in zip(flags[0].cells, marked, strict=True))
        if any(marked) and 3 * zeros > len(marked):
            more = " If they are a class, give it a column."
            raise self.ambiguous("label", f"{zeros} rows are marked in none of {some(map(str, flags))}", more)
        self.used += flags
        return Column(0, "", [row[0].name if row else "" for row in marked]).labels

    def _several(self, columns: list[Column]) -> InputError:
        return InputError(
            f"{self.where} gives an image several labels, in {some(map(str, columns))}. {SEVERAL_LABELS}. "
            "To learn one of the columns, name it as data.columns.label."
        )


def same_partition(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two ways of labelling make the same classes, wherever both give a label."""
    pairs = {(spelling_key(a), spelling_key(b)) for a, b in set(zip(first, second, strict=True)) if a and b}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _flagged_split(column: Column) -> str:
    """The split that a column such as is_valid marks."""
    return split_named(re.sub(r"\A(is|in|for)|image\Z", "", column.plain_name))


def _file_name(column: Column) -> str:
    return re.split(r"[/\\]", column.cells[0])[-1].partition(".")[0]
