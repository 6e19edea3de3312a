"""The teacher, finetune, targets and teacher_test stages. Later members of an ensemble add _2, _3 and so on."""

from kdpipe.errors import InputError, some
from kdpipe.files import Json
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.catalog import HUB, family, is_published, model_kind

_CHEAP_PASSES_FLOPS = 5e12
_VIEWS_FOR_A_HEAD = 3


def plan(graph: Graph) -> None:
    spec = graph.spec
    if not graph.needs_teacher and ("teacher" in spec.model_fields_set or spec.data.unlabeled):
        graph.notes.append(f'"{spec.method}" needs no teacher, so it and unlabelled images are skipped.')
    for suffix, asked in graph.members.items():
        columns = _columns(graph, suffix)
        adapts = columns is None or bool(spec.finetune)
        if adapts:
            _require_adaptable(graph, suffix)
        plan_origin(graph, suffix, columns)
        shared_views = _plan_finetune(graph, suffix) if adapts else 0
        # A teacher that the user did not choose is no mistake of theirs: the student falls back on the labels.
        reading: Json = {"origin": "adapted" if adapts else asked.origin, "check": asked.check and bool(asked.model)}
        reading |= {"columns": columns} if columns and not adapts else {}
        source, about = graph.final_teacher(suffix), graph.about(f"teacher{suffix}")
        plan_targets(graph, suffix, source, about, reading, shared_views)
        plan_test(graph, suffix, source, about, graph.stages[f"targets{suffix}"].settings["columns"])


def _columns(graph: Graph, suffix: str) -> list[int] | None:
    """Which of the teacher's outputs stands for each of the data's classes; None if it must be adapted."""
    asked, about, classes = graph.members[suffix], graph.about(f"teacher{suffix}"), graph.facts["data"]["classes"]
    trained_on = graph.facts[graph.teacher_data(suffix)]["classes"]
    names = trained_on if asked.origin == "trained" else asked.classes or about["labels"]
    if names is None:  # its answers on validation images will have to confirm the order
        same_count = asked.origin == "weights" and about["blueprint"]["classes"] == len(classes)
        return list(range(len(classes))) if same_count else None
    if asked.data and all(name.isdigit() for name in names):
        return None  # the numbers of two data sets mean different things
    numbers = {name: number for number, name in enumerate(names)}
    return [numbers[name] for name in classes] if numbers.keys() >= set(classes) else None


def _require_adaptable(graph: Graph, suffix: str) -> None:
    blueprint, classes = graph.about(f"teacher{suffix}")["blueprint"], graph.facts["data"]["classes"]
    asked = graph.members[suffix]
    if asked.is_onnx or graph.spec.finetune is False:
        naming = "Name its outputs in teacher.classes, as the data spells them"
        advice = naming if asked.is_onnx else f"{naming}, or allow finetune" if asked.weights else "Allow finetune"
        raise InputError(
            f"The teacher's {blueprint['classes']} outputs are not the data's {len(classes)} classes "
            f"({some(classes, 5)}). {advice}."
        )


def plan_origin(graph: Graph, suffix: str, columns: list[int] | None) -> None:
    name = f"teacher{suffix}"
    asked, about = graph.members[suffix], graph.about(name)
    settings, disk = {"blueprint": about["blueprint"]}, 4 * about["parameters"]
    if asked.origin == "pretrained":
        # Older stores hold this one with random position embeddings. A revision would retrain every fine-tuned teacher.
        settings |= {"positions": "resized"} if asked.model == "torchvision:vit_h_14" else {}
        graph.add(Stage(name, "teacher:pretrained", settings, seconds=2, disk=disk))
    elif asked.origin == "weights":
        model, grows = about["blueprint"]["model"], graph.spec.init and graph.spec.init.grows
        any_size = model_kind(model) == "source" or family(model) == "resnet"
        size = any_size and not (asked.image_size or grows or about["prepared"])
        normalisation = not (asked.mean or is_published(model) or about["labels"] or about["prepared"])
        settings["weights"] = asked.weights and graph.inputs.file(asked.weights)
        settings |= {"weights_key": asked.weights_key} if asked.weights_key else {}
        colour = bool(columns) and graph.facts["data"]["shape"][2] == about["blueprint"]["channels"] == 3
        order = colour and not (asked.channel_order or about["labels"] or about["prepared"])
        unstated = {"size": size, "normalisation": normalisation, "channel_order": order}
        unstated["rivals"] = about.get("rivals", [])
        settings["unstated"] = unstated | {"columns": columns}
        inputs = graph.named("data") if columns and any(unstated.values()) else {}
        graph.add(Stage(name, "teacher:from_file", settings, inputs, disk=disk))
    else:
        source = graph.teacher_data(suffix)
        settings["schedule"] = graph.defaults.schedule(
            asked, about, graph.facts[source]["images"]["train"], False, asked.seed
        )
        # Keyed on the pixels it learns from, so that a change to the main data need not retrain it.
        settings["data"] = graph.facts[source]["fingerprint"]
        graph.add_training(name, "teacher:trained", settings, {}, about, uses={"data": graph.stages[source]})


