"""The teacher, finetune and targets stages."""

from kdpipe.errors import InputError, some
from kdpipe.files import Json
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.catalog import METHODS, model_kind
from kdpipe.specs.recipe import is_published

_CHEAP_PASSES_FLOPS = 5e12
_VIEWS_FOR_A_HEAD = 3


def plan(graph: Graph) -> None:
    columns = _columns(graph)
    adapts = columns is None or bool(graph.spec.finetune)
    if adapts:
        _require_adaptable(graph)
    _plan_origin(graph, columns)
    shared_views = _plan_finetune(graph) if adapts else 0
    _plan_targets(graph, None if adapts else columns, shared_views)


def _columns(graph: Graph) -> list[int] | None:
    """Which of the teacher's outputs stands for each of the data's classes; None if it must be adapted."""
    asked, about, classes = graph.spec.teacher, graph.about("teacher"), graph.facts["data"]["classes"]
    trained_on = graph.facts[graph.teacher_data]["classes"]
    names = trained_on if asked.origin == "trained" else asked.classes or about["labels"]
    if names is None:  # its answers on validation images will have to confirm the order
        same_count = asked.origin == "weights" and about["blueprint"]["classes"] == len(classes)
        return list(range(len(classes))) if same_count else None
    if asked.data and all(name.isdigit() for name in names):
        return None  # the numbers of two data sets mean different things
    numbers = {name: number for number, name in enumerate(names)}
    return [numbers[name] for name in classes] if numbers.keys() >= set(classes) else None


def _require_adaptable(graph: Graph) -> None:
    blueprint, classes = graph.about("teacher")["blueprint"], graph.facts["data"]["classes"]
    is_onnx = model_kind(blueprint["model"]) == "onnx"
    if is_onnx or graph.spec.finetune is False:
        raise InputError(
            f"The teacher's {blueprint['classes']} outputs are not the data's {len(classes)} classes "
            f"({some(classes, 5)}). Name its outputs in teacher.classes, as the data spells them"
            + ("." if is_onnx else ", or allow finetune.")
        )


def _plan_origin(graph: Graph, columns: list[int] | None) -> None:
    asked, about = graph.spec.teacher, graph.about("teacher")
    settings, disk = {"blueprint": about["blueprint"]}, 4 * about["parameters"]
    if asked.origin == "pretrained":
        graph.add(Stage("teacher", "teacher:pretrained", settings, seconds=2, disk=disk))
    elif asked.origin == "weights":
        model = about["blueprint"]["model"]
        own_code = model_kind(model) == "source"
        size = not asked.image_size and (own_code or model.startswith("cifar_resnet"))
        normalisation = not (asked.mean or is_published(model) or about["labels"])
        settings["weights"] = asked.weights and graph.inputs.file(asked.weights)
        settings["unstated"] = {"columns": columns, "size": size, "normalisation": normalisation}
        inputs = graph.named("data") if columns and (size or normalisation) else {}
        graph.add(Stage("teacher", "teacher:from_file", settings, inputs, disk=disk))
    else:
        data = graph.facts[graph.teacher_data]
        settings["schedule"] = graph.defaults.schedule(
            asked, about["flops"], data["images"]["train"], False, asked.seed
        )
        # Keyed on the pixels it learns from, so that a change to the main data need not retrain it.
        settings["data"] = data["fingerprint"]
        graph.add_training("teacher", "teacher:trained", settings, {}, uses={"data": graph.stages[graph.teacher_data]})


def _plan_finetune(graph: Graph) -> int:
    """Returns how many views' features it leaves for the targets stage."""
    about, images, defaults = graph.about("teacher"), graph.images["train"], graph.defaults
    layers, inputs = defaults.finetune_layers(about), graph.named("teacher", "data")
    if layers != "head":
        settings: Json = {"layers": layers, "views": 1, "schedule": defaults.finetune_schedule(about["flops"], images)}
        graph.add_training("finetune", "teacher:finetune", settings, inputs)
        return 0
    views = min(defaults.views(about["flops"], images, graph.augmentation), _VIEWS_FOR_A_HEAD)
    graph.recipe["finetune"] = f"a new head, fitted on {views} views"
    settings = {"layers": layers, "views": views, "augmentation": graph.augmentation}
    seconds = (views * images + graph.images["val"]) * about["seconds"]
    disk = 4 * (about["parameters"] + views * images * about["width"])
    graph.add(Stage("finetune", "teacher:finetune", settings, inputs, {}, {"about": about}, seconds=seconds, disk=disk))
    return views


def _stored_views(graph: Graph, shared: int) -> int:
    asked, flops, images = graph.spec.distill.views, graph.about("teacher")["flops"], graph.transfer_images
    if asked == "live" or not METHODS[graph.spec.distill.method].needs_teacher:
        return 0
    views = asked or graph.defaults.views(flops, images, graph.augmentation)
    if asked or views * images * flops <= _CHEAP_PASSES_FLOPS:
        return views
    return min(views, max(shared, int(graph.student_schedule["epochs"]) // 2, 1))  # a short run gains little from more


def _plan_targets(graph: Graph, columns: list[int] | None, shared: int) -> None:
    asked, about, images = graph.spec.teacher, graph.about("teacher"), graph.transfer_images
    views = _stored_views(graph, shared)
    graph.recipe["targets"] = f"{views} stored views of each image" if views else "no stored views"
    settings = {
        "views": views,
        "augmentation": graph.augmentation if views else {},
        "columns": columns or list(range(len(graph.facts["data"]["classes"]))),
        "origin": asked.origin if columns else "adapted",
        # A teacher that the user did not choose is no mistake of theirs: the student falls back on the labels.
        "check": asked.check and bool(asked.model),
    }
    inputs = graph.named("data", teacher=graph.final_teacher) | (graph.named("unlabeled") if views else {})
    passes = views * images - min(shared, views) * graph.images["train"]
    seconds, disk = passes * about["seconds"], 4 * views * images * about["width"]
    graph.add(Stage("targets", "teacher:targets", settings, inputs, {}, {"about": about}, seconds=seconds, disk=disk))
    inputs, seconds = graph.named("data", teacher=graph.final_teacher), graph.images["test"] * about["seconds"]
    graph.add(Stage("teacher_test", "teacher:score", {"columns": settings["columns"]}, inputs, {}, {"about": about}, seconds=seconds))
