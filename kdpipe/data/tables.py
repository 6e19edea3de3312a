"""Reads tables as people and programs save them: text, workbooks, JSON and Parquet."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kdpipe import limits
from kdpipe.data.columns import has_usual_name
from kdpipe.data.listing import SUFFIXES, split_named
from kdpipe.errors import InputError
from kdpipe.specs.load import read_bytes

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".tab", *_WORKBOOKS, *_JSON)
_EXTENSION = f"(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_IMAGE_NAME = re.compile(rf".{_EXTENSION}\Z", re.IGNORECASE)
_PATH_THEN_REST = re.compile(rf'"?(.*?{_EXTENSION})"?(?:\s+(.*))?', re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?")
_LABEL_STUDIO_KEYS = ("result", "value", "choices", "image")
_SAMPLE_ROWS = 50
IsFound = Callable[[str], object]


class UnreadableTableError(InputError):
    """The file is damaged or too large, so it is not known whether it names images."""


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Row]
    """Without the empty ones."""
    sheet: str = ""

    @property
    def name(self) -> str:
        return f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)


def names_image(cell: str) -> bool:
    return bool(_IMAGE_NAME.search(cell))


def read_text(path: Path) -> str:
    import ftfy  # a cached run without lists need not import it

    try:
        return ftfy.guess_bytes(read_bytes(path, limits.LIST_BYTES))[0].removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise UnreadableTableError(f"{path} is damaged text (byte {error.start}). Save it as UTF-8.") from None


def read_tables(path: Path, finders: Sequence[IsFound]) -> list[Table]:
    """One for each sheet. The first of `finders` to find any image shows how a text's cells are parted."""
    suffix = path.suffix.lower()
    try:
        if suffix in _WORKBOOKS:
            tables = _sheets(path)
        elif suffix in (*_JSON, ".parquet"):
            tables = [Table(path, _from_records(_records(path)))]
        else:
            tables = [Table(path, _text_rows(read_text(path), path, finders))]
        limits.refuse_over(sum(len(table.rows) for table in tables), limits.IMAGES, f"rows in {path}")
    except InputError as error:
        raise UnreadableTableError(str(error)) from None
    return tables


def as_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, dict) and (key := next(filter(cell.__contains__, _LABEL_STUDIO_KEYS), None)):
        return as_text(cell[key])
    if isinstance(cell, list):
        return as_text(cell[0]) if len(cell) == 1 else f"[{', '.join(map(as_text, cell))}]" if cell else ""
    return "" if cell is None else str(cell).strip()


def _filled(rows: Iterable[tuple[int, list[str]]]) -> list[Row]:
    return [Row(line, cells) for line, cells in rows if any(cells)]


