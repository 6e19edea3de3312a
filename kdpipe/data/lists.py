"""Label lists: CSV, TSV and plain text, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from kdpipe import limits
from kdpipe.data import columns
from kdpipe.data.folders import walk
from kdpipe.data.listing import SUFFIXES, Entry, Listing, clean_label, split_named
from kdpipe.errors import InputError, bullets
from kdpipe.specs.fields import locate
from kdpipe.specs.load import read_text

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".tab")
Row = tuple[int, list[str]]

_EXTENSION = f"(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_IMAGE_NAME = re.compile(rf".{_EXTENSION}\Z", re.IGNORECASE)
_PATH_THEN_LABEL = re.compile(rf'"?(.*?{_EXTENSION})"?\s+(.*)', re.IGNORECASE)


def read_list(path: Path, asked: columns.Asked) -> Listing:
    find = _finder(path.parent)
    rows = _rows(read_text(path, limits.LIST_BYTES), path)
    limits.refuse_over(len(rows), limits.IMAGES, f"rows in {path}")

    def names_image(cell: str) -> bool:
        return bool(_IMAGE_NAME.search(cell))

    # Lists of bare ids are matched against the files themselves.
    is_image = names_image if any(names_image(c) for _, cells in rows[:50] for c in cells) else lambda c: bool(find(c))
    first = next(
        (i for i, (_, cells) in enumerate(rows[:50]) if _filled(cells) > 1 and any(map(is_image, cells))), None
    )
    if first is None:
        raise InputError(f"{path} is not a label list: no row holds an image's path and a label.")
    body = rows[first:]
    width = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    header = max((cells for _, cells in reversed(rows[:first])), key=_header_score, default=[])
    header = header if _filled(header) > 1 else []
    width = max(width, len(header))
    values = [[cells[i] if i < len(cells) else "" for _, cells in body] for i in range(width)]
    images = [i for i in range(width) if 2 * sum(map(is_image, values[i][:50])) > len(values[i][:50])]
    roles = columns.assign((header + [""] * width)[:width], values, images, asked, str(path))

    entries, problems = [], []
    for position, (line, cells) in enumerate(body):
        cell = defaultdict(str, {role: values[column][position] for role, column in roles.items()})
        if cells == header or (cells[0].startswith("#") and not any(map(is_image, cells))):
            continue
        found = find(cell["path"])
        split = split_named(cell["split"]) or split_named(path.stem)
        for own in filter(None, (split_named(path.stem), split) if len(found) > 1 else ()):
            found = [
                file for file in found if own in map(split_named, Path(file).relative_to(path.parent).parts)
            ] or found
        if any(cells[width:]):
            problems.append(f"line {line}: {len(cells)} cells, where other rows have {width}; quote a cell's commas")
        elif not cell["path"] or not cell["label"]:
            problems.append(f"line {line}: no {'label' if cell['path'] else 'image'}")
        elif cell["split"] and not split_named(cell["split"]):
            problems.append(f'line {line}: the split "{cell["split"]}" is not train, val or test')
        elif len(found) > 1:
            problems.append(f'line {line}: "{cell["path"]}" could be {found[0]} or {found[1]}')
        else:
            file = found[0] if found else str(locate(cell["path"], path.parent))
            entries.append(Entry(file, _label(cell["label"]), split, clean_label(cell["group"])))
    if problems:
        raise InputError(bullets(f"{path} has {len(problems)} rows that cannot be used:", problems[:50]))
    return Listing("label list", entries)


def divides_further(path: Path, entries: list[Entry], asked: columns.Asked) -> bool:
    """Whether a list names these images and gives them groups, or splits where `entries` have none."""
    names, rows = {name for entry in entries for name in _names(entry.path)}, _first_rows(path)
    first = next((n for n, cells in enumerate(rows) if any(_names(cell)[0] in names for cell in cells)), None)
    if first is None or _filled(rows[first]) < 2:
        return False
    groups = asked.get("group") or any(columns.usual_role(cell) == "group" for cells in rows[:first] for cell in cells)
    splits = any(map(split_named, (path.stem, *rows[first]))) and not any(entry.split for entry in entries)
    return bool(groups or splits)


def _first_rows(path: Path) -> list[list[str]]:
    """Of a file that may be no list at all."""
    try:
        return [cells for _, cells in _rows(read_text(path, limits.LIST_BYTES), path)[:2000]]
    except InputError:
        return []


def labels_otherwise(path: Path, entries: list[Entry]) -> bool:
    """Whether a list names these images and has columns like labels, none of which groups them as `entries` do."""
    labels = defaultdict(set)
    for entry in entries:
        for name in _names(entry.path):
            labels[name].add(entry.label)
    rows = _first_rows(path)
    pairs: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for cells in rows:
        own = next((labels[name] for cell in cells if (name := _names(cell)[0]) in labels), set())
        for column, cell in enumerate(cells if len(own) == 1 else []):
            pairs[column].append((cell, min(own)))
    counts = [(len(set(each)), *map(len, map(set, zip(*each, strict=True))), len(each)) for each in pairs.values()]
    agrees = any(both == values == folders for both, values, folders, _ in counts)
    return not agrees and any(2 <= values <= named / 2 and named > len(rows) / 2 for _, values, _, named in counts)


def _names(path: str) -> tuple[str, str]:
    """A file's name with and without its extension, as any system might spell it."""
    name = _parts(path)[-1]
    return name, name.rpartition(".")[0] or name


