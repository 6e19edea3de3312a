"""Fills in the HTML report and the model card."""

import re
from collections import Counter
from importlib import metadata
from pathlib import Path

import jinja2
import numpy as np

from kdpipe import __version__
from kdpipe.data.images import Images
from kdpipe.files import Json, read_json
from kdpipe.job import Array
from kdpipe.report import figures

_MOST_MISTAKES = 18
_MOST_CLASSES = 20

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kdpipe.report"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["percent"] = lambda share: "" if share is None else f"{share:.1%}"
_templates.filters["markdown"] = lambda text: re.sub(r"([\\`*_\[\]<>|&!#~])", r"\\\1", str(text))


def model_card(facts: Json) -> str:
    versions = {"kdpipe": __version__} | {name: metadata.version(name) for name in ("torch", "onnx")}
    import onnxruntime

    return _templates.get_template("card.md").render(
        facts, versions=versions | {"onnxruntime": onnxruntime.__version__}
    )


def render(
    facts: Json,
    stages: Json,
    folders: dict[str, Path],
    graph: Json,
    test: Images,
    names: list[str],
    probabilities: Array,
) -> str:
    predicted = probabilities.argmax(1)
    wrong = np.flatnonzero(predicted != test.labels)
    worst = wrong[np.argsort(-probabilities.max(1)[wrong], kind="stable")][:_MOST_MISTAKES]
    mistakes = [
        {
            "picture": figures.photo(pixels),
            "name": names[row],
            "truth": facts["classes"][test.labels[row]],
            "said": facts["classes"][predicted[row]],
            "probability": probabilities[row].max(),
        }
        for row, pixels in zip(worst, test.pixels(worst), strict=True)
    ]
    pairs = Counter(zip(test.labels.tolist(), predicted.tolist(), strict=True))
    confused = [number for pair, _ in pairs.most_common() if pair[0] != pair[1] for number in pair]
    shown = sorted(list(dict.fromkeys([*confused, *range(len(facts["classes"]))]))[:_MOST_CLASSES])
    seconds = {name: read_json(folder / "manifest.json")["seconds"] for name, folder in folders.items()}
    return _templates.get_template("report.html").render(
        facts,
        mistakes=mistakes,
        wrong=len(wrong),
        confusion={"classes": shown, "rows": [[pairs[true, said] for said in shown] for true in shown]},
        curves=figures.curves({name: about["history"] for name, about in stages.items() if "history" in about}),
        stages={name: seconds.get(name) for name in graph},
        edges=_edges(graph),
    )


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
