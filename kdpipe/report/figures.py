"""The report's pictures, as data URLs."""

import base64
import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from kdpipe.facts.training import Epoch
from kdpipe.job import Array
from kdpipe.specs.methods import GENERATOR_TERM

_COLOURS = {"teacher": "#8a6fbf", "finetune": "#c27ba0", "init": "#d9952c", "baseline": "#888888", "distill": "#1769aa"}


def _url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def photo(pixels: Array, kind: str = "jpeg", side: int | None = None) -> str:
    """With `side`, at most that large."""
    content, image = io.BytesIO(), Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((side, side) if side else image.size)
    image.save(content, kind, quality=85)
    return _url(content.getvalue(), kind)


def strip(pictures: Array) -> str:
    """Side by side, with a white column after each."""
    row = np.hstack(list(np.pad(pictures, ((0, 0), (0, 0), (0, 1), (0, 0)), constant_values=255)))
    return photo(row, "png")


def curves(histories: dict[str, list[Epoch]], score: str) -> list[str]:
    """Validation accuracy, and training loss."""
    accuracy = {n: [(r.epoch, 100 * r.val.top1) for r in h if r.val] for n, h in histories.items()}
    loss = {name: [(r.epoch, _student_loss(r.losses)) for r in history] for name, history in histories.items()}
    scale = "log" if all(value > 0 for points in loss.values() for _, value in points) else "linear"
    charts = [_chart(f"Validation {score}, %", accuracy, "linear")] if any(accuracy.values()) else []
    return [*charts, _chart("Training loss", loss, scale)]


def _student_loss(terms: dict[str, float]) -> float:
    return sum(value for name, value in terms.items() if not name.startswith(GENERATOR_TERM))


def _chart(title: str, lines: dict[str, list[tuple[int, float]]], scale: str) -> str:
    figure = Figure(figsize=(4.6, 3))
    figure.subplots_adjust(left=0.15, bottom=0.15, right=0.97)
    axes = figure.subplots()
    for name, points in lines.items():
        if points:
            axes.plot(*zip(*points, strict=True), marker=".", label=name, color=_COLOURS.get(name))
    axes.set(title=title, xlabel="epoch", yscale=scale)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=150, metadata={"Software": None})
    return _url(content.getvalue(), "png")
