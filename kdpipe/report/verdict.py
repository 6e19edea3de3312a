"""Chooses the delivered file, applies the gates, and says plainly how it went."""

from kdpipe.files import Json

# Below either, a stopwatch's noise could decide, and a rerun might deliver another file.
_LEAST_SPEED_UP, _LEAST_SAVING_MS = 1.15, 0.2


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


def remarks(scores: Json, gain: Json | None, delivered: Json, latency: Json, distilled: bool) -> list[str]:
    said = [
        f"Missed {gate['name']}: {'not measured' if gate['value'] is None else format(gate['value'], '.4g')}, "
        f"and the limit is {gate['limit']:g}."
        for gate in delivered["gates"]
        if not gate["passed"]
    ]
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
        if "teacher" in scores and scores["teacher"]["top1"] <= scores["baseline"]["top1"]:
            said.append(
                "The teacher is no better than the baseline, so it has little to teach. Try a stronger teacher."
            )
    said.append(f"Delivered {delivered['precision']}. {delivered['why']}")
    if not latency["quiet"] and not delivered["on_device"]:
        said.append("The machine was busy, so latencies may be too high. Measure again with --force latency.")
    return said
