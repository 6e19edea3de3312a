"""The init, distill and baseline stages."""

from kdpipe.errors import InputError
from kdpipe.files import Json
from kdpipe.pipeline.graph import teacher
from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.methods import SETTINGS
from kdpipe.specs.model import Init

_INIT_SHARE = 0.15
_WARM_START_PACE, _GROWN_PACE = 0.25, 2
_FOR_THE_GRAPH = ("generations", "peers", "trainer")


def _on_labels(smoothing: float = SETTINGS["smoothing"].default) -> Json:
    return {"methods": [{"method": "labels", "options": {"smoothing": smoothing}}]}


def plan(graph: Graph) -> None:
    spec, start = graph.spec, {"blueprint": graph.about("student")["blueprint"], "pretrained": graph.pretrained_student}
    from_baseline = spec.method == "apprentice" and graph.objective.options["scheme"] == "C"
    if from_baseline and spec.init:
        raise InputError("apprentice's scheme C starts from the baseline, so it cannot also start from init.")
    if spec.init:
        _plan_init(graph, spec.init, start)
    if from_baseline:
        _plan_baseline(graph, start, warm_start=True)
    if spec.method == "born_again":
        _plan_generations(graph, start)
    else:
        _plan_distill(graph, "distill", start, graph.stages.get("baseline") or graph.stages.get("init"), graph.teachers)
    if spec.baseline and not from_baseline:
        _plan_baseline(graph, start, warm_start=bool(spec.init and spec.init.grows))


def _plan_init(graph: Graph, asked: Init, start: Json) -> None:
    inputs, about = graph.named("data", teacher=graph.final_teacher()), graph.about("student")
    settings: Json
    if asked.grows:
        settings = start | {"method": asked.method, "columns": graph.stages["targets"].settings["columns"]}
        graph.add(Stage("init", "student:grow", settings | {"seed": graph.spec.seed}, inputs, seconds=1))
        graph.recipe["init"] = f"{asked.method}, from the teacher"
        return
    schedule = graph.schedule(asked, graph.transfer_images, _INIT_SHARE)
    pairs = graph.facts["resolve"]["pairs"]["init"]
    settings = start | {"methods": [{"method": asked.method, "options": {}}], "needs": ["maps"], "pairs": pairs}
    inputs |= graph.named("unlabeled")
    graph.add_training("init", "student:initialise", settings | {"schedule": schedule}, inputs, about, asked.method)
    graph.recipe["init"] += f"; {_in_words(pairs)}"


def _in_words(pairs: list[list[Json]]) -> str:
    return ", ".join(f"{its['name']} to {own['name']}" for its, own in pairs)


def _distill_schedule(graph: Graph, images: int, init: Stage | None, seed_step: int = 0) -> Json:
    spec, schedule = graph.spec, graph.schedule(graph.spec.distill, images)
    schedule |= {"seed": schedule["seed"] + seed_step, "average": spec.distill.weight_average}
    if init and init.task != "student:initialise" and not spec.distill.lr:  # it has learnt the task already
        # Trained kernels are large, and Muon's steps do not grow with them: at a low rate, new layers would stay idle.
        bold = (
            init.task == "student:grow" and schedule["optimizer"] == "muon" and graph.about("student")["convolutional"]
        )
        schedule["lr"] *= _GROWN_PACE if bold else _WARM_START_PACE
    return schedule


