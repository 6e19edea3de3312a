"""Fills in the HTML report and the model card."""

from collections import Counter
from importlib import metadata
from pathlib import Path

import numpy as np

from kdpipe import __version__
from kdpipe.data.images import Images
from kdpipe.facts.data import LabelledFacts
from kdpipe.facts.delivery import BundleFacts, Card, Interface, ReportFacts
from kdpipe.facts.training import Epoch
from kdpipe.files import Json, read_json
from kdpipe.job import Array
from kdpipe.record import Record
from kdpipe.report import figures, verdict
from kdpipe.report.sheets import Sheets
from kdpipe.report.templating import templates

_MOST_MISTAKES = 18
_MOST_CLASSES = 20
_IN_A_STRIP = 16


class Story(Record):
    """How the run went, beside its results."""

    data: LabelledFacts
    sheets: Sheets | None
    problems: list[str]
    recipe: dict[str, str]
    graph: dict[str, list[str]]
    folders: dict[str, Path]
    histories: dict[str, list[Epoch]]


def model_card(facts: BundleFacts, data: LabelledFacts, card: Card, interface: Interface) -> str:
    import onnxruntime

    versions = {"kdpipe": __version__} | {name: metadata.version(name) for name in ("torch", "onnx")}
    versions["onnxruntime"] = onnxruntime.__version__
    folds_note = facts.cross_validation and verdict.scored_by_folds(facts.cross_validation, facts.precision)
    return templates.get_template("card.md").render(
        vars(facts), data=data, card=card, interface=interface, versions=versions, folds_note=folds_note
    )


def render(facts: ReportFacts, story: Story, test: Images, names: list[str], probabilities: Array) -> str:
    folders, graph = story.folders, story.graph
    predicted = probabilities.argmax(1)
    wrong = np.flatnonzero(predicted != test.labels)
    worst = wrong[np.argsort(-probabilities.max(1)[wrong], kind="stable")][:_MOST_MISTAKES]
    mistakes = [
        {
            "picture": figures.photo(pixels),
            "name": names[row],
            "truth": facts.classes[test.labels[row]],
            "said": facts.classes[predicted[row]],
            "probability": probabilities[row].max(),
        }
        for row, pixels in zip(worst, test.pixels(worst), strict=True)
    ]
    pairs = Counter(zip(test.labels.tolist(), predicted.tolist(), strict=True))
    confused = [number for pair, _ in pairs.most_common() if pair[0] != pair[1] for number in pair]
    shown = sorted(list(dict.fromkeys([*confused, *range(len(facts.classes))]))[:_MOST_CLASSES])
    seconds = {name: read_json(folder / "manifest.json")["seconds"] for name, folder in folders.items()}
    return templates.get_template("report.html").render(
        vars(facts) | vars(story),
        mistakes=mistakes,
        wrong=len(wrong),
        confusion={"classes": shown, "rows": [[pairs[true, said] for said in shown] for true in shown]},
        curves=figures.curves(story.histories, "agreement" if "val" in story.data.guessed else "accuracy"),
        stages={name: seconds.get(name) for name in graph},
        edges=_edges(graph),
        **(_generated(folders["generated"], facts.classes) if "generated" in folders else {"generated": None}),
    )


def _generated(folder: Path, classes: list[str]) -> Json:
    made, strips = Images(folder, "train"), {}
    for number, name in enumerate(classes[:_MOST_CLASSES]):
        rows = np.flatnonzero(made.labels == number)[:_IN_A_STRIP]
        strips[name] = figures.strip(made.pixels(rows)) if len(rows) else None
    with np.load(folder / "filters.npz") as filters:
        return {"generated": strips, "filters": {role: figures.strip(filters[role][:_IN_A_STRIP]) for role in filters}}


def _edges(graph: dict[str, list[str]]) -> list[tuple[int, int]]:
    """Pairs of positions, each stage after the one that it needs. Edges that a longer path implies are left out."""
    above: dict[str, set[str]] = {}
    for name, needs in graph.items():
        above[name] = set(needs).union(*(above[other] for other in needs))
    names = list(graph)
    return [
        (names.index(other), names.index(name))
        for name, needs in graph.items()
        for other in needs
        if not any(other in above[third] for third in needs)
    ]
