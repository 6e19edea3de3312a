"""Writes the images to label as a list and as a page, beside the spec. No label that is there already is lost."""

import base64
import csv
import hashlib
import io
import itertools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from kdpipe.data.listing import Entry
from kdpipe.data.tables import names_image, read_tables
from kdpipe.errors import InputError
from kdpipe.facts.data import DataFacts, Source
from kdpipe.files import Json, file_digest, write_atomically
from kdpipe.record import Built
from kdpipe.report.table import as_text
from kdpipe.specs.fields import locate
from kdpipe.specs.model import Spec
from kdpipe.stages.guesses import Pick, PickFacts

LIST, PAGE, _PICTURES, _SAVED = "to-label.csv", "to-label.html", "picked", "labels.csv"
_COLUMNS = ("image", "label", "guess", "probability")
_SIGNATURE = '<meta name="generator" content="kdpipe">'


class Row(NamedTuple):
    image: str
    label: str
    split: str = ""
    group: str = ""


class Worksheet:
    def __init__(self, folder: Path, spec: Spec, entries: list[Entry]) -> None:
        """`entries` are the labelled images of data.path."""
        self.folder, self.spec = folder, spec
        if any(entry.format != "image" for entry in entries):
            raise InputError("data.path holds packed images, which a list of labels cannot name. Use image files.")
        page = folder / PAGE
        self._old_page = page.read_text(encoding="utf-8", errors="replace") if page.exists() else _SIGNATURE
        if _SIGNATURE not in self._old_page:
            raise InputError(f"kdpipe did not write {page}. Move it away.")
        known = {os.path.normpath(entry.path): entry for entry in entries}
        # The page's last file may not be in the spec yet, and the next one will replace it.
        saved = {} if self._is_source(_SAVED) else self._labels_in(_SAVED) or {}
        if (listed := self._labels_in(LIST)) is None:
            raise InputError(
                f'{folder / LIST} lacks the columns "image" and "label". Restore them, or rename the file.'
            )
        self._waiting = {path: label for path, label in saved.items() if path not in known}
        self._typed = {
            path: label
            for path, label in listed.items()
            if self._is_source(LIST) or path not in known or known[path].label != label
        }
        self._waiting |= self._typed
        known |= {path: known.get(path, Entry(path))._replace(label=label) for path, label in self._waiting.items()}
        self._earlier = [Row(self._relative(e.path), e.label, e.split, e.group) for e in known.values()]

    @property
    def waiting(self) -> list[str]:
        """The images that have a label which the spec may not know of yet, each as `Pick.digest` would name it."""
        files = filter(Path.is_file, map(Path, self._waiting))
        return sorted({path.stem if path.parent == self.folder / _PICTURES else file_digest(path) for path in files})

    def _is_source(self, name: str) -> bool:
        return bool(self.spec.data.path and Path(self.spec.data.path).resolve() == (self.folder / name).resolve())

    def _labels_in(self, name: str) -> dict[str, str] | None:
        """By path. None if the file has other columns than those that were written."""
        if not (path := self.folder / name).exists():
            return {}
        rows = [row.cells for row in read_tables(path, [names_image])[0].rows]
        header = [cell.lower() for cell in rows[0]] if rows else []
        if rows and not {"image", "label"} <= set(header):
            return None
        records = [{column: cell for column, cell in zip(header, cells, strict=False) if cell} for cells in rows[1:]]
        labelled = (each for each in records if {"image", "label"} <= each.keys())
        return {os.path.normpath(locate(each["image"], self.folder)): each["label"] for each in labelled}

    def _is_untouched(self) -> bool:
        return file_digest(self.folder / LIST) in self._old_page

    def _relative(self, path: str) -> str:
        """From the spec's folder. It begins with nothing that a spreadsheet would run."""
        name = os.path.relpath(path, self.folder) if Path(path).drive == self.folder.drive else path
        return re.sub(r"\A(?=[\s=+@#-])", "./", Path(name).as_posix())

    def write(self, stage: Built[PickFacts], source: Source, data: DataFacts) -> tuple[Json, list[str]]:
        """Gives the result's details, and notes."""
        from kdpipe.report.templating import templates

        paths, notes = {digest: path for digest, path, *_ in reversed(source.rows)}, []
        picks = {self._relative(paths.get(p.digest) or self._save_picture(stage, p)): p for p in stage.facts.picks}
        rows = [(self._relative(path), label, "", "") for path, label in self._typed.items()]
        rows += [(image, "", as_text(pick.guess), as_text(pick.probability)) for image, pick in picks.items()]
        csv.writer(text := io.StringIO()).writerows([_COLUMNS, *rows])
        content = text.getvalue().encode("utf-8-sig", errors="surrogateescape")
        if (old := self.folder / LIST).exists() and not self._is_untouched():
            kept = next(p for n in itertools.count(1) if not (p := old.with_suffix(f".{n}.csv")).exists())
            write_atomically(kept, old.read_bytes())
            notes.append(f"{LIST} had been edited. That version is now {kept.name}, and its labels are kept.")
        advice = self._advice(data.classes)
        page = templates.get_template("label.html").render(
            signature=_SIGNATURE,
            list_digest=hashlib.sha256(content).hexdigest(),
            advice=advice,
            work={
                "saved": _SAVED,
                "classes": data.classes,
                "earlier": self._earlier,
                "picks": [vars(pick) | {"image": image, "picture": _url(stage, pick)} for image, pick in picks.items()],
            },
        )
        write_atomically(self.folder / LIST, content)
        write_atomically(self.folder / PAGE, page.encode(errors="replace"))
        listed = [{"image": image, "guess": p.guess, "probability": p.probability} for image, p in picks.items()]
        has_others = len(self._earlier) > len(self._typed)
        by_hand = "add its rows to your other labels" if has_others else "name it in that file's place"
        following = f"Label them on the page, and save {_SAVED}. {advice} Or fill in the list, and {by_hand}."
        return {"list": str(self.folder / LIST), "picks": listed, "next": following}, notes

    def _save_picture(self, stage: Built[PickFacts], pick: Pick) -> str:
        """For a frame or a packed image, which has no file for a list to name."""
        (path := self.folder / _PICTURES / f"{pick.digest}.png").parent.mkdir(exist_ok=True)
        write_atomically(path, (stage.folder / f"{pick.digest}.png").read_bytes())
        return str(path)

    def _advice(self, classes: list[str]) -> str:
        advice = f'Put it beside the spec, and set data.path to "{_SAVED}"'
        if self.spec.data.classes or self.spec.data.path:
            return f"{advice}."
        # Or the classes would be those that happen to have a label.
        names = json.dumps(classes, ensure_ascii=False) if len(classes) <= 20 else "the classes that you need"
        return f"{advice} and data.classes to {names}."


def _url(stage: Built[PickFacts], pick: Pick) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode((stage.folder / f'{pick.digest}.jpg').read_bytes()).decode()}"
