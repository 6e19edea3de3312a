"""What the commands print for people."""

import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from kdpipe.errors import some
from kdpipe.files import Json
from kdpipe.pipeline.display import duration
from kdpipe.results import Result, StageResult


def _table(rows: Iterable[Sequence[object]]) -> None:
    """Never wrapped or cut, so that names and paths can be copied."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def _notes(notes: Sequence[str]) -> None:
    if notes:
        print("\n" + "\n".join(f"- {note}" for note in notes))


def _built(name: str, stages: Sequence[StageResult]) -> None:
    built = [stage for stage in stages if stage.state in ("ran", "resumed")]
    cached = sum(stage.state == "cached" for stage in stages)
    print(f"\n{name}: {len(built)} stages built in {duration(sum(s.seconds for s in built))}, {cached} cached")


def run(result: Result) -> None:
    if result.runs:
        _built(result.name, [stage for each in result.runs for stage in each.stages])
        _notes([*dict.fromkeys(result.notes)])
        if result.report:
            comparison(result.details, result.report)
        return
    if result.status not in ("ok", "gate_missed"):
        return
    _built(result.name, result.stages)
    if "budget" in result.recipe:
        print(f"Student: {result.recipe['budget']} (`kdpipe plan` lists them).")
    if result.model:
        details, latency = result.details, result.latency_ms
        rows = [("", "top-1" if details["accuracy_known"] else "agreement", "balanced", "latency", "size")]
        for role, score in details["scores"].items():
            size = f"{score['size_mb']:.2f} MB" if "size_mb" in score else ""
            name = f"onnx ({details['precision']})" if role == "onnx" else role
            name += " (may be inflated)" if score.get("may_be_inflated") else ""
            name += f" (on {score['images']} images)" if "images" in score else ""
            time = f"{latency[role]:.2f} ms" if role in latency else ""
            rows.append((name, f"{score['top1']:.1%}", f"{score['balanced_accuracy']:.1%}", time, size))
        print()
        _table(rows)
        count = result.images["test"]
        images = f"{count} test" if details["accuracy_known"] else f"{count} unlabelled" if count else "generated"
        if "test" in (crossing := details.get("cross_validation", {})).get("splits", ()):
            images = f"{crossing['images']} cross-validated"
        elsewhere = f" (teacher: {details['host']})" if details["on_device"] and "teacher" in latency else ""
        print(f"On {images} images. Latency: one thread of {details['hardware']}{elsewhere}.")
    _notes(result.notes)
    if result.model:
        print(f"\nReport: {result.report}\nModel:  {result.model}")
    if result.status == "gate_missed":
        print("A gate was missed, so this model is put apart and bundle/ is unchanged.")


def comparison(compared: Json, page: object) -> None:
    def share(spread: Json | None) -> str:
        return (
            ""
            if not spread
            else f"{spread['mean']:.1%}" + (f" ± {spread['sd']:.1%}" if spread["sd"] is not None else "")
        )

    score = compared["ranked_by"]
    rows = [("", "seeds", "validation" if score == "val" else "balanced validation", "test", "latency", "size", "")]
    for group in compared["groups"]:
        marks = [word for word in ("recommended", "pareto") if group[word]]
        if not (group["passed"] and group["eligible"]):
            marks.append("missed a gate on validation" if group["passed"] else "missed a gate")
        figures = (f"{group['latency_ms']:.2f} ms", f"{group['size_mb']:.2f} MB", ", ".join(marks))
        rows.append((group["name"], str(len(group["runs"])), share(group[score]), share(group["test"]), *figures))
    print()
    _table(rows)
    _notes(compared["notes"])
    print(f"\nReport: {page}" + (f"\nModel:  {compared['recommended']['model']}" if compared["recommended"] else ""))


def methods(listed: list[Json]) -> None:
    for block in ("distill", "init"):
        rows = [(f"{block}.method", "what it teaches", "needs", "settings")]
        rows += [(m["name"], m["summary"], m["needs"], ", ".join(m["settings"])) for m in listed if m["block"] == block]
        _table(rows)
        print()
    print('Losses combine: "distill": {"method": "kd", "add": {"attention": 1}}. Your own: "method": "FILE.py:CLASS".')


def _plan_sweep(result: Result) -> None:
    pending = [[stage for stage in each.stages if stage.state == "pending"] for each in result.runs]
    print()
    _table(
        (each.name, f"{len(stages)} stages to run" if each.status == "ok" else each.status)
        for each, stages in zip(result.runs, pending, strict=True)
    )
    count, seconds = result.details["pending"], result.details["estimate"]
    print(
        f"\n{len(result.runs)} cells share {count} stages to run"
        + (f": roughly {duration(seconds)}." if count else ".")
    )
    _notes(result.notes)


def plan(result: Result) -> None:
    if result.runs:
        _plan_sweep(result)
        return
    if result.status != "ok":
        return
    print(f"\n{result.name}" + "".join(f", {count} {split}" for split, count in result.images.items()))
    _table(result.recipe.items())
    _notes(result.details["considered"])
    print()
    words = {"pending": "to run", "ran": "ran now", "resumed": "ran now"}
    _table(
        (
            s.name,
            words.get(s.state, s.state),
            f"~{duration(s.estimate)}" if s.state == "pending" and s.estimate else "",
            s.reason,
        )
        for s in result.stages
    )
    if left := sum(stage.estimate for stage in result.stages if stage.state == "pending"):
        print(f"\nRoughly {duration(left)} to go.")
    _notes(result.notes)


def trouble(result: Result) -> None:
    """On standard error, so that it shows beside --json too."""
    if result.runs and result.status != "interrupted":
        by_error: dict[str, list[Result]] = {}
        for each in (each for each in result.runs if each.error):
            by_error.setdefault(each.error or "", []).append(each)
        for same in by_error.values():
            print(f"\nIn {some((each.name for each in same), 3)}:", end="", file=sys.stderr)
            trouble(same[0])
        if not result.error:
            return
    failed = next((stage.name for stage in result.stages if stage.state == "failed"), None)
    lines = []
    if result.status == "invalid":
        lines = [f"Error: {result.error}"]
    elif result.status == "failed":
        lines = [f"The {failed} stage failed. {result.error}" if failed else f"Error: {result.error}"]
        lines += [f"Log: {result.log}"] if result.log else []
        lines += ["Finished work is kept: the same command resumes from here."] if result.name else []
    elif result.status == "interrupted":
        lines = ["Interrupted. The same command resumes from here."]
    if lines:
        print("\n" + "\n".join(lines), file=sys.stderr)


def picked(result: Result) -> None:
    if result.status == "ok":
        _notes(result.notes)
        print(f"\nPicked {len(result.details['picks'])} images. {result.details['next']}")
        print(f"\nPage: {result.report}\nList: {result.details['list']}")


def data(facts: Json) -> None:
    sizes = {name: "{1} x {0}".format(*facts["sizes"][name]) for name in ("median", "smallest", "largest")}
    colour = "grey" if facts["sizes"]["channels"] == 1 else "colour"
    count = sum(facts["images"].values()) + facts["pool"]
    print(f"{facts['kind']}: {count} {colour} images in {len(facts['classes'])} classes")
    print("width x height: " + ", ".join(f"{name} {size}" for name, size in sizes.items()))
    if facts["pool"]:
        print(f"{facts['pool']} training images have no label, and are not counted below")
    if facts["cut"]:
        print(f"cut from the training images by content: {', '.join(facts['cut'])}")
    print()
    rows = zip(facts["classes"], *facts["counts"].values(), strict=True)
    _table([("class", *facts["counts"]), *rows, ("all", *facts["images"].values())])
    problems = [note for note in facts["problems"] if not note.startswith("Skipped ")]
    _notes([*problems, *(f"Unreadable: {line}" for line in facts["unreadable"])] or ["No problems found."])
