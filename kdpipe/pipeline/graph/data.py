"""The stages that decode images."""

import math
from importlib.util import find_spec

from kdpipe.data import notes
from kdpipe.errors import InputError, did_you_mean, some
from kdpipe.files import Json
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.model import Spec
from kdpipe.specs.recipe import PHOTO_SIDE


def _decoding(spec: Spec, *splits: str) -> Json:
    data = spec.data
    sizes = [[PHOTO_SIDE] * 2, *filter(None, (data.image_size, *(each.image_size for each in spec.teachers)))]
    height, width = data.image_size or (1, 1)
    return {
        "largest": [max(sides) for sides in zip(*sizes, strict=True)],
        "fit": data.fit,
        "aspect": height / width if data.fit == "crop" else None,
        "skip_unreadable": data.skip_unreadable,
        "reads_heic": data.skip_unreadable and bool(find_spec("pillow_heif")),
        "shares": {split: getattr(data, f"{split}_fraction") for split in splits},
        "pixel_range": data.pixel_range,
    }


def read(graph: Graph) -> None:
    spec = graph.spec
    read_labelled(graph)
    data = graph.facts["data"]
    check_recall_gates(spec, dict(zip(data["classes"], data["counts"]["test"], strict=True)))
    if graph.needs_teacher:
        read_unlabeled(graph)
    for suffix, asked in graph.members.items():
        if asked.data:
            listed = graph.sources.teacher_data(asked.data)
            _read_other(graph, f"teacher_data{suffix}", "teacher.data", listed, _decoding(spec, "val"))


def read_labelled(graph: Graph) -> None:
    spec, (content, context) = graph.spec, graph.sources.main()
    data = graph.settle(Stage("data", "data:main", content | _decoding(spec, "val", "test"), context=context))
    graph.images |= data["images"]
    graph.notes += notes.problems(data)
    if names := unlabeled_names(graph):
        graph.notes.append(notes.unlabeled(names))


def unlabeled_names(graph: Graph) -> list[str]:
    return [*graph.sources.unlabeled_files(), *graph.facts["data"]["unlabeled"]]


def read_unlabeled(graph: Graph) -> None:
    data = graph.facts["data"]
    if graph.spec.data.unlabeled or unlabeled_names(graph):
        listed, decoding = (
            graph.sources.unlabeled(bool(data["unlabeled"])),
            _decoding(graph.spec) | {"shape": data["shape"]},
        )
        graph.images["unlabeled"] = _read_other(graph, "unlabeled", "Unlabelled images", listed, decoding)["images"][
            "train"
        ]


def _read_other(graph: Graph, name: str, what: str, listed: tuple[Json, Json], decoding: Json) -> Json:
    settings = listed[0] | decoding | {"pixel_range": graph.facts["data"]["pixel_range"]}
    facts = graph.settle(Stage(name, "data:extra", settings, graph.named("data"), context=listed[1]))
    graph.notes += [f"{what}: {note}" for note in notes.problems(facts)]
    return facts


def read_test_only(graph: Graph) -> None:
    content, context = graph.sources.test_only()
    data = graph.settle(Stage("data", "data:main", content | _decoding(graph.spec), context=context))
    graph.images |= data["images"]
    graph.notes += notes.problems(data)


def check_recall_gates(spec: Spec, tested: dict[str, int]) -> None:
    """`tested` counts each class's test images."""
    classes, asked = list(tested), spec.gates.min_recall
    names = list(asked) if isinstance(asked, dict) else [] if asked is None else classes
    if unknown := [name for name in names if name not in tested]:
        raise InputError(f'gates.min_recall: there is no class "{unknown[0]}".{did_you_mean(unknown[0], classes)}')
    if missing := [name for name in names if not tested[name]]:
        raise InputError(f"gates.min_recall cannot be checked: the test split has no images of {some(missing)}.")


def plan_frames(graph: Graph) -> None:
    stored = graph.facts["data"]["shape"]
    shape = [*graph.about("student")["blueprint"]["size"], graph.channels]
    if shape != stored:
        settings, context = {"shape": shape, "fit": graph.spec.data.fit}, graph.stages["data"].context
        disk = (graph.images["val"] + graph.images["test"]) * math.prod(shape)
        graph.add(Stage("frames", "data:frames", settings, graph.named("data"), context=context, disk=disk))
