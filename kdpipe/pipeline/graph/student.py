"""The init, distill and baseline stages."""

from kdpipe.files import Json
from kdpipe.pipeline.graph.state import Graph
from kdpipe.specs.catalog import METHODS
from kdpipe.specs.model import Init, Training

_ON_LABELS = {"method": "labels", "options": {"smoothing": 0.1}}
_INIT_SHARE = 0.15


def plan(graph: Graph) -> None:
    about = graph.about("student")
    start = {"blueprint": about["blueprint"], "pretrained": graph.pretrained_student}
    if graph.spec.init:
        _plan_init(graph, graph.spec.init, start)
    _plan_distill(graph, start)
    if graph.spec.baseline:
        _plan_baseline(graph, start)


def _schedule(graph: Graph, asked: Training, images: int, share: float = 1) -> Json:
    flops = graph.about("student")["flops"]
    return graph.defaults.schedule(asked, flops, images, graph.pretrained_student, graph.spec.seed, share)


def _plan_init(graph: Graph, asked: Init, start: Json) -> None:
    pairs, schedule = graph.facts["resolve"]["pairs"], _schedule(graph, asked, graph.transfer_images, _INIT_SHARE)
    settings = start | {"method": asked.method, "pairs": pairs, "schedule": schedule}
    inputs = graph.named("data", "unlabeled", teacher=graph.final_teacher)
    graph.add_training("init", "student:initialise", settings, inputs)
    graph.recipe["init"] += "; " + ", ".join(f"{its['name']} to {own['name']}" for its, own in pairs)


def _plan_distill(graph: Graph, start: Json) -> None:
    spec, settings = graph.spec, start | _ON_LABELS | {"schedule": graph.student_schedule}
    inputs = graph.named("data", "init", frames=graph.frames)
    if not METHODS[spec.distill.method].needs_teacher:
        graph.add_training("distill", "student:train", settings, inputs)
        return
    options, views = graph.defaults.distill_options(), graph.stages["targets"].settings["views"]
    to_beat = graph.facts.get("augment", {}).get("balanced_accuracy", 0)
    settings |= {"method": spec.distill.method, "options": options, "views": views}
    settings["fallback"] = None if spec.teacher.model else _ON_LABELS | {"to_beat": to_beat}
    inputs |= graph.named("targets", "unlabeled", teacher=None if views else graph.final_teacher)
    graph.add_training("distill", "student:train", settings, inputs)
    graph.recipe["distill"] += "; temperature {temperature:g}, alpha {alpha:g}, features {features:g}".format(**options)


def _plan_baseline(graph: Graph, start: Json) -> None:
    distill = graph.spec.distill
    # Unlabelled images make the student's epochs longer, so the baseline gets the number that suits its own data.
    epochs = distill.epochs if "unlabeled" in graph.stages else graph.student_schedule["epochs"]
    schedule = _schedule(graph, Training(epochs=epochs, batch_size=distill.batch_size), graph.images["train"])
    inputs = graph.named("data", frames=graph.frames)
    graph.add_training("baseline", "student:train", start | _ON_LABELS | {"schedule": schedule}, inputs)
