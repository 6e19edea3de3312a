"""Chooses the delivered file, applies the gates, and says plainly how it went."""

from kdpipe.files import Json

# Below either, a stopwatch's noise could decide, and a rerun might deliver another file.
_LEAST_SPEED_UP, _LEAST_SAVING_MS = 1.15, 0.2
_CHANCE_GATE, _FEW_IMAGES = "above_chance", 60


def clear_of_chance(classes: int) -> float:
    """The least balanced accuracy that shows a teacher or a student to have learnt something."""
    chance = 1 / classes
    return chance + min(max(chance / 2, 0.02), 0.1)


def choose(files: dict[str, Json], int8: Json | None, wanted: bool | str, limits: Json) -> tuple[str, str]:
    """The precision to deliver, and why. Only validation scores count here."""
    if "fp16" in files:
        return "fp16", "export.fp16 asks for half precision."
    if int8 is None:
        return "float", "export.int8 is false."
    if "int8" not in files:
        return "float", f"The student cannot be quantised: {int8['error']}"
    loss = f"int8 loses {100 * max(0, int8['loss']):.1f} points on validation images"
    if wanted is True:
        return "int8", f"export.int8 asks for it; {loss}{'' if int8['accurate'] else ', which is more than allowed'}."
    if not int8["accurate"]:
        return "float", f"{loss}, which is more than export.max_int8_loss allows."
    full, small = files["float"], files["int8"]
    if not small["latency"]:
        return "float", "The device's timings do not include the int8 file. Benchmark this bundle there."
    if limits["max_size_mb"] and full["size_mb"] > limits["max_size_mb"]:
        return "int8", f"The float file is over the size gate, and {loss}."
    before, after = full["latency"]["p50"], small["latency"]["p50"]
    times = f"{after:.2f} ms against {before:.2f} ms"
    needed = limits["max_latency_ms"] and after <= limits["max_latency_ms"] < before
    if needed or (before >= _LEAST_SPEED_UP * after and before - after >= _LEAST_SAVING_MS):
        return "int8", f"It is faster than the float file ({times}), and {loss}."
    return "float", f"int8 is accurate enough, but not clearly faster ({times})."


def chance_gate(scores: Json, classes: list[str]) -> list[Json]:
    """No spec asks for this gate, so it is listed only when it is missed."""
    value, limit = scores["balanced_accuracy"], clear_of_chance(len(classes))
    return [{"name": _CHANCE_GATE, "limit": round(limit, 4), "value": value, "passed": False}] if value < limit else []


def gates(file: Json, limits: Json, classes: list[str]) -> list[Json]:
    results = []

    def gate(name: str, limit: float | None, value: float | None) -> None:
        if limit is not None:
            passed = value is not None and (value >= limit if name.startswith("min") else value <= limit)
            results.append({"name": name, "limit": limit, "value": value, "passed": passed})

    gate("min_accuracy", limits["min_accuracy"], file["top1"])
    recall, asked = dict(zip(classes, file["recall"], strict=True)), limits["min_recall"]
    if isinstance(asked, float):
        asked = {min(recall, key=lambda name: -1 if recall[name] is None else recall[name]): asked}
    for name, limit in (asked or {}).items():
        gate(f"min_recall of {name}", limit, recall[name])
    gate("max_latency_ms", limits["max_latency_ms"], file["latency"] and file["latency"]["p50"])
    gate("max_size_mb", limits["max_size_mb"], file["size_mb"])
    return results


def holds_on_validation(file: Json, limits: Json, classes: list[str]) -> bool:
    """Whether every gate holds with validation scores in place of test scores. A class without any is not judged."""
    val, asked = file["val"], limits["min_recall"]
    recall = {name: value for name, value in zip(classes, val.get("recall", []), strict=False) if value is not None}
    wanted = asked if isinstance(asked, dict) else dict.fromkeys(classes, asked)
    scores = file | {"top1": val["top1"], "recall": list(recall.values())}
    judged = gates(scores, limits | {"min_recall": {name: wanted.get(name) for name in recall}}, list(recall))
    return all(gate["passed"] for gate in [*chance_gate(val, classes), *judged])


def _missed(gate: Json, data: Json) -> str:
    if gate["name"] != _CHANCE_GATE:
        value = "not measured" if gate["value"] is None else format(gate["value"], ".4g")
        return f"Missed {gate['name']}: {value}, and the limit is {gate['limit']:g}."
    split = chance_split(data)
    count, kind = data["images"][split], "validation" if split == "val" else "test"
    kind = kind if data.get("accuracy_known", True) else "generated"
    said = (
        f"The student is at chance: its balanced accuracy on {count} {kind} images is {gate['value']:.1%}, "
        f"and it must reach {gate['limit']:.1%}. Check distill.lr and distill.epochs."
    )
    if split == "val" and count < _FEW_IMAGES:
        said += " A good student can also miss on so few images: give more in data.val, or raise data.val_fraction."
    return said


def chance_split(data: Json) -> str:
    """A data-free run's validation images are made to fool the student. Its test images are real, if any are."""
    return "test" if "accuracy_known" in data else "val"


def remarks(scores: Json, gain: Json | None, delivered: Json, latency: Json, distilled: bool, data: Json) -> list[str]:
    said = [_missed(gate, data) for gate in delivered["gates"] if not gate["passed"]]
    if not delivered["accuracy_known"]:
        said.append(
            f"Accuracy is unknown without test images. The file agrees with the teacher on "
            f"{scores['onnx']['top1']:.1%} of freshly generated ones."
        )
    if gain and distilled:
        points = {key: f"{100 * value:+.1f}" for key, value in gain.items()}
        size = "{value} points over the baseline (95% interval {low} to {high})".format(**points)
        if gain["value"] <= 0:
            said.append(f"Distilling did not help: {size}.")
        else:
            said.append(f"Distilling gave {size}{'' if gain['low'] > 0 else ', which could be chance'}.")
        fairly_scored = "teacher" in scores and not scores["teacher"].get("may_be_inflated")
        if fairly_scored and scores["teacher"]["top1"] <= scores["baseline"]["top1"]:
            said.append(
                "The teacher is no better than the baseline, so it has little to teach. Try a stronger teacher."
            )
    said.append(f"Delivered {delivered['precision']}. {delivered['why']}")
    if not latency["quiet"] and not delivered["on_device"]:
        said.append("The machine was busy, so latencies may be too high. Measure again with --force latency.")
    return said
