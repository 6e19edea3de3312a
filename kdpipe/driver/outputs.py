"""The output folder. It holds copies, and a ledger of what kdpipe wrote, so that nothing else is ever replaced."""

import contextlib
import hashlib
import itertools
from pathlib import Path

from filelock import FileLock

from kdpipe.errors import InputError, KdpipeError, some
from kdpipe.files import OUTPUT_LEDGER, TEMPORARY_SUFFIX, Json, file_digest, read_json, write_atomically, write_json

_FOLDERS = ("bundle", "rejected", "previous", "candidates")
_MODELS = ("student.onnx", "student.float.onnx", "student.int8.onnx")
_BUNDLE = (*_MODELS, "predict.py", "labels.txt", "reference.json", "MODEL_CARD.md")
_DELIVERED = "bundle/student.onnx"
_USUAL = ("report.html", "results.json", "predictions.csv", *(f"{f}/{n}" for f in _FOLDERS[:3] for n in _BUNDLE))


def _writing_order(name: str) -> tuple[bool, ...]:
    """A spreadsheet may hold a CSV file open, which should stop the change before it begins.

    The old bundle is then saved before it is touched, and its model goes first, so that a rerun after a kill does not
    save a mixture over it.
    """
    return not name.endswith(".csv"), not name.startswith("previous/"), name != _DELIVERED


def _replace(temporary: Path, path: Path) -> None:
    try:
        temporary.replace(path)
    except PermissionError:  # the folder took the temporary file, so it is this one that is held: as on Windows
        raise KdpipeError(f"{path} cannot be replaced. If another program has it open, close it there.") from None


class Outputs:
    def __init__(self, root: Path) -> None:
        self.root = root

    def check(self, names: tuple[str, ...] = _USUAL) -> None:
        """Refuses a folder in which someone else's files have the names that kdpipe writes."""
        ledger = read_json(self.root / OUTPUT_LEDGER)
        folders = [self.root, *self.root.parents, *(self.root / name for name in _FOLDERS)]
        blocked = [path for path in folders if path.exists() and not path.is_dir()]
        blocked += [self.root / name for name in names if name not in ledger and (self.root / name).exists()]
        if blocked:
            raise InputError(f"kdpipe did not write {some(map(str, blocked), 3)}. Move that away, or use --out.")

    def write(self, files: dict[str, bytes], replacing: tuple[str, ...] = ()) -> list[str]:
        """Writes `files`, and removes kdpipe's other files from the folders in `replacing`. Returns notes."""
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / ".kdpipe.lock"):
            ledger, notes = read_json(self.root / OUTPUT_LEDGER), []
            if previous := self._bundle_replaced_by(files, ledger):
                files, replacing = files | previous, (*replacing, "previous")
                notes.append(f"The bundle that this run replaced is now in {self.root / 'previous'}.")
            self.check(tuple(files))
            wanted = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            stale = [n for n in ledger if n not in files and str(Path(n).parent) in replacing]
            found = {name: file_digest(self.root / name) for name in [*files, *stale] if (self.root / name).is_file()}
            changed = sorted((name for name in files if found.get(name) != wanted[name]), key=_writing_order)
            notes += [self._keep_edit(name) for name in found if found[name] not in (*ledger[name], wanted.get(name))]
            # Both versions count as ours until the change is complete, and the disk must take every new file first.
            write_json(self.root / OUTPUT_LEDGER, ledger | {n: [*ledger.get(n, []), wanted[n]] for n in changed})
            staged = {name: (self.root / name).with_name(f".{Path(name).name}{TEMPORARY_SUFFIX}") for name in changed}
            for name, temporary in staged.items():
                temporary.parent.mkdir(exist_ok=True)
                write_atomically(temporary, files[name])
            for name, temporary in staged.items():
                _replace(temporary, self.root / name)
            for name in stale:
                (self.root / name).unlink(missing_ok=True)
            for folder in (self.root, *(self.root / name for name in replacing)):
                for leftover in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                    leftover.unlink()
                with contextlib.suppress(OSError):
                    folder.rmdir()  # if it is empty
            kept = {name: digests for name, digests in ledger.items() if name not in stale}
            write_json(self.root / OUTPUT_LEDGER, kept | {name: [digest] for name, digest in wanted.items()})
        return notes

    def _bundle_replaced_by(self, files: dict[str, bytes], ledger: Json) -> dict[str, bytes]:
        """The present bundle, under the names that keep it, if `files` hold another model."""
        model = self.root / _DELIVERED
        if _DELIVERED not in files or not model.is_file() or model.read_bytes() == files[_DELIVERED]:
            return {}
        if file_digest(model) not in ledger.get(_DELIVERED, []):  # an edit, which is kept where it is
            return {}
        paths = [self.root / name for name in ledger if name.startswith("bundle/")]
        return {f"previous/{path.name}": path.read_bytes() for path in paths if path.is_file()}

    def _keep_edit(self, name: str) -> str:
        path = self.root / name
        kept = next(p for n in itertools.count(1) if not (p := path.with_name(f"{path.name}.edited-{n}")).exists())
        path.rename(kept)
        return f"{path} had been edited. That version is now {kept.name}."
