"""What the store remembers of each run: for `plan` to say what changed, and for `gc` to know what is needed."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator

from kdpipe.files import Json, digest_of, read_json, write_json
from kdpipe.pipeline.stage import AnyStage
from kdpipe.pipeline.store import Store

_DIGEST = re.compile(r"[0-9a-f]{24}")


def read_all(store: Store) -> list[Json]:
    """Oldest first. Each record gains its `path`."""
    records = [read_json(path) | {"path": path} for path in store.root.glob("runs/*.json")]
    complete = [record for record in records if {"name", "time", "status", "stages"} <= record.keys()]
    return sorted(complete, key=lambda record: record["time"])


def write(store: Store, name: str, status: str, stages: Iterable[AnyStage]) -> None:
    """Each graph has a record of its own, so that a quick trial does not erase that of a finished or resumable run."""
    by_name = {stage.name: {"id": stage.id, **stage.ingredients} for stage in stages}
    path = store.root / "runs" / f"{digest_of([name, by_name])[:24]}.json"
    write_json(path, {"name": name, "time": time.time(), "status": status, "stages": by_name})


def last_stages(store: Store) -> dict[str, Json]:
    """By a run's name, each stage as the latest run of that name to reach it had it."""
    stages: dict[str, Json] = {}
    for run in read_all(store):
        stages.setdefault(run["name"], {}).update(run["stages"])
    return stages


@contextlib.contextmanager
def present(store: Store) -> Iterator[None]:
    """Tells `gc` that a run is using the store."""
    lock = store.lock(f"run_{uuid.uuid4().hex}")
    with store.lock("gc"):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            (store.root / lock.lock_file).unlink()


def why_pending(stage: AnyStage, before: Json | None, store: Store) -> str:
    if store.partial(stage.id).exists():
        return "running now" if store.is_held(stage.id) else "resumes where it stopped"
    if store.folder(stage.id).exists():
        return "its stored files are damaged"
    if not before or before["id"] == stage.id:
        return "not built yet"
    now = json.loads(json.dumps(stage.ingredients))
    if before["revision"] != now["revision"]:
        return "kdpipe's code for it changed"
    old, new = _flat(before["settings"]), _flat(now["settings"])
    changes = [_change(key, old.get(key), new.get(key)) for key in sorted(old | new) if old.get(key) != new.get(key)]
    inputs = [
        name for name in before["inputs"] | now["inputs"] if before["inputs"].get(name) != now["inputs"].get(name)
    ]
    names = dict.fromkeys(stage.needs[role].name if role in stage.needs else role for role in inputs)
    return "; ".join(changes[:3] + ([f"{', '.join(names)} changed"] if names else [])) or "its method changed"


def _flat(settings: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in settings.items():
        if key == "methods":
            flat |= {f"{prefix}method": " + ".join(part["method"] for part in value)}
            flat |= {f"{part['method']}.{name}": given for part in value for name, given in part["options"].items()}
            continue
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _change(key: str, old: object, new: object) -> str:
    shown = f"{json.dumps(old)} -> {json.dumps(new)}"
    return f"{key} changed" if len(shown) > 90 or _DIGEST.search(shown) else f"{key}: {shown}"
