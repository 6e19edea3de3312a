"""Pins every stage's key and a numeric summary of its result. To record them again, in the repository's root:

    python tests/pins.py

A store trusts a key to stand for one result, so recording refuses a changed result under an unchanged key.
"""

import hashlib
import json
import math
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from pinned_runs import RUNS, opened
from safetensors.numpy import load_file

PINNED = Path(__file__).with_name("pinned.json")
RECORD_AGAIN = "record again with `python tests/pins.py`"

# Timings, the machine's names, digests of rounded numbers, and sizes that move with the exporter's version.
UNSTEADY_FACTS = {"seconds", "p50", "p95", "quiet", "hardware", "host", "onnxruntime", "sha256", "checksums"}
UNSTEADY_FACTS |= {"parity_gap", "size_mb"}
UNPINNED_FILES = ("facts.json", "cache.txt")  # the second holds digests of numbers
TIMED_FACTS = re.compile(r"latency_ms\.\w+")
# These settings say which machine did the timing. A key that holds them is pinned without them.
MACHINE_SETTINGS = {"processor", "onnxruntime"}
# The next stages' keys hold what matters of these stages' facts, so their fields' names are free.
PINNED_BY_VALUES = ("resolve", "resolve_teacher", "augment")

TOLERANCE, LEAST_DIFFERENCE = 1e-3, 1e-5
# A last bit that differs in a float can move an integer by a whole step, and the shortest data-free run has 120 rounds.
LOOSE_TOLERANCE, LOOSE_STAGES = 2e-2, ("quantize", "bundle", "report", "generated")


def flattened(value, path=""):
    """Each leaf by its dotted path. A list of plain values is one leaf."""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    return {k: v for key, item in value.items() for k, v in flattened(item, f"{path}.{key}".lstrip(".")).items()}


def as_list(value):
    return value if isinstance(value, list) else [value]


def rounded(value):
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def summary_of_facts(facts, kind):
    kept = {
        path: rounded(value)
        for path, value in flattened(facts).items()
        if UNSTEADY_FACTS.isdisjoint(path.split("."))
        and not TIMED_FACTS.fullmatch(path)
        and value not in (None, "", [])
        and path != "why"  # sentences may quote timings
        and not (path.endswith("notes") and kind in ("latency", "report"))
    }
    if kind in PINNED_BY_VALUES:
        values = [item for value in kept.values() for item in as_list(value) if item]
        return {"values": sorted(item for item in values if type(item) in (int, float))}
    return {path: len(value) if path.endswith("notes") else value for path, value in kept.items()}


def summary_of_array(array):
    """Its size, its magnitude, and a weighted magnitude that notices signs and order."""
    values = np.asarray(array, float).ravel()
    if not values.size:
        return [0]
    wave = 1 + np.cos(np.arange(values.size) * 2.4)
    return rounded([values.size, float(np.sqrt(np.mean(values**2))), float(np.mean(np.maximum(values, 0) * wave))])


def summary_of_onnx(path):
    import onnxruntime  # once its telemetry is off

    model, session = onnx.load(path), onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (image,) = session.get_inputs()
    shape = [side if isinstance(side, int) else 1 for side in image.shape]
    pixels = np.random.RandomState(0).randint(0, 256, shape).astype("u1" if "uint8" in image.type else "f4")
    outputs = zip(session.get_outputs(), session.run(None, {image.name: pixels}), strict=True)
    return {
        "versions": [model.ir_version, *(each.version for each in model.opset_import)],
        "input": f"{image.name} {image.type} {image.shape}",
        "metadata": sorted(entry.key for entry in model.metadata_props),
    } | {output.name: summary_of_array(values) for output, values in outputs}


def summary_of_file(path):
    match path.suffix:
        case ".safetensors":
            state = load_file(path)
            return summary_of_array(np.concatenate([[], *(state[key].ravel() for key in sorted(state))]))
        case ".npy":
            array = np.load(path)
            return {name: summary_of_array(array[name]) for name in array.dtype.names or ()} or summary_of_array(array)
        case ".npz":
            with np.load(path) as arrays:
                return {name: summary_of_array(array) for name, array in arrays.items()}
        case ".onnx":
            return summary_of_onnx(path)
    text = path.read_text(encoding="utf-8")
    match path.suffix:
        case ".md" | ".html":  # their sentences quote timings, and their figures are in the facts
            return re.findall(r"(?m)(?:^#+ |<h[23][^>]*>)([^<\n]+)", text)
        case ".csv" | ".json":
            return [*summary_of_array(re.findall(r"(?<![\w.])\d+\.\d+", text)), len(text.splitlines())]
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def pin_of(folder, pins):
    """Of a built stage. `pins` has those of its inputs, by their folders' keys."""
    manifest, kind = json.loads((folder / "manifest.json").read_bytes()), folder.name.rpartition("-")[0]
    settings = flattened(manifest["settings"])
    steady = {path: value for path, value in settings.items() if MACHINE_SETTINGS.isdisjoint(path.split("."))}
    inputs = {role: pins[key] for role, key in manifest["inputs"].items()}
    pin = {"task": manifest["task"], "revision": manifest["revision"], "settings": steady, "inputs": inputs}
    name = folder.name
    if steady != settings or any("~" in each for each in inputs.values()):
        name = f"{kind}~{hashlib.sha256(json.dumps(pin, sort_keys=True).encode()).hexdigest()[:24]}"
    files = {file: summary_of_file(folder / file) for file in manifest["files"] if file not in UNPINNED_FILES}
    result = summary_of_facts(json.loads((folder / "facts.json").read_bytes()), kind) | flattened(files)
    return name, pin | {"result": result}


