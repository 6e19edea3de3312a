"""Finds and deletes what no run needs any more."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from kdpipe.errors import KdpipeError
from kdpipe.files import CACHE_USES
from kdpipe.pipeline import records
from kdpipe.pipeline.store import STAGE_ID, Store

_PACK = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}\.npy")


@dataclass(frozen=True)
class Garbage:
    path: Path
    bytes: int


def collect(store: Store, delete: bool, unfinished: bool) -> list[Garbage]:
    """Keeps each name's latest run and latest delivered run and, unless `unfinished`, every run that can resume."""
    if not (store.root / "stages").is_dir():
        return []
    if not delete:
        return _find(store, unfinished)[0]
    with store.lock("gc"):
        if store.held("*-*") or store.held("run_*"):
            raise KdpipeError("A run is using this store, so nothing was deleted. Try again when it has ended.")
        garbage, outdated = _find(store, unfinished)
        for item in garbage:
            if item.path.parent == store.cache:
                item.path.unlink()
            elif item.path.parent.name == "stages":
                store.discard(item.path.name)
            else:
                shutil.rmtree(item.path)
            if not store.folder(item.path.name).exists():
                store.log(item.path.name).unlink(missing_ok=True)
        for path in outdated:
            path.unlink()
    return garbage


def _find(store: Store, unfinished: bool) -> tuple[list[Garbage], list[Path]]:
    runs = records.read_all(store)
    ids = {run["path"]: [stage["id"] for stage in run["stages"].values()] for run in runs}
    whole = {path for path, stages in ids.items() if all(store.folder(stage).exists() for stage in stages)}
    begun = {path for path, stages in ids.items() if any(store.partial(stage).exists() for stage in stages)}
    stopped = [run for run in runs if run["status"] in ("running", "interrupted", "failed") or run["path"] in begun]
    resumable = [run for run in stopped if run["path"] not in whole]
    ended = [run for run in runs if run not in resumable]
    delivered = [run for run in ended if run["status"] == "ok" and "report" in run["stages"] and run["path"] in whole]
    kept = [] if unfinished else resumable
    for among in (ended, [run for run in ended if "report" in run["stages"]], delivered):
        kept += {run["name"]: run for run in among}.values()
    needed = {stage for run in kept for stage in ids[run["path"]]}
    garbage = [
        Garbage(folder, sum(file.lstat().st_size for file in folder.rglob("*")))
        for folder in sorted([*store.root.glob("stages/*"), *store.root.glob("partial/*")])
        if STAGE_ID.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink()
        if folder.name not in needed or (folder.parent.name == "partial" and store.has(folder.name))
    ]
    return garbage + _unused_packs(store, needed), [run["path"] for run in runs if run not in kept]


def _unused_packs(store: Store, needed: set[str]) -> list[Garbage]:
    folders = [folder for stage in needed for folder in (store.folder(stage), store.partial(stage) / "out")]
    lists = filter(Path.is_file, (folder / CACHE_USES for folder in folders))
    used = {name for each in lists for name in each.read_text(errors="replace").split()}
    packs = (pack for pack in sorted(store.cache.glob("*.npy")) if _PACK.fullmatch(pack.name))
    return [Garbage(pack, pack.lstat().st_size) for pack in packs if pack.name not in used]
