"""Stages that choose the delivered file, bundle it and report on it."""

import numpy as np
from scipy.special import softmax

from kdpipe.data import notes
from kdpipe.data.images import Images
from kdpipe.data.reading import read_source
from kdpipe.export.bundle import write_bundle
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.report import metrics, page, verdict
from kdpipe.report.table import as_csv
from kdpipe.specs.recipe import is_unbalanced


def _files(job: Job) -> dict[str, tuple[str, Json]]:
    """Each precision's stage and facts."""
    stages = [name for name in ("export", "quantize") if name in job.inputs]
    return {precision: (name, about) for name in stages for precision, about in job.facts(name)["files"].items()}


def bundle(job: Job) -> Json:
    settings, files, here = job.settings, _files(job), job.facts("latency")
    timed = settings["device"] or here
    measured = {
        p: about | {"latency": timed["latency_ms"].get(about["architecture"])} for p, (_, about) in files.items()
    }
    int8 = job.facts("quantize") if "quantize" in job.inputs else None
    exported = job.facts("export")
    chosen, why = verdict.choose(measured, int8, settings["int8"], settings["gates"])
    if exported["packed"]:
        why = "Its low-precision weights are packed in the file, and become floats when it is loaded."
    offered = {"student.onnx": chosen} | {
        f"student.{precision}.onnx": precision
        for precision in files
        if precision != chosen and (precision == "float" or (precision == "int8" and int8 and int8["accurate"]))
    }
    contents = {name: (job.inputs[files[p][0]] / f"{p}.onnx").read_bytes() for name, p in offered.items()}
    data, delivered = job.facts("data"), measured[chosen]
    val_logits = np.load(job.inputs[files[chosen][0]] / f"{chosen}-val.npy")
    delivered["val"] = metrics.scores(val_logits, Images(job.inputs["frames"], "val").labels)
    gates = verdict.chance_gate(delivered["val"] if verdict.chance_split(data) == "val" else delivered, data["classes"])
    facts = {
        "precision": chosen,
        "why": why,
        "files": measured,
        "offered": offered,
        "checksums": write_bundle(job.out, contents),
        "hardware": timed["hardware"],
        "on_device": bool(settings["device"]),
        "model": settings["about"]["names"][exported["model"]],
        "accuracy_known": data.get("accuracy_known", True),
        "gates": gates + verdict.gates(delivered, settings["gates"], data["classes"]),
        "limits": settings["gates"],
        "unbalanced": any(is_unbalanced(data["counts"][split]) for split in ("train", "val")),
        "confidence": _confidence(job, files[chosen][0], chosen, data),
    }
    card = page.model_card(facts | {"data": data, "about": settings["about"], "interface": settings["interface"]})
    (job.out / "MODEL_CARD.md").write_bytes(card.encode())
    return facts


def _confidence(job: Job, stage: str, precision: str, data: Json) -> Json:
    temperature = job.facts("export")["temperature"]
    logits = {split: np.load(job.inputs[stage] / f"{precision}-{split}.npy") for split in ("val", "test")}
    labels = {split: Images(job.inputs["frames"], split).labels for split in logits}
    facts: Json = {
        "temperature": temperature,
        "error_before": metrics.calibration_error(logits["test"], labels["test"]),
        "error_after": metrics.calibration_error(logits["test"] / temperature, labels["test"]),
        "thresholds": [],
    }
    if (
        "accuracy_known" not in data
        and len(data["classes"]) == 2
        and all(len(set(values)) == 2 for values in labels.values())
    ):
        asked = job.settings["gates"]["min_recall"]
        rarer = data["classes"][int(np.argmin(data["counts"]["train"]))]
        for name, own in (asked if isinstance(asked, dict) else {rarer: asked}).items():
            number = data["classes"].index(name)
            val, test = ((softmax(logits[s] / temperature, axis=1)[:, number], labels[s] == number) for s in logits)
            wanted = sorted({0.9, 0.95, 0.99, own or 0.9})
            facts["thresholds"] += [metrics.threshold_for(recall, val, test) | {"class": name} for recall in wanted]
    return facts


def report(job: Job) -> Json:
    everything = {name: job.facts(name) for name in job.inputs}
    labelled = "generated" if "generated" in everything else "data"
    data, delivered, evaluated, here = (everything[name] for name in (labelled, "bundle", "evaluate", "latency"))
    chosen = delivered["files"][delivered["precision"]]
    scores = evaluated["scores"] | {"onnx": chosen}
    latencies = {"teacher": here.get("teacher"), "onnx": chosen["latency"]}
    said = verdict.remarks(scores, evaluated["gain"], delivered, here, everything["distill"]["distilled"], data)
    said += [note for facts in everything.values() for note in facts.get("notes", [])]
    facts = delivered | {
        "accuracy": {role: values["top1"] for role, values in scores.items() if delivered["accuracy_known"]},
        "latency_ms": {role: timing["p50"] for role, timing in latencies.items() if timing},
        "latencies": latencies,
        "host": here["hardware"],
        "classes": data["classes"],
        "scores": scores,
        "gain": evaluated["gain"],
        "int8": {key: value for key, value in everything.get("quantize", {}).items() if key != "files"},
        "considered": job.settings["considered"],
        "unreadable": len(everything.get("data", {}).get("unreadable", [])),
        "notes": said,
    }

    test = Images(job.inputs[labelled], "test")
    logits = np.load(job.inputs[_files(job)[delivered["precision"]][0]] / f"{delivered['precision']}-test.npy")
    probabilities = softmax(logits / delivered["confidence"]["temperature"], axis=1)
    names = [f"generated image {number}" for number in range(len(test))]
    if "data" in job.inputs:
        items = read_source(job.context["source"]).items
        names = [items[position].name for position in Images(job.inputs["data"], "test").positions]
    answers = [
        (name, data["classes"][row.argmax()], float(row.max()), data["classes"][label])
        for name, row, label in zip(names, probabilities, test.labels, strict=True)
    ]
    truth = "true label" if delivered["accuracy_known"] else "teacher's label"
    (job.out / "predictions.csv").write_bytes(as_csv(("image", "label", "probability", truth), answers))
    problems = [note for found in everything.values() if "leaks" in found for note in notes.problems(found)]
    extras = {"data": data, "problems": problems, "recipe": job.settings["recipe"]}
    html = page.render(facts | extras, everything, job.inputs, job.settings["graph"], test, names, probabilities)
    (job.out / "report.html").write_bytes(html.encode(errors="replace"))
    return facts