def _affordable_views(graph: Graph, images: int) -> int:
    flops = sum(about["flops"] for about in graph.teachers.values())
    return graph.defaults.views(flops, images, graph.augmentation)


def _plan_finetune(graph: Graph, suffix: str) -> int:
    """Returns how many views' features it leaves for the targets stage."""
    name, asked, about = f"finetune{suffix}", graph.members[suffix], graph.about(f"teacher{suffix}")
    images, inputs = graph.images["train"], graph.named("data", teacher=graph.stages[f"teacher{suffix}"])
    layers = graph.defaults.finetune_layers(asked, about)
    views = 1 if layers == "all" else min(_affordable_views(graph, images), _VIEWS_FOR_A_HEAD)
    settings: Json = {"layers": layers, "views": views, "augmentation": graph.augmentation}
    if layers != "head":
        settings["schedule"] = graph.defaults.finetune_schedule(asked, about, images, layers)
        graph.add_training(name, "finetune:finetune", settings, inputs, about)
        return 0
    graph.recipe[name] = f"a new head, fitted on {views} views"
    seconds = (views * images + graph.images["val"]) * about["seconds"]
    disk = 4 * (about["parameters"] + views * images * about["width"])
    context = {"about": about}
    graph.add(
        Stage(name, "finetune:finetune", settings, inputs, {}, context, parallel=True, seconds=seconds, disk=disk)
    )
    return views


def _stored_views(graph: Graph, shared: int) -> int:
    asked, images = graph.spec.distill.views, graph.transfer_images
    if asked == "live" or graph.objective.is_live or "outputs" not in graph.objective.needs:
        return 0
    views, flops = asked or _affordable_views(graph, images), sum(a["flops"] for a in graph.teachers.values())
    # Only stated epochs count here, so that a sweep's students share their targets.
    if asked or not (epochs := graph.spec.distill.epochs) or views * images * flops <= _CHEAP_PASSES_FLOPS:
        return views
    # A short run gains little from more. An ensemble's members must agree on the number.
    return min(views, max(shared * (len(graph.members) == 1), epochs // 2, 1))


def plan_targets(graph: Graph, suffix: str, source: Stage, about: Json, reading: Json, shared: int = 0) -> None:
    """`reading` has the teacher's `origin`, whether to `check` it and, unless they are the data's, its `columns`."""
    images, views = graph.transfer_images, _stored_views(graph, shared)
    graph.recipe["targets"] = f"{views} stored views of each image" if views else "no stored views"
    settings = {"views": views, "augmentation": graph.augmentation if views else {}}
    settings |= {"columns": list(range(len(graph.facts["data"]["classes"])))} | reading
    inputs = graph.named("data", teacher=source) | (graph.named("unlabeled") if views else {})
    seconds = (views * images - min(shared, views) * graph.images["train"]) * about["seconds"]
    name, context, disk = f"targets{suffix}", {"about": about}, 4 * views * images * about["width"]
    graph.add(Stage(name, "teacher:targets", settings, inputs, {}, context, parallel=True, seconds=seconds, disk=disk))


def _may_have_seen_test(graph: Graph, suffix: str) -> bool:
    """Whether the teacher may have learnt from the user's images, of which its maker set none apart for testing."""
    if not (asked := graph.members.get(suffix)):
        return False
    model = asked.model or ""
    uploaded = asked.origin == "pretrained" and HUB in model and f"{HUB}timm/" not in model
    return (asked.origin == "weights" or uploaded) and "test" in graph.facts["data"]["cut"]


def plan_test(graph: Graph, suffix: str, source: Stage, about: Json, columns: list[int]) -> None:
    inputs, seconds = {"data": graph.labelled, "teacher": source}, graph.images["test"] * about["seconds"]
    name = f"teacher_test{suffix}"
    settings = {"columns": columns} | ({"may_have_seen_test": True} if _may_have_seen_test(graph, suffix) else {})
    graph.add(Stage(name, "teacher:score", settings, inputs, {}, {"about": about}, parallel=True, seconds=seconds))
