"""Finds the image files that a list's cells mean."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from kdpipe.data.listing import SUFFIXES, split_named
from kdpipe.data.tree import stem
from kdpipe.specs.fields import locate

_FOREIGN = re.compile(r"[/\\]|[a-z]:|[a-z0-9]+://", re.IGNORECASE)  # another machine's path, or an address
_UPLOADED = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+\Z)")  # Label Studio puts this before a name


class Finder:
    """`images` lists the files below `root`. It is called only when a cell is no path from its list."""

    def __init__(self, root: Path, images: Callable[[], list[str]]) -> None:
        self.root, self.images = root, images

    @cached_property
    def _index(self) -> dict[tuple[str | None, str], list[str]]:
        """By folder and name, so that a 1.jpg in every folder costs no search. None stands for any folder."""
        index: dict[tuple[str | None, str], list[str]] = defaultdict(list)
        for path in self.images():
            *_, parent, name = "", *self._below_root(path)
            # A spreadsheet turns the id 0042 into 42.
            for key in {name, stem(name), stem(name).lstrip("0") or "0" if stem(name).isdigit() else name}:
                index[None, key].append(path)
                index[parent, key].append(path)
        return dict(index)

    @cached_property
    def _folders(self) -> set[str | None]:
        return {parent for parent, _ in self._index}

    def find(self, cell: str, folder: Path, search: bool = True) -> list[str]:
        """The cell's path from the list's `folder` or else, with `search`, files whose paths end as it does."""
        if not cell or len(cell) > 1024 or "\0" in cell or max(map(len, _parts(cell))) > 255:
            return []
        if (direct := locate(cell, folder)).is_file():
            return [str(direct)]
        if not search:
            return []
        *parents, name = [part for part in _parts(cell) if part not in ("", ".", "..")] or [cell]
        if parents and _FOREIGN.match(cell) and not (parents[-1] in self._folders or split_named(parents[-1])):
            parents = []  # its folders say nothing about ours
        found = self._ending_in(parents, name)
        if not found and name[name.rfind(".") :] in SUFFIXES:  # the images were converted since
            found = self._ending_in(parents, stem(name))
        if not found and _UPLOADED.search(cell):
            return self.find(_UPLOADED.sub("", cell), folder)
        below = [path for path in found if path.startswith(f"{folder}{os.sep}")]
        exact = [path for path in below or found if stem(_parts(path)[-1]) == name]
        return exact or below or found

    def has_namesake(self, cell: str) -> bool:
        """Whether some image has the cell's name, in whatever folder and format."""
        return (None, stem(_parts(cell)[-1])) in self._index

    def _ending_in(self, parents: list[str], name: str) -> list[str]:
        if not parents:
            return self._index.get((None, name), [])
        return [
            path
            for path in self._index.get((parents[-1], name), []) + self._index.get(("", name), [])
            if all(a == b for a, b in zip(self._below_root(path)[-2::-1], reversed(parents), strict=False))
        ]

    def _below_root(self, path: str) -> list[str]:
        return _parts(path[len(str(self.root)) + 1 :])


def _parts(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).lower().replace("\\", "/").split("/")
