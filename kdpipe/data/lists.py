"""Tables that name images: finds the header and the rows, and each row's file, split and group."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from kdpipe.data.columns import Column, Roles, has_usual_name
from kdpipe.data.finder import Finder
from kdpipe.data.listing import UNLABELED, split_named, split_within
from kdpipe.data.tables import Row, Table, names_image, read_tables
from kdpipe.errors import InputError, bullets
from kdpipe.specs.data import Data
from kdpipe.specs.fields import locate

_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class ImageList:
    """`lines`, `files`, `splits` and `groups` have one item for each row."""

    table: Table
    roles: Roles
    lines: list[int]
    files: list[str]
    splits: list[str]
    groups: list[str]
    split: str
    """That of the list as a whole, by its name."""
    imageless: list[int]
    """The lines that name no image, such as a total at the end."""


def read_lists(path: Path, finder: Finder, data: Data, by_chance: bool = False) -> list[ImageList]:
    """One for each of the file's tables that names images. `by_chance` is for a file that the spec did not name."""
    find = cache(partial(finder.find, folder=path.parent))
    lists = []
    for table in read_tables(path, find):
        head = table.rows[:_SAMPLE_ROWS]
        named = [cell for row in head for cell in row.cells if names_image(cell)]
        # Lists of bare ids are matched against the files themselves.
        is_image = names_image if named else lambda cell: bool(find(cell))
        first = next((n for n, row in enumerate(head) if any(map(is_image, row.cells))), None)
        if first is None or (by_chance and named and not any(find(c) or finder.has_namesake(c) for c in named)):
            continue
        header, rows = _header(table.rows[:first]), table.rows[first:]
        rows = [
            row for row in rows if row.cells != header and (row.cells[0][:1] != "#" or any(map(is_image, row.cells)))
        ]
        width = max(len(header), Counter(len(row.cells) for row in rows).most_common(1)[0][0])
        sample = [[cell for cell in _cells(rows[:_SAMPLE_ROWS], number) if cell] for number in range(width)]
        images = [number for number, cells in enumerate(sample) if 2 * sum(map(is_image, cells)) > len(cells)]
        if by_chance and not (images and (named or _lists_ids(header, images, rows, finder))):
            continue
        lists.append(_image_list(table, header + [""] * (width - len(header)), rows, images, find, finder.root, data))
    return lists


def _lists_ids(header: list[str], images: list[int], rows: list[Row], finder: Finder) -> bool:
    """Any numbered table seems to name the files 1.jpg, 2.jpg and so on."""
    if all(cell.isdigit() for number in images for cell in _cells(rows[:_SAMPLE_ROWS], number)):
        names = header[images[0] : images[0] + 1]
        return has_usual_name(names[0]) if names else 2 * len(rows) > len(finder.images())
    return True


def _header(above: list[Row]) -> list[str]:
    """The likeliest of the rows above the first image. A lone cell is a title, unless it has a column's usual name."""
    scored = [(any(map(has_usual_name, row.cells)), sum(map(bool, row.cells)), row.line) for row in above]
    best = max(zip(scored, above, strict=True), default=None)
    return best[1].cells if best and (best[0][0] or best[0][1] > 1) else []


def _cells(rows: list[Row], number: int) -> list[str]:
    return [row.cells[number] if number < len(row.cells) else "" for row in rows]


def _image_list(
    table: Table,
    header: list[str],
    rows: list[Row],
    images: list[int],
    find: Callable[[str], list[str]],
    root: Path,
    data: Data,
) -> ImageList:
    folder = table.path.parent
    split = split_named(table.sheet, data.splits) or split_within(table.path.stem, data.splits)
    split = split or _folder_split(str(table.path), root, data)

    def roles_of(rows: list[Row]) -> Roles:
        columns = [Column(number + 1, name, _cells(rows, number)) for number, name in enumerate(header)]
        return Roles(columns, [columns[n] for n in images], data, table.name, is_test=split in ("test", UNLABELED))

    roles = roles_of(rows)
    with_extensions = names_image(roles.path.cells[0])
    is_image = [bool(cell and (not with_extensions or names_image(cell) or find(cell))) for cell in roles.path.cells]
    imageless = [row.line for row, named in zip(rows, is_image, strict=True) if not named]
    if imageless:
        roles = roles_of(rows := [row for row, named in zip(rows, is_image, strict=True) if named])
    splits = [stated or split for stated in roles.splits()]
    files, problems = [], []
    for position, (row, cell) in enumerate(zip(rows, roles.path.cells, strict=True)):
        found = find(cell)
        for likely in (split, splits[position]) if len(found) > 1 else ():
            found = [file for file in found if likely and _folder_split(file, root, data) == likely] or found
        if len(found) > 1:  # 1.jpg lies in every class's folder
            found = [file for file in found if Path(file).parent.name in row.cells] or found
        if any(row.cells[len(header) :]):
            problems.append(
                f"line {row.line}: {len(row.cells)} cells, where other rows have {len(header)}. Quote a cell's commas; "
                "several labels an image are not supported"
            )
        elif len(found) > 1:
            problems.append(f'line {row.line}: "{cell}" could be {found[0]} or {found[1]}')
        files.append(found[0] if found else str(locate(cell, folder)))
    if problems:
        raise InputError(bullets(f"{table.name} has {len(problems)} rows that cannot be used:", problems[:50]))
    return ImageList(table, roles, [row.line for row in rows], files, splits, roles.groups(), split, imageless)


def _folder_split(file: str, root: Path, data: Data) -> str:
    """That of the innermost folder, between `root` and the file, that names one."""
    folders = Path(file[len(str(root)) + 1 :]).parts[:-1]
    return next(filter(None, (split_named(name, data.splits) for name in reversed(folders))), "")
