"""Lists files that each hold many images: .npz, Parquet, IDX and CIFAR's batches."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from kdpipe.data.listing import IGNORED, Entry, Listing, SplitNames, split_named, split_within, unknown_split
from kdpipe.errors import InputError, some

_PACKED = {
    "npz": r".*\.npz",
    "parquet": r".*\.parquet",
    "idx": r".*(images|labels)[-.]idx[13]-ubyte(\.gz)?",
    "cifar": r"(data_batch_\d+|test_batch|train|test)\.bin|batches\.meta\.txt|fine_label_names\.txt",
}
_SHARD = re.compile(r"(.*?)[-_.]?(\d+)-of-(\d{1,6})\b.*")


def packed_format(path: Path) -> str:
    return next((name for name, pattern in _PACKED.items() if re.fullmatch(pattern, path.name.lower())), "")


def with_fellows(path: Path) -> list[Path]:
    """A file, and those that hold its labels or their names."""
    if packed_format(path) in ("npz", "parquet"):
        return [path]
    fellows = [file for file in path.parent.iterdir() if packed_format(file) == packed_format(path)]
    return [file for file in fellows if _set_name(file) == _set_name(path) or file.suffix == ".txt"]


def _set_name(path: Path) -> str:
    """What a file shares with its labels file and its unpacked copy."""
    return re.sub(r"(images|labels)[-.]idx.*", "", str(path))


def list_packs(files: list[Path], root: Path, splits: SplitNames) -> Listing:
    formats = {packed_format(file) for file in files}
    kind = min(formats)
    listing = Listing(f"{kind} files")
    for file in sorted(files):
        name = str(file.relative_to(root)).lower()
        split = "" if kind == "npz" else split_within(name.removesuffix(file.suffix), splits)
        # The role is part of the key, so that two files cannot swap places unnoticed.
        is_labels = kind == "idx" and "labels" in re.split(r"[-_./\\]", name)
        role = "labels" if is_labels else "names" if file.suffix == ".txt" else ""
        if split == IGNORED:
            listing.leave_out("files that data.splits ignores", [str(file)])
        else:
            listing.entries.append(Entry(str(file), role, split, format=kind))
    if formats == {"parquet"}:
        _refuse_unknown_splits(listing.entries, root, splits)
    # Shards of one split lie in one folder; IDX and .npz files are never sharded.
    sharded = kind in ("parquet", "cifar")
    images = [entry for entry in listing.entries if not entry.label]
    sets = {(e.split, str(Path(e.path).parent) if sharded else _set_name(Path(e.path))) for e in images}
    if len(formats) > 1 or (len(sets) > len({split for split, _ in sets}) and not splits):
        shown = some(str(file.relative_to(root)) for file in sorted(files))
        raise InputError(f"{root} holds several data sets ({shown}). Name the folder or file of the one to use.")
    return listing


def _refuse_unknown_splits(entries: list[Entry], root: Path, splits: SplitNames) -> None:
    """Beside named splits or other sets of shards, a file of an unknown name may be a test set."""

    def name(file: Path) -> str:
        shard = _SHARD.fullmatch(file.name)
        stem = shard[1] if shard else re.sub(r"[-_.]?\d+(?:[-_][-\w]*)?\Z", "", file.stem)
        return file.parent.name if stem in ("", "data", "part") and file.parent != root else stem

    unknown = {name(Path(entry.path)): entry.path for entry in entries if not entry.split}
    sets = {(shard[1], e.split): e.path for e in entries if e.split and (shard := _SHARD.fullmatch(Path(e.path).name))}
    sharing = Counter(split for _, split in sets)
    # test_hard beside test is a split of its own.
    unknown |= {n: path for (n, split), path in sets.items() if sharing[split] > 1 and not split_named(n, splits)}
    are_shards = any(_SHARD.fullmatch(Path(path).name) for path in unknown.values())
    if unknown and (any(entry.split for entry in entries) or (len(unknown) > 1 and are_shards)):
        raise unknown_split(unknown[min(unknown)], min(unknown))


def refuse_missing_shards(files: list[Path]) -> None:
    numbers = defaultdict(set)
    for file in files:
        if shard := _SHARD.fullmatch(file.name):
            numbers[file.parent, shard[1], int(shard[3])].add(int(shard[2]))
    for (folder, name, count), found in numbers.items():
        first = int(count in found)
        if missing := sorted(set(range(first, first + count)) - found):
            raise InputError(
                f'{folder} lacks {len(missing)} of the {count} shards of "{name}": {some(f"{n:05}" for n in missing)}. '
                "Download the missing shards or, to use a part of the set, name one file as data.path."
            )
