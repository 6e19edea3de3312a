"""Finds every file below a folder."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from kdpipe import limits
from kdpipe.data.listing import SUFFIXES, VIDEO_SUFFIXES
from kdpipe.errors import InputError
from kdpipe.files import OUTPUT_LEDGER

Folder = tuple[str, ...]
Images = dict[Folder, list[str]]

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "icon\r"}
_LITTER |= {"thumbs.db", "ehthumbs.db", "desktop.ini"}
_NEVER_IMAGES = {".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".py", ".ipynb", ".gz", ".zip", ".npz", ".parquet"}
_NEVER_IMAGES |= {".bin", ".pt", ".pth", ".safetensors", ".onnx", ".html", ".pdf", ".yaml", ".yml", ".jsonl", ".xlsx"}


@dataclass
class Tree:
    images: Images = field(default_factory=lambda: defaultdict(list))
    others: list[Path] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    files: int = 0

    @property
    def paths(self) -> list[str]:
        return [path for paths in self.images.values() for path in paths]


def walk(root: Path, skip: frozenset[Path] = frozenset()) -> Tree:
    """Every file under `root`, following links, without litter and without the folders in `skip`."""
    tree = Tree()

    def visit(folder: Path, parts: Folder, above: frozenset[Path]) -> None:
        real = folder.resolve()
        if real in above or any(real in parent.parents for parent in above if folder.is_symlink()):
            raise InputError(f"{folder} is a link to a folder that contains it: a loop. Remove the link.")
        if parts and (real in skip or (folder / OUTPUT_LEDGER).exists()):
            return
        limits.refuse_over(len(parts), limits.FOLDER_DEPTH, f"nested folders in {root}")
        with os.scandir(folder) as scan:
            found = sorted((entry for entry in scan if not _is_litter(entry.name)), key=lambda entry: entry.name)
        tree.files += len(found)
        limits.refuse_over(tree.files, limits.IMAGES, f"files in {root}")
        if not found and parts:
            tree.empty.append("/".join(parts))
        for entry in found:
            if entry.is_dir():
                visit(Path(entry.path), (*parts, entry.name), above | {real})
            elif _is_image(entry):
                tree.images[parts].append(entry.path)
            elif entry.is_symlink() and not entry.is_file():
                raise InputError(f"{entry.path} is a link to something that does not exist. Mend or remove it.")
            else:
                tree.others.append(Path(entry.path))

    try:
        visit(root, (), frozenset())
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return tree


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER or name.endswith(":Zone.Identifier")


def _is_image(entry: os.DirEntry[str]) -> bool:
    suffix = entry.name[entry.name.rfind(".") :].lower()
    if suffix in SUFFIXES:
        return True
    if suffix in _NEVER_IMAGES or suffix in VIDEO_SUFFIXES or not entry.is_file():
        return False
    from kdpipe.device.predict import open_image  # a cached run need not import NumPy

    try:  # downloads often lose their extension
        open_image(entry.path).close()
    except (OSError, ValueError):
        return False
    return True


def stem(path: str) -> str:
    """As Path.stem, at a fraction of its cost."""
    name = path.rpartition(os.sep)[2]
    return name.rpartition(".")[0] or name
