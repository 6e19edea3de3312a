"""What the commands print for people."""

import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from kdpipe.files import Json
from kdpipe.pipeline.display import duration
from kdpipe.results import Result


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


def run(result: Result) -> None:
    if result.status not in ("ok", "gate_missed"):
        return
    built = [stage for stage in result.stages if stage.state in ("ran", "resumed")]
    cached = sum(stage.state == "cached" for stage in result.stages)
    print(f"\n{result.name}: {len(built)} stages built in {duration(sum(s.seconds for s in built))}, {cached} cached")
    if "budget" in result.recipe:
        print(f"Student: {result.recipe['budget']} (`kdpipe plan` lists them).")
    if result.model:
        details, latency = result.details, result.latency_ms
        rows = [("", "top-1", "balanced", "latency", "size")]
        for role, score in details["scores"].items():
            size = f"{score['size_mb']:.2f} MB" if "size_mb" in score else ""
            name = f"onnx ({details['precision']})" if role == "onnx" else role
            time = f"{latency[role]:.2f} ms" if role in latency else ""
            rows.append((name, f"{score['top1']:.1%}", f"{score['balanced_accuracy']:.1%}", time, size))
        print()
        _table(rows)
        elsewhere = f" (teacher: {details['host']})" if details["on_device"] and "teacher" in latency else ""
        print(f"On {result.images['test']} test images. Latency: one thread of {details['hardware']}{elsewhere}.")
    _notes(result.notes)
    if result.model:
        print(f"\nReport: {result.report}\nModel:  {result.model}")
    if result.status == "gate_missed":
        print("A gate was missed, so this model is put apart and bundle/ is unchanged.")


def plan(result: Result) -> None:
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


def data(facts: Json) -> None:
    sizes = {name: "{1} x {0}".format(*facts["sizes"][name]) for name in ("median", "smallest", "largest")}
    colour = "grey" if facts["sizes"]["channels"] == 1 else "colour"
    print(f"{facts['kind']}: {sum(facts['images'].values())} {colour} images in {len(facts['classes'])} classes")
    print("width x height: " + ", ".join(f"{name} {size}" for name, size in sizes.items()))
    if facts["cut"]:
        print(f"cut from the training images by content: {', '.join(facts['cut'])}")
    print()
    rows = zip(facts["classes"], *facts["counts"].values(), strict=True)
    _table([("class", *facts["counts"]), *rows, ("all", *facts["images"].values())])
    problems = [note for note in facts["problems"] if not note.startswith("Skipped ")]
    _notes([*problems, *(f"Unreadable: {line}" for line in facts["unreadable"])] or ["No problems found."])