def _parts(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).lower().replace("\\", "/").split("/")


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _label(cell: str) -> str:
    """Spreadsheets and data frames write the class 3 as 3.0."""
    return re.sub(r"\A(-?\d+)[.,]00?\Z", r"\1", clean_label(cell))


def _header_score(cells: list[str]) -> tuple[bool, int]:
    return any(map(columns.usual_role, cells)), _filled(cells)


def _rows(text: str, path: Path) -> list[Row]:
    """Non-empty rows with their line numbers, split by whichever separator isolates the most image names."""

    def split(content: str, separator: str) -> list[Row]:
        lines = io.StringIO(content, newline=None)
        if separator == " ":
            numbered = [(n, _words(line.strip())) for n, line in enumerate(lines, 1)]
        else:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            numbered = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        return [row for row in numbered if any(row[1])]

    def score(separator: str) -> tuple[int, int]:
        rows = [cells for _, cells in split(text[:100_000], separator) if _filled(cells) > 1]
        named = sum(any(map(_IMAGE_NAME.search, cells)) for cells in rows)
        return named, 0 if named or separator == " " else len(rows)

    try:
        return split(text, max("\t;,| ", key=score))
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}. Look for an unclosed quote.") from None


def _words(line: str) -> list[str]:
    """Cells parted by spaces. The path may hold spaces, and so may a label that ends the line."""
    match = _PATH_THEN_LABEL.fullmatch(line)
    if not match:
        return line.split()
    *label, last = words = match[2].split()
    if all(word.isdigit() for word in words):
        return [match[1], *words]
    return [match[1], " ".join(label), last] if label and split_named(last) else [match[1], match[2].strip('"')]


def _finder(folder: Path) -> Callable[[str], list[str]]:
    """Finds the files that a cell may mean: its path from the list, or else files whose paths end as it does."""

    @cache
    def by_name() -> dict[str, list[str]]:
        index = defaultdict(list)
        for paths in walk(folder).images.values():
            for path in paths:
                for name in set(_names(path)):
                    index[name].append(path)
        return dict(index)

    def find(cell: str) -> list[str]:
        if not cell or len(cell) > 1024 or "\0" in cell or max(map(len, _parts(cell))) > 255:
            return []
        direct = locate(cell, folder)
        if direct.is_file():
            return [str(direct)]
        *parents, name = (part for part in _parts(cell) if part != ".") if cell.strip("./") else [cell]
        absolute = Path(cell).is_absolute() or cell[1:2] == ":"

        def matches(path: str) -> bool:
            own = _parts(str(Path(path).relative_to(folder)))[:-1]
            # A full path from another machine ends with ours; a relative one is the end of ours.
            short, long = (own, parents) if absolute else (parents, own)
            return long[len(long) - len(short) :] == short

        return [path for path in by_name().get(name, []) if matches(path)]

    return find
