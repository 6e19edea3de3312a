"""Finds the image files that a list's cells mean."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from kdpipe.data.tree import stem
from kdpipe.specs.fields import locate


class Finder:
    """`images` lists the files below `root`. It is called only when a cell is no path from its list."""

    def __init__(self, root: Path, images: Callable[[], list[str]]) -> None:
        self.root, self.images = root, images

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.images():
            name = _parts(path)[-1]
            # A spreadsheet turns the id 0042 into 42.
            for key in {name, stem(name), stem(name).lstrip("0") or "0" if stem(name).isdigit() else name}:
                index[key].append(path)
        return dict(index)

    def find(self, cell: str, folder: Path) -> list[str]:
        """The cell's path from the list's `folder`, or else files whose paths end as it does."""
        if not cell or len(cell) > 1024 or "\0" in cell or max(map(len, _parts(cell))) > 255:
            return []
        if (direct := locate(cell, folder)).is_file():
            return [str(direct)]
        *parents, name = [part for part in _parts(cell) if part not in ("", ".", "..")] or [cell]
        is_absolute = Path(cell).is_absolute() or cell[1:2] == ":"

        def ends_alike(path: str) -> bool:
            ours = _parts(path[len(str(self.root)) + 1 :])[:-1]
            # A full path from another machine ends with ours; a relative one is the end of ours, or ours of it.
            shared = len(ours) if is_absolute else min(len(ours), len(parents))
            return ours[len(ours) - shared :] == parents[len(parents) - shared :]

        found = [path for path in self._by_name.get(name, []) if ends_alike(path)]
        below = [path for path in found if path.startswith(f"{folder}{os.sep}")]
        exact = [path for path in below or found if stem(_parts(path)[-1]) == name]
        return exact or below or found

    def has_namesake(self, cell: str) -> bool:
        """Whether some image has the cell's name, in whatever folder and format."""
        return stem(_parts(cell)[-1]) in self._by_name


def _parts(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).lower().replace("\\", "/").split("/")