def _sheets(path: Path) -> list[Table]:
    import python_calamine

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                unpacked = sum(member.file_size for member in archive.infolist())
            limits.refuse_over(unpacked, limits.LIST_BYTES, f"bytes in {path}")
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            sheets = {name: _sheet_cells(book, name, path.suffix.lower() != ".ods") for name in book.sheet_names}
    except (python_calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV.") from None
    rows = {name: _filled(enumerate(([*map(as_text, row)] for row in cells), 1)) for name, cells in sheets.items()}
    return [Table(path, each, name if len(rows) > 1 else "") for name, each in rows.items()]


def _sheet_cells(book: Any, name: str, has_merges: bool) -> list[list[object]]:
    """A cell that is merged down a column speaks for each of its rows."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
    cells: list[list[object]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in cells[top + 1 : bottom + 1]:
            row[left : left + 1] = cells[top][left : left + 1]
    return cells


def _records(path: Path) -> list[Any]:
    try:
        if path.suffix.lower() == ".parquet":
            import pyarrow.parquet

            return list(pyarrow.parquet.read_table(path).to_pylist())
        text = read_text(path)
        if re.match(r"\s*\{.*\}\s*\n\s*\{", text) or (path.suffix.lower() != ".json" and text.lstrip()[:1] != "["):
            return [json.loads(line) for line in io.StringIO(text, newline=None) if line.strip()]
        content = json.loads(text)
    except (ValueError, RecursionError, OSError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if all(isinstance(value, dict) and any(map(has_usual_name, value)) for value in content.values()):
        return [{"image": key} | value for key, value in content.items()]
    are_lists = len(content) > 1 and all(isinstance(value, list) for value in content.values())
    if are_lists and not any(map(names_image, content)):  # the images of each class, or of each split
        return [{"image": name, "": key} for key, names in content.items() for name in names if isinstance(name, str)]
    are_labels = all(
        all(isinstance(tag, str) for tag in value) if isinstance(value, list) else not isinstance(value, dict)
        for value in content.values()
    )
    return [{"image": key, "label": value} for key, value in content.items()] if are_labels else []


def _from_records(records: list[Any]) -> list[Row]:
    records = [record for record in records if isinstance(record, dict)]
    header = list(dict.fromkeys(key for record in records for key in record))
    limits.refuse_over(len(header), limits.CLASSES, "columns")
    return _filled(enumerate([header, *([as_text(record.get(key)) for key in header] for record in records)]))


def _text_rows(text: str, path: Path, finders: Sequence[IsFound]) -> list[Row]:
    """Parted by whichever separator isolates the most images."""

    def parted(content: str, separator: str | None) -> list[Row]:
        lines = io.StringIO(content, newline=None)
        if separator is None:
            return _filled(enumerate(map(str.split, lines), 1))
        if separator == " ":
            return _spaced([line.strip() for line in lines])
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return _filled((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)

    def score(rows: list[list[str]], separator: str | None, is_found: IsFound) -> tuple[int, ...]:
        found = sum(any(map(is_found, cells[:_SAMPLE_ROWS])) for cells in rows[:: len(rows) // _SAMPLE_ROWS + 1])
        named = sum(any(map(names_image, cells)) for cells in rows if len(cells) > 1)
        spaced = separator in (" ", None)
        return found, named if separator else 0, 0 if spaced else sum(len(cells) > 1 for cells in rows)

    try:
        heads = {each: [row.cells for row in parted(text[:100_000], each)] for each in (*"\t;,| ", None)}
        for is_found in finders:
            scores = {separator: score(rows, separator, is_found) for separator, rows in heads.items()}
            best = max(scores, key=scores.__getitem__)
            if scores[best][0]:
                break
        return parted(text, best) if any(scores[best][:2]) else []
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}. Look for an unclosed quote.") from None


def _spaced(lines: list[str]) -> list[Row]:
    """Cells parted by spaces. The path may hold spaces, and so may a label."""
    matches = [_PATH_THEN_REST.fullmatch(line) for line in lines]
    rests = [match[2] or "" for match in matches if match]
    runs = {rest: re.split(r"\s{2,}|\t", rest) for rest in rests}
    width = max(map(len, runs.values()), default=1)
    first = next((number for number, match in enumerate(matches) if match), 0)
    counts = Counter(len(rest.split()) for rest in rests)
    # A header with as many words as every row shows that each word is a column.
    by_word = len(counts) == 1 and first > 0 and len(lines[first - 1].split()) == 1 + min(counts) > 2
    by_word = by_word or (len(counts) == 1 and all(_NUMBER.fullmatch(rest.split()[0]) for rest in rests if rest))

    def cells(rest: str) -> list[str]:
        words = rest.split()
        # Where columns are lined up, the widest cell may leave a single space.
        if width > 1:
            return words if len(runs[rest]) < width == len(words) else runs[rest]
        if by_word or all(word.isdigit() for word in words):
            return words
        return [" ".join(words[:-1]), words[-1]] if words[1:] and split_named(words[-1]) else [rest.strip('"')]

    rows = (
        [match[1], *cells(match[2] or "")] if match else line.split()
        for match, line in zip(matches, lines, strict=True)
    )
    return _filled(enumerate(rows, 1))
