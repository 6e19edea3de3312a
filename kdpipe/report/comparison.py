"""Compares finished runs. Validation accuracy ranks them; test accuracy is only shown."""

import json
import math
import statistics
from collections.abc import Sequence

from kdpipe.errors import some
from kdpipe.files import Json
from kdpipe.report.table import as_csv

PAGE = "comparison.html"
_COLUMNS = ("group", "name", "seed", "val", "test", "baseline", "latency_ms", "size_mb", "precision", "passed", "model")


def _run(result: Json) -> Json:
    details = result["details"]
    file, known = details["files"][details["precision"]], details["accuracy_known"]
    return {
        "name": result["name"],
        "seed": details["variant"]["seed"],
        "val": file["val"]["top1"],
        "test": file["top1"] if known else None,
        "baseline": result["accuracy"].get("baseline"),
        "latency_ms": file["latency"]["p50"],
        "size_mb": file["size_mb"],
        "precision": details["precision"],
        "passed": result["status"] == "ok",
        "model": result["model"],
    }


def _spread(values: list[float | None]) -> Json | None:
    known = [value for value in values if value is not None]
    return {"mean": statistics.fmean(known), "sd": statistics.stdev(known) if known[1:] else None} if known else None


def _group(results: list[Json]) -> Json:
    """Runs that differ by their seed alone."""
    by_seed = {result["details"]["variant"]["seed"]: _run(result) for result in results}
    runs, details = [by_seed[seed] for seed in sorted(by_seed)], results[0]["details"]
    words = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in details["variant"]["choice"].items()
        if key != "seed"
    ]
    stem = ", ".join(dict.fromkeys(run["name"].partition("/")[0] for run in runs))
    return {
        "name": ", ".join(words) or stem,
        "sweep": stem,
        "student": details["model"],
        "runs": runs,
        **{key: _spread([run[key] for run in runs]) for key in ("val", "test", "baseline")},
        **{key: statistics.median(run[key] for run in runs) for key in ("latency_ms", "size_mb")},
        "passed": all(run["passed"] for run in runs),
    }


def compare(results: Sequence[Json], unfinished: Sequence[str] = ()) -> Json:
    """`results` are what results.json holds."""
    by_settings: dict[str, list[Json]] = {}
    for result in results:
        by_settings.setdefault(result["details"]["variant"]["settings"], []).append(result)
    groups = sorted(map(_group, by_settings.values()), key=lambda group: (-group["val"]["mean"], group["latency_ms"]))
    several_sweeps, fastest = len({group["sweep"] for group in groups}) > 1, math.inf
    for group in groups:
        sweep = group.pop("sweep")
        group["name"] = f"{sweep}: {group['name']}" if several_sweeps and sweep != group["name"] else group["name"]
        group["pareto"], fastest = group["latency_ms"] < fastest, min(fastest, group["latency_ms"])
    notes = [f"These did not finish, and are left out: {some(unfinished)}."] if unfinished else []
    best = next((group for group in groups if group["passed"]), None)
    if len({result["details"]["variant"]["data"] for result in results}) > 1:
        notes, best = [*notes, "The runs have different images or splits, so none is recommended."], None
    elif any("generated" in {stage["name"] for stage in result["stages"]} for result in results):
        notes, best = (
            [*notes, "A data-free run is validated on its own generated images, so none is recommended."],
            None,
        )
    elif best:
        notes.append(
            f"Recommended: {best['name']}. Of those that meet every gate, it is the best on validation images."
        )
    else:
        notes.append("None meets every gate with every seed, so none is recommended.")
    if len({result["details"]["hardware"] for result in results}) > 1:
        notes.append("The latencies come from different hardware.")
    for group in groups:
        group["recommended"] = group is best
    return {"groups": groups, "recommended": best and max(best["runs"], key=lambda run: run["val"]), "notes": notes}


def files(compared: Json, title: str) -> dict[str, bytes]:
    from kdpipe.report.templating import templates

    rows = [[(run | {"group": g["name"]})[key] for key in _COLUMNS] for g in compared["groups"] for run in g["runs"]]
    page = templates.get_template(PAGE).render(compared, title=title, plot=_plot(compared["groups"]))
    return {
        PAGE: page.encode(errors="replace"),
        "comparison.csv": as_csv(_COLUMNS, rows),
        "comparison.json": json.dumps(compared, indent=1).encode(),
    }


def _axis(values: list[float], least_step: float) -> tuple[list[float], list[tuple[float, str]]]:
    """Each value's place from 0 to 1, and round ticks around them all."""
    rough = max((max(values) - min(values)) / 4, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(min(values) / step)
    count = max(1, math.ceil(max(values) / step - 1e-9) - first)
    ticks = [(number / count, f"{(first + number) * step:.6g}") for number in range(count + 1)]
    return [(value / step - first) / count for value in values], ticks


def _plot(groups: list[Json]) -> Json:
    xs, x_ticks = _axis([group["latency_ms"] for group in groups], 0.001)
    ys, y_ticks = _axis([100 * group["val"]["mean"] for group in groups], 0.1)
    return {"points": list(zip(xs, ys, groups, strict=True)), "x_ticks": x_ticks, "y_ticks": y_ticks}
