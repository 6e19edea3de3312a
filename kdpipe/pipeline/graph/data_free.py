"""The stages of a run that has a teacher and no training images."""

import math

from kdpipe.errors import InputError, some
from kdpipe.files import Json
from kdpipe.pipeline.graph import data, models, teacher
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.recipe import data_free_cost, generator_scale

ROUNDS_AN_EPOCH = 120
_GENERATOR_SECONDS = 3e-4
_POOL_AND_GENERATOR_BYTES, _CHECKPOINT_BYTES = 300_000_000, 40
_GENERATED = {"train": 1024, "val": 512, "test": 1024}


def plan(graph: Graph) -> None:
    spec = graph.spec
    _check(graph)
    tested = bool(spec.data.path or spec.data.test)
    if tested:
        data.read_test_only(graph)
    models.resolve_without_data(graph)
    its, own = graph.about("teacher"), graph.about("student")
    classes = _classes(graph, its["blueprint"]["classes"])
    if tested:
        data.plan_frames(graph)
    teacher.plan_origin(graph, "", None)

    (part,) = graph.objective.parts
    schedule = graph.defaults.data_free_schedule(its, own, part["options"], ROUNDS_AN_EPOCH, graph.pretrained_student)
    if part["options"].get("inherit"):
        heir = {"inherit": not graph.pretrained_student, "convolutional": own["convolutional"]}
        part = part | {"options": part["options"] | heir}
    settings = {"blueprint": own["blueprint"], "pretrained": graph.pretrained_student, "methods": [part]}
    settings |= {
        "schedule": schedule | {"average": spec.distill.weight_average},
        "rounds": ROUNDS_AN_EPOCH,
        "samples": sum(_GENERATED.values()),
    }
    images = schedule["epochs"] * ROUNDS_AN_EPOCH * schedule["batch_size"]
    drawing = _GENERATOR_SECONDS * generator_scale(its["blueprint"]["size"], part["options"])
    seconds = images * (drawing + 1.3 * data_free_cost(its["seconds"], own["seconds"], part["options"]))
    frame = math.prod(own["blueprint"]["size"]) * its["blueprint"]["channels"]
    disk = _POOL_AND_GENERATOR_BYTES + _CHECKPOINT_BYTES * own["parameters"] + settings["samples"] * frame
    context = {"flops": its["flops"], "own_code": graph.has_own_code}
    inputs = graph.named("teacher")
    graph.add(Stage("distill", "data_free:train", settings, inputs, {}, context, seconds=seconds, disk=disk))
    graph.recipe["distill"] = "{}, {epochs} epochs of {} rounds, batch {batch_size}".format(
        graph.objective.words[0], ROUNDS_AN_EPOCH, **schedule
    )

    settings = {"classes": classes, "counts": _GENERATED}
    inputs = graph.named("teacher", "distill", "data", frames=graph.frames if tested else None)
    disk = (sum(_GENERATED.values()) + graph.images.get("test", 0)) * frame
    graph.add(Stage("generated", "data_free:generated", settings, inputs, seconds=2, disk=disk))
    graph.images = {"train": 0, "val": 0, "test": graph.images.get("test", 0)}
    if tested:
        teacher.plan_test(graph, "", graph.stages["teacher"], its, list(range(len(classes))))
        if own["blueprint"]["size"] != its["blueprint"]["size"]:
            graph.notes.append("The teacher is scored on test images of the student's size, which may understate it.")
    graph.notes.append("Without training images there is no baseline, and the probabilities are not calibrated.")


def _check(graph: Graph) -> None:
    spec, name = graph.spec, graph.spec.method
    if not spec.teachers[0].weights:
        raise InputError(f"{name} needs a trained teacher: give teacher.model and teacher.weights.")
    needing_images: Json = {"init": spec.init, "finetune": spec.finetune, "data.unlabeled": spec.data.unlabeled}
    needing_images |= {"data.val": spec.data.val, 'student.model "auto"': spec.student.model == "auto"}
    if refused := [setting for setting, value in needing_images.items() if value]:
        raise InputError(f"{name} opens no training image, so it cannot use {', '.join(refused)}.")
    if not (spec.data.path or spec.data.test) and (spec.gates.min_accuracy, spec.gates.min_recall) != (None, None):
        raise InputError("gates: accuracy is unknown without test images. Give data.test, or remove that gate.")


def _classes(graph: Graph, count: int) -> list[str]:
    named, tested = graph.spec.teachers[0].classes, graph.facts.get("data", {}).get("classes", [])
    classes = named or (tested if len(tested) == count else [str(number) for number in range(count)])
    if unknown := [name for name in tested if name not in classes]:
        raise InputError(
            f"The teacher's {count} outputs do not include these classes of the test images: {some(unknown)}. "
            "Name its outputs in teacher.classes, as the data spells them."
        )
    if not named and classes != [str(number) for number in range(count)]:
        graph.notes.append(
            f"The teacher's outputs are taken to be {some(classes)}, in order. If not, set teacher.classes."
        )
    if "data" in graph.facts:
        counts = dict(zip(tested, graph.facts["data"]["counts"]["test"], strict=True))
        data.check_recall_gates(graph.spec, {name: counts.get(name, 0) for name in classes})
    return classes