def measure(project, name):
    """A run's stage ids by name, and the pins of those that are built, by id."""
    ids, pins, names = {}, {}, {}
    for stage, stage_id in project.build(RUNS[name]).items():
        kind, _, key = stage_id.rpartition("-")
        if (project.stages / stage_id).is_dir():
            ids[stage], pin = pin_of(project.stages / stage_id, names)
            names[key], pins[ids[stage]] = ids[stage], pin
        elif kind not in ("latency", "bundle", "report"):  # these keys hold the machine, and need a manifest
            ids[stage] = stage_id
    return ids, pins


def is_close(old, new, tolerance):
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(is_close(a, b, tolerance) for a, b in zip(old, new, strict=True))
    if isinstance(old, float) and isinstance(new, int | float):
        return math.isclose(old, new, rel_tol=tolerance, abs_tol=LEAST_DIFFERENCE * tolerance / TOLERANCE)
    return old == new


def changed_results(stage_id, old, new):
    """A new fact is no change, since code must cope with older stores that lack it."""
    is_loose = stage_id.startswith(LOOSE_STAGES) or old["result"].get("packed") or "samples.npz.pixels" in old["result"]
    tolerance = LOOSE_TOLERANCE if is_loose else TOLERANCE
    return [
        f"{path}: {value} -> {new['result'].get(path)}"
        for path, value in old["result"].items()
        if not is_close(value, new["result"].get(path), tolerance)
    ]


def changed_ingredients(old, new):
    old, new = (flattened({key: value for key, value in pin.items() if key != "result"}) for pin in (old, new))
    return [
        f"{path}: {old.get(path, 'absent')} -> {new.get(path, 'absent')}"
        for path in old | new
        if json.dumps(old.get(path, "absent")) != json.dumps(new.get(path, "absent"))
    ]


def listed(heading, lines, most=8):
    return "\n    ".join([heading, *lines[:most], *([f"and {len(lines) - most} more"] if lines[most:] else [])])


def stale_results(pins, recorded):
    """A message for each stage that gives another result under its recorded key."""
    changes = {key: changed_results(key, recorded[key], pin) for key, pin in pins.items() if key in recorded}
    messages = []
    for key in (key for key, lines in changes.items() if lines):
        causes = [role for role, other in pins[key]["inputs"].items() if changes.get(other)]
        advice = (
            f"so does its input {causes[0]}"
            if causes
            else f"raise the revision of {pins[key]['task']}, then record again"
        )
        messages.append(listed(f"{key} gives another result under the same key: {advice}.", changes[key]))
    return messages


def moved_keys(ids, pins, recorded_ids, recorded):
    """A message for each stage whose key is not the recorded one, with why, and what became of its result."""
    messages = []
    for stage in recorded_ids | ids:
        old, new = recorded_ids.get(stage), ids.get(stage)
        if old != new:
            lines = []
            if old in recorded and new in pins:
                results = changed_results(new, recorded[old], pins[new])
                lines = [listed("its ingredients:", changed_ingredients(recorded[old], pins[new]))]
                lines.append(listed("ITS RESULT CHANGED:", results) if results else "its result is the same")
            messages.append("\n  ".join([f"{stage}: {old} -> {new}", *lines]))
    return messages


def record(measured, path=PINNED):
    """`measured` has each run's ids and pins. Writes one run or stage a line, and only where something has changed."""
    before = json.loads(path.read_bytes()) if path.exists() else {"runs": {}, "stages": {}}
    pins = {key: pin for _, some in measured.values() for key, pin in some.items()}
    if stale := stale_results(pins, before["stages"]):
        sys.exit("\n".join([*stale, "Nothing was recorded."]))
    for name, (ids, _) in measured.items():
        for message in moved_keys(ids, pins, before["runs"].get(name, ids), before["stages"]):
            print(f"{name}, {message}")
    # Recorded numbers stay, or small changes could add up unseen.
    for key in pins.keys() & before["stages"].keys():
        pins[key] = pins[key] | {"result": pins[key]["result"] | before["stages"][key]["result"]}
    parts = {"runs": {name: ids for name, (ids, _) in measured.items()}, "stages": pins}
    blocks = [
        f'"{part}": {{\n' + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in entries.items()) + "\n}"
        for part, entries in parts.items()
    ]
    path.write_bytes(("{\n" + ",\n".join(blocks) + "\n}\n").encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, opened(Path(scratch)) as project:
        record({name: measure(project, name) for name in RUNS})
