"""Which files are written, and which of them is delivered."""

from kdpipe.facts.data import LabelledFacts
from kdpipe.facts.delivery import FileFacts, Int8Search
from kdpipe.specs.model import Gates, Spec

# Below either, a stopwatch's noise could decide, and a rerun might deliver another file.
_LEAST_SPEED_UP, _LEAST_SAVING_MS = 1.15, 0.2
_TOO_FEW = "There are too few held-out images to show that int8 keeps its accuracy. export.int8 true asks for it."


def formats(spec: Spec) -> list[str]:
    """Names in kdpipe.export.formats. int8 is not among them, since a stage of its own searches for that file."""
    return ["float", "fp16"] if spec.export.fp16 else ["float"]


def needs_int8(spec: Spec) -> bool:
    """Whether the spec asks for it, or may depend on it."""
    return bool(spec.export.int8 is True or spec.gates.max_size_mb or spec.gates.max_latency_ms)


def searches_int8(spec: Spec, data: LabelledFacts) -> bool:
    """Without validation images that are new to the student, only if the spec has a use for int8."""
    return needs_int8(spec) or "val" not in data.crossed


def choose(
    files: dict[str, FileFacts], int8: Int8Search | None, wanted: bool | str, gates: Gates, held_out: bool
) -> tuple[str, str]:
    """The precision to deliver, and why. Only validation scores count, and without `held_out` they show little."""
    if "fp16" in files:
        return "fp16", "export.fp16 asks for half precision."
    if int8 is None:
        return "float", _TOO_FEW if wanted else "export.int8 is false."
    if "int8" not in files:
        return "float", f"The student cannot be quantised: {int8.error}"
    loss = f"int8 loses {100 * max(0, int8.loss):.1f} points on {'validation' if held_out else 'training'} images"
    if wanted is True:
        return "int8", f"export.int8 asks for it; {loss}{'' if int8.accurate else ', which is more than allowed'}."
    if not int8.accurate:
        return "float", f"{loss}, which is more than export.max_int8_loss allows."
    full, small = files["float"], files["int8"]
    if not (full.latency and small.latency):
        return "float", "The device's timings do not include the int8 file. Benchmark this bundle there."
    if gates.max_size_mb and full.size_mb > gates.max_size_mb:
        return "int8", f"The float file is over the size gate, and {loss}."
    before, after = full.latency.p50, small.latency.p50
    times = f"{after:.2f} ms against {before:.2f} ms"
    needed = gates.max_latency_ms and after <= gates.max_latency_ms < before
    if not (needed or held_out):
        return "float", _TOO_FEW
    if needed or (before >= _LEAST_SPEED_UP * after and before - after >= _LEAST_SAVING_MS):
        return "int8", f"It is faster than the float file ({times}), and {loss}."
    return "float", f"int8 is accurate enough, but not clearly faster ({times})."
