"""Applies the gates, and says plainly how it went."""

from dataclasses import replace

from kdpipe.facts.data import LabelledFacts
from kdpipe.facts.delivery import BundleFacts, CrossValidation, FileFacts, Gain, Gate, LatencyFacts
from kdpipe.facts.training import Scores
from kdpipe.recipe.teaching import clear_of_chance
from kdpipe.specs.model import Gates

_CHANCE_GATE, _FEW_IMAGES = "above_chance", 60
_WORTH_TEACHING = 0.02
"""A teacher is advised against only if the images rule out that it leads the baseline by this much."""


def chance_gate(scores: Scores, classes: list[str]) -> list[Gate]:
    """No spec asks for this gate, so it is listed only when it is missed."""
    value, limit = scores.balanced_accuracy, clear_of_chance(len(classes))
    return [Gate(_CHANCE_GATE, round(limit, 4), value, passed=False)] if value < limit else []


def judged_on(data: LabelledFacts) -> str:
    """The split that shows whether the student is at chance.

    A data-free run's validation images are made to fool the student, and a teacher's guesses may be at chance too.
    """
    return "test" if data.is_generated or ("val" in data.guessed and data.has_test_labels) else "val"


def gates(file: FileFacts, limits: Gates, classes: list[str]) -> list[Gate]:
    recall, asked = dict(zip(classes, file.recall, strict=False)), limits.min_recall
    if isinstance(asked, float):
        asked = {min(recall, key=lambda name: (recall[name] is not None, recall[name])): asked}
    measured = [
        ("min_accuracy", limits.min_accuracy, file.top1),
        *((f"min_recall of {name}", limit, recall[name]) for name, limit in (asked or {}).items()),
        ("max_latency_ms", limits.max_latency_ms, file.latency.p50 if file.latency else None),
        ("max_size_mb", limits.max_size_mb, file.size_mb),
    ]
    return [
        Gate(name, limit, value, value is not None and (value >= limit if name.startswith("min") else value <= limit))
        for name, limit, value in measured
        if limit is not None
    ]


def holds_on_validation(file: FileFacts, limits: Gates, classes: list[str]) -> bool:
    """Whether every gate holds with validation scores in place of test scores. A class without any is not judged."""
    seen = [name for name, recall in zip(classes, file.val.recall, strict=False) if recall is not None]
    asked = dict.fromkeys(seen, limits.min_recall) if isinstance(limits.min_recall, float) else limits.min_recall or {}
    limits = limits.model_copy(update={"min_recall": {name: asked[name] for name in seen if name in asked}})
    judged = gates(replace(file, top1=file.val.top1, recall=file.val.recall), limits, classes)
    return all(gate.passed for gate in chance_gate(file.val, classes) + judged)


def _missed(gate: Gate, data: LabelledFacts) -> str:
    if gate.name != _CHANCE_GATE:
        value = "not measured" if gate.value is None else format(gate.value, ".4g")
        return f"Missed {gate.name}: {value}, and the limit is {gate.limit:g}."
    split = judged_on(data)
    kind = "generated" if data.accuracy_known is False else {"val": "validation", "test": "test"}[split]
    count, score = data.images[split], "agreement with the teacher" if split in data.guessed else "accuracy"
    said = (
        f"The student is at chance: its balanced {score} on {count} {kind} images is {gate.value:.1%}, "
        f"and it must reach {gate.limit:.1%}. Check distill.lr and distill.epochs."
    )
    if data.guessed and split == "test":
        said += " If the teacher is at chance too, check the classes, their order and teacher.mean and teacher.std."
    elif not data.is_generated and count < _FEW_IMAGES:
        more = "add more" if data.folds or data.guessed else "give more in data.val, or raise data.val_fraction"
        said += f" A good student can also miss on so few images: {more}."
    return said


def scored_by_folds(crossing: CrossValidation, precision: str) -> str:
    figures = {"test": "accuracy, predictions and gates", "val": "calibration and thresholds"}
    said = (
        f"The images are few, so the delivered model learnt from all that you did not set aside. Its "
        f"{', '.join(figures[split] for split in figures if split in crossing.splits)} are cross-validated: they come "
        f"from {crossing.folds} students that were trained the same way, each without the images that it scores."
    )
    if len(crossing.splits) == len(figures):
        said += " The same answers also guided the run's few choices, so they may flatter a little."
    return said if precision == "float" else f"{said} Those students ran in float, not in {precision}."


def remarks(
    scores: dict[str, Scores],
    gain: Gain | None,
    teacher_gain: Gain | None,
    delivered: BundleFacts,
    latency: LatencyFacts,
    data: LabelledFacts,
) -> list[str]:
    """The gains are over the baseline, if the student was distilled."""
    said = [_missed(gate, data) for gate in delivered.gates if not gate.passed]
    if delivered.interval:
        low, high = delivered.interval
        said.append(f"On new images like these, expect an accuracy of {low:.1%} to {high:.1%} (95% interval).")
    else:
        images = "freshly generated ones" if data.is_generated else f"{data.images['test']} images that it never saw"
        said.append(
            f"Accuracy is unknown without labelled test images, which data.test can give. The file agrees with the "
            f"teacher on {scores['onnx'].top1:.1%} of {images}."
        )
    if "val" in data.guessed:
        said.append(
            "The teacher's answers stood in for labels in choosing the epoch, int8 and the calibration. Judge them by "
            "the report's sheets of photos. `kdpipe label` picks the photos most worth labelling."
        )
    if delivered.cross_validation:
        said.append(scored_by_folds(delivered.cross_validation, delivered.precision))
    if gain:
        interval = f"95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f}"
        size = f"{100 * gain.value:+.1f} points over the baseline ({interval})"
        doubt = ", which could be chance" if gain.low <= 0 <= gain.high else ""
        said.append(f"Distilling {'gave' if gain.value > 0 else 'did not help:'} {size}{doubt}.")
    if teacher_gain and teacher_gain.high < _WORTH_TEACHING and not scores["teacher"].may_be_inflated:
        said.append("The teacher is no better than the baseline, so it has little to teach. Try a stronger teacher.")
    verb = "Delivered" if all(gate.passed for gate in delivered.gates) else "The rejected file is"
    said.append(f"{verb} {delivered.precision}. {delivered.why}")
    if not latency.quiet and not delivered.on_device:
        said.append("The machine was busy, so latencies may be too high. Measure again with --force latency.")
    return said