def _plan_distill(graph: Graph, name: str, start: Json, init: Stage | None, teachers: Json, seed_step: int = 0) -> None:
    """`teachers` are facts by the suffix of their stages."""
    spec, objective = graph.spec, graph.objective
    schedule = _distill_schedule(graph, graph.student_images, init, seed_step)
    methods = [
        part | {"options": {key: value for key, value in part["options"].items() if key not in _FOR_THE_GRAPH}}
        if "imports" not in part
        else part
        for part in objective.parts
    ]
    settings: Json = start | {"methods": methods, "schedule": schedule} | _companions(graph)
    inputs = graph.named("data", frames=graph.frames, init=init)
    if objective.needs:
        roles = dict(zip(teachers, graph.teachers, strict=True))
        views = graph.stages[f"targets{next(iter(teachers))}"].settings["views"]
        pairs = graph.facts["resolve"]["pairs"].get("distill", [])
        settings |= {"needs": sorted(objective.needs), "views": views, "pairs": pairs}
        settings |= {"view_average": spec.distill.view_average if views else 0, "fallback": _fallback(graph, init)}
        for suffix, role in roles.items():
            targets = inputs[f"targets{role}"] = graph.stages[f"targets{suffix}"]
            if not views or "network" in objective.needs:
                inputs[f"teacher{role}"] = targets.inputs["teacher"]
        inputs |= graph.named("unlabeled")
        teachers = {role: teachers[suffix] for suffix, role in roles.items()}
    words = " + ".join(objective.words)
    graph.add_training(name, "student:train", settings, inputs, graph.about("student"), words, teachers=teachers)
    if settings.get("pairs"):
        graph.recipe[name] += f"; {_in_words(settings['pairs'])}"


def _fallback(graph: Graph, init: Stage | None) -> Json | None:
    """Only the default recipe gives up on its teacher."""
    spec = graph.spec
    if spec.teachers[0].model or spec.method != "kd" or spec.distill.add:
        return None
    fallback = _on_labels()
    if "unlabeled" in graph.stages:
        fallback["schedule"] = _distill_schedule(graph, graph.images["train"], init)
    return fallback | {
        "to_beat": graph.facts.get("augment", {}).get("balanced_accuracy", 0),
        "rare_detail": graph.rare_detail,
    }


def _companions(graph: Graph) -> Json:
    companions = []
    for role in graph.companions:
        about, pretrained = graph.about(role), graph.stages["resolve"].settings[role]["pretrained"]
        asked = graph.spec.distill.model_copy(update={"epochs": graph.student_schedule["epochs"]})
        lr = graph.defaults.schedule(asked, about, graph.student_images, pretrained, 0)["lr"]
        pace = round(lr / graph.student_schedule["lr"], 3)
        companions.append({"blueprint": about["blueprint"], "pretrained": pretrained, "pace": pace})
    return {"companions": companions} if companions else {}


def _plan_generations(graph: Graph, start: Json) -> None:
    """Generation 0 is the teacher. A stage's key does not say whether it is the last, so one more trains only that."""
    about, count, teachers = graph.about("student"), graph.objective.options["generations"], graph.teachers
    reading = {"origin": "trained", "check": False}
    if not graph.members:
        settings = start | _on_labels(0.0) | {"schedule": graph.student_schedule}
        graph.add_training("teacher", "student:train", settings, graph.named("data", frames=graph.frames), about)
        teacher.plan_targets(graph, "", graph.stages["teacher"], about, reading)
        teacher.plan_test(graph, "", graph.stages["teacher"], about, graph.stages["targets"].settings["columns"])
    for number in range(1, count + 1):
        name = "distill" if number == count else f"distill_{number}"
        _plan_distill(graph, name, start, graph.stages.get("init") if number == 1 else None, teachers, number << 20)
        if number < count:
            teacher.plan_targets(graph, f"_{number}", graph.stages[name], about, reading)
            teachers = {f"_{number}": about}


def _plan_baseline(graph: Graph, start: Json, warm_start: bool) -> None:
    """The student's own training, without a teacher. With `warm_start`, the student goes on from a trained network."""
    # A rate that was chosen to fine-tune a trained network would hold back a new one.
    asked = graph.spec.distill.model_copy(update={"lr": None}) if warm_start else graph.spec.distill
    on_labels = _on_labels(graph.objective.options["smoothing"]) if graph.spec.method == "labels" else _on_labels()
    schedule = graph.schedule(asked, graph.images["train"])
    if asked.weight_average:
        schedule["average"] = asked.weight_average
    settings, inputs = start | on_labels | {"schedule": schedule}, graph.named("data", frames=graph.frames)
    graph.add_training("baseline", "student:train", settings, inputs, graph.about("student"))
