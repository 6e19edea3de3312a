"""Rows that are computed once for each image, whichever stage asks for them. docs/store.md gives the format."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from kdpipe.files import CACHE_USES, digest_of, file_digest
from kdpipe.job import Array, Job

_ROWS_A_COPY = 1024


def cached_rows(
    job: Job, kind: str, keys: Array, path: Path, compute: Callable[[Array], Array], *, label: str, chunk: int
) -> Array:
    """Fills an .npy file with a row for each of `keys`. `compute` gets the positions of those that the cache lacks.

    `kind` is a digest of all else that a row depends on.
    """
    names = job.team.share(lambda: [pack.name for pack in _intact_packs(job.cache, kind)])
    packs = {name: np.load(job.cache / name, mmap_mode="r") for name in names}
    distinct, first = np.unique(keys, return_index=True)
    known = np.concatenate([keys[:0], *(pack["key"] for pack in packs.values())])
    if len(missing := np.sort(first[~np.isin(distinct, known)])):
        name = _add_pack(job, kind, keys, missing, compute, label, chunk)
        packs[name] = np.load(job.cache / name, mmap_mode="r")

    stored, sizes = np.concatenate([pack["key"] for pack in packs.values()]), [len(pack) for pack in packs.values()]
    order = np.argsort(stored, kind="stable")
    places = order[np.searchsorted(stored, keys, sorter=order)]
    owners = np.searchsorted(np.cumsum(sizes), places, side="right")
    places -= np.cumsum([0, *sizes])[owners]
    values = [pack["value"] for pack in packs.values()]
    with (job.out / CACHE_USES).open("a") as uses:
        uses.writelines(f"{list(packs)[owner]}\n" for owner in np.unique(owners))

    def block(start: int, stop: int) -> Array:
        return np.stack([values[owners[row]][places[row]] for row in range(start, stop)])

    shape = (len(keys), *values[0].shape[1:])
    return job.rows(path, shape, values[0].dtype, block, label=label, chunk=_ROWS_A_COPY)


def _name(kind: str, pack: Path) -> str:
    return f"{kind[:24]}-{file_digest(pack)[:24]}.npy"


def _intact_packs(cache: Path, kind: str) -> list[Path]:
    return [pack for pack in sorted(cache.glob(f"{kind[:24]}-*.npy")) if pack.name == _name(kind, pack)]


def _add_pack(
    job: Job, kind: str, keys: Array, missing: Array, compute: Callable[[Array], Array], label: str, chunk: int
) -> str:
    first = compute(missing[:chunk])
    record = np.dtype([("key", keys.dtype), ("value", first.dtype, first.shape[1:])])

    def block(start: int, stop: int) -> Array:
        records = np.empty(stop - start, record)
        records["key"], records["value"] = keys[missing[start:stop]], compute(missing[start:stop]) if start else first
        return records

    # Named by what it is to hold, since another stage may have added rows since the last attempt.
    path = job.scratch / f"{digest_of([kind, keys[missing].tolist()])[:24]}.npy"
    job.rows(path, [len(missing)], record, block, label=label, chunk=chunk)

    job.team.gather(None)  # everyone has let go of the file

    def publish() -> str:
        job.cache.mkdir(exist_ok=True)
        return path.replace(job.cache / _name(kind, path)).name

    return job.team.share(publish)
