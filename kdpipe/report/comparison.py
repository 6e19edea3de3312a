"""Compares finished runs. Validation scores rank them and judge their gates; test scores are only shown."""

import json
import math
import statistics
from collections.abc import Sequence

from kdpipe.errors import some
from kdpipe.facts.delivery import BundleFacts
from kdpipe.files import Json
from kdpipe.record import from_json
from kdpipe.report import verdict
from kdpipe.report.table import as_csv
from kdpipe.specs.model import Gates

PAGE = "comparison.html"
_COLUMNS: tuple[str, ...]
_COLUMNS = ("group", "name", "seed", "val", "test", "baseline", "latency_ms", "size_mb", "precision", "passed", "model")
_COLUMNS += ("val_balanced", "eligible")


def _lacks_validation_recall(details: Json) -> bool:
    return "limits" not in details and any(gate["name"].startswith("min_recall") for gate in details["gates"])


def _run(result: Json) -> Json:
    details = from_json(BundleFacts, result["details"])
    file = details.files[details.precision]
    # Older results list only each gate's outcome.
    limits = details.limits or Gates(**{g.name: g.limit for g in details.gates if g.name in Gates.model_fields})
    return {
        "name": result["name"],
        "seed": result["details"]["variant"]["seed"],
        "val": file.val.top1,
        "val_balanced": file.val.balanced_accuracy,
        "test": file.top1 if details.accuracy_known else None,
        "baseline": result["accuracy"].get("baseline"),
        "latency_ms": file.latency and file.latency.p50,
        "size_mb": file.size_mb,
        "precision": details.precision,
        "passed": result["status"] == "ok",
        "eligible": verdict.holds_on_validation(file, limits, result["details"]["classes"]),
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
        **{key: _spread([run[key] for run in runs]) for key in ("val", "val_balanced", "test", "baseline")},
        **{key: statistics.median(run[key] for run in runs) for key in ("latency_ms", "size_mb")},
        **{key: all(run[key] for run in runs) for key in ("passed", "eligible")},
    }


def compare(results: Sequence[Json], unfinished: Sequence[str] = ()) -> Json:
    """`results` are what results.json holds."""
    by_settings: dict[str, list[Json]] = {}
    for result in results:
        by_settings.setdefault(result["details"]["variant"]["settings"], []).append(result)
    # Older results do not say. On balanced data the two scores all but agree.
    unbalanced = any(result["details"].get("unbalanced", True) for result in results)
    score, score_name = ("val_balanced", "balanced accuracy") if unbalanced else ("val", "accuracy")
    if by_teacher := any("val" in result["details"].get("guessed", ()) for result in results):
        score_name = "agreement with the teacher"
    groups = sorted(map(_group, by_settings.values()), key=lambda group: (-group[score]["mean"], group["latency_ms"]))
    several_sweeps, fastest = len({group["sweep"] for group in groups}) > 1, math.inf
    for group in groups:
        sweep = group.pop("sweep")
        group["name"] = f"{sweep}: {group['name']}" if several_sweeps and sweep != group["name"] else group["name"]
        group["pareto"], fastest = group["latency_ms"] < fastest, min(fastest, group["latency_ms"])
    notes = [f"These did not finish, and are left out: {some(unfinished)}."] if unfinished else []
    best = next((group for group in groups if group["eligible"]), None)
    if len({result["details"]["variant"]["data"] for result in results}) > 1:
        notes, best = [*notes, "The runs have different images or splits, so none is recommended."], None
    elif any("generated" in {stage["name"] for stage in result["stages"]} for result in results):
        notes = [*notes, "A data-free run is validated on its own generated images, so none is recommended."]
        best = None
    elif by_teacher and len({s["id"] for result in results for s in result["stages"] if s["name"] == "guesses"}) > 1:
        notes = [*notes, "The runs are validated on the answers of different teachers, so none is recommended."]
        best = None
    elif best:
        notes.append(
            f"Recommended: {best['name']}. On validation images, it has the best {score_name} "
            "of those that meet every gate there."
        )
        if not best["passed"]:
            notes.append("It missed a gate on the test images.")
    else:
        notes.append("None meets every gate on validation images with every seed, so none is recommended.")
    if older := [result["name"] for result in results if _lacks_validation_recall(result["details"])]:
        notes.append(f"min_recall is not judged for {some(older)}, whose results lack validation recall. Run again.")
    if len({result["details"]["hardware"] for result in results}) > 1:
        notes.append("The latencies come from different hardware.")
    for group in groups:
        group["recommended"] = group is best
    recommended = best and max(best["runs"], key=lambda run: run[score])
    return {"groups": groups, "recommended": recommended, "ranked_by": score, "notes": notes}


def files(compared: Json, title: str) -> dict[str, bytes]:
    from kdpipe.report.templating import templates

    rows = [[(run | {"group": g["name"]})[key] for key in _COLUMNS] for g in compared["groups"] for run in g["runs"]]
    page = templates.get_template(PAGE).render(
        compared, title=title, plot=_plot(compared["groups"], compared["ranked_by"])
    )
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


def _plot(groups: list[Json], score: str) -> Json:
    xs, x_ticks = _axis([group["latency_ms"] for group in groups], 0.001)
    ys, y_ticks = _axis([100 * group[score]["mean"] for group in groups], 0.1)
    return {"points": list(zip(xs, ys, groups, strict=True)), "x_ticks": x_ticks, "y_ticks": y_ticks}
