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
    """`lines`, `files` and `splits` have one item for each row."""

    table: Table
    roles: Roles
    lines: list[int]
    files: list[str]
    splits: list[str]
    """Those that its columns give."""
    split: str
    """That of the list as a whole, by its name or its folder."""
    is_split_guessed: bool
    """Whether only a word of a longer name gives it, as in blood_test.csv."""
    imageless: list[int]
    """The lines that name no image, such as a total at the end."""


def read_lists(path: Path, finder: Finder, data: Data, by_chance: bool = False) -> list[ImageList]:
    """One for each of the file's tables that names images. `by_chance` is for a file that the spec did not name."""
    find = cache(partial(finder.find, folder=path.parent))
    lists = []
    for table in read_tables(path, [cache(partial(find, search=False)), find]):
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
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)  # an unlabelled row may be a bare name
        width = max(len(header), max(widths, key=widths.__getitem__, default=1))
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
    named_split = split_named(table.sheet, data.splits) or split_named(table.path.stem, data.splits)
    folder_split = _folder_split(str(table.path), root, data)
    split = named_split or split_within(table.path.stem, data.splits) or folder_split

    def roles_of(rows: list[Row]) -> Roles:
        columns = [Column(number + 1, name, _cells(rows, number)) for number, name in enumerate(header)]
        return Roles(columns, [columns[n] for n in images], data, table.name, is_test=split in ("test", UNLABELED))

    roles = roles_of(rows)
    with_extensions = names_image(roles.path.cells[0])
    is_image = [bool(cell and (not with_extensions or names_image(cell) or find(cell))) for cell in roles.path.cells]
    imageless = [row.line for row, named in zip(rows, is_image, strict=True) if not named]
    if imageless:
        roles = roles_of(rows := [row for row, named in zip(rows, is_image, strict=True) if named])

    @cache
    def find_in(cell: str, likely: str) -> list[str]:
        if len(found := find(cell)) < 2:
            return found
        by_split = {file: _folder_split(file, root, data) for file in found}
        if not likely and set(by_split.values()) == {"train", "test"}:  # published labels are for training
            likely = "train"
        found = [file for file in found if likely and by_split[file] == likely] or found
        return list({file.lower(): file for file in found}.values())  # one folder may be there in two spellings

    splits, files, problems = roles.splits(), [], []
    for row, cell, stated in zip(rows, roles.path.cells, splits, strict=True):
        found = find_in(cell, split)
        found = find_in(cell, stated) if stated and len(found) > 1 else found
        if len(found) > 1:  # 1.jpg lies in every class's folder
            within = (find_in(f"{other}/{cell}", stated or split) for other in row.cells if other)
            found = list(dict.fromkeys(file for each in within for file in each)) or found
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
    lines, is_split_guessed = [row.line for row in rows], split not in (named_split, folder_split)
    return ImageList(table, roles, lines, files, splits, split, is_split_guessed, imageless)


def _folder_split(file: str, root: Path, data: Data) -> str:
    """That of the innermost folder, between `root` and the file, that names one."""
    folders = Path(file[len(str(root)) + 1 :]).parts[:-1]
    return next(filter(None, (split_named(name, data.splits) for name in reversed(folders))), "")
