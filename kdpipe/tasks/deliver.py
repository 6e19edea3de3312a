"""Stages that choose the delivered file, bundle it and report on it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kdpipe.data import notes
from kdpipe.data.images import Images
from kdpipe.data.reading import read_source
from kdpipe.export.bundle import write_bundle
from kdpipe.facts.data import DataFacts, LabelledFacts, Noted
from kdpipe.facts.delivery import BundleFacts, Confidence, CrossValidation, ReportFacts
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Job
from kdpipe.labels import label_kind
from kdpipe.labels.single import threshold_for
from kdpipe.recipe.data import is_unbalanced
from kdpipe.recipe.delivery import choose
from kdpipe.record import Built, Nothing
from kdpipe.report import page, verdict
from kdpipe.report.sheets import class_sheets
from kdpipe.report.table import as_csv
from kdpipe.stages.data import DATA, FOLDS, GUESSED_FRAMES
from kdpipe.stages.data_free import GENERATED
from kdpipe.stages.delivery import (
    BUNDLE,
    EVALUATE,
    EXPORT,
    LATENCY,
    QUANTIZE,
    REPORT,
    BundleInputs,
    BundleSettings,
    Exported,
    ReportInputs,
    ReportSettings,
)
from kdpipe.stages.guesses import GUESS
from kdpipe.stages.student import TRAIN
from kdpipe.tasks import implements


@implements(BUNDLE)
def bundle(job: Job[BundleSettings, BundleInputs]) -> BundleFacts:
    settings, inputs, stages = job.settings, job.inputs, job.inputs.stages
    timed = settings.device or inputs.latency.facts
    data = _with_guesses(inputs.data.facts, inputs.frames.folder)
    int8 = inputs.quantize.facts.search if inputs.quantize else None
    files = {name: stage.facts.files[name] for name, stage in stages.items()}
    files = {name: replace(file, latency=timed.latency_ms.get(file.architecture)) for name, file in files.items()}
    chosen, why = choose(files, int8, settings.int8, settings.gates, held_out="val" not in data.crossed)
    if inputs.export.facts.packed:
        why = "Its low-precision weights are packed in the file, and become floats when it is loaded."
    offered = {"student.onnx": chosen} | {
        f"student.{name}.onnx" if file.suffix == ".onnx" else f"student{file.suffix}": name
        for name, file in files.items()
        if name != chosen and (name != "int8" or (int8 and int8.accurate))
    }
    contents = {
        file: (stages[name].folder / f"{name}{files[name].suffix}").read_bytes() for file, name in offered.items()
    }
    at_chance = verdict.chance_gate(
        files[chosen] if verdict.judged_on(data) == "test" else files[chosen].val, data.classes
    )
    kind, is_known = label_kind(data.label_kind), data.has_test_labels
    tested = np.load(stages[chosen].folder / f"{chosen}-test.npy"), Images(inputs.frames.folder, "test").labels
    crossing = CrossValidation(data.folds, data.images[data.crossed[0]], data.crossed) if data.folds else None
    facts = BundleFacts(
        precision=chosen,
        why=why,
        files=files,
        offered=offered,
        checksums=write_bundle(job.out, contents),
        hardware=timed.hardware,
        on_device=bool(settings.device),
        model=settings.card.names[inputs.export.facts.blueprint.model],
        accuracy_known=is_known,
        interval=kind.interval(*tested, data.folds * ("test" in data.crossed)) if is_known else None,
        cross_validation=crossing,
        guessed=data.guessed,
        gates=at_chance + verdict.gates(files[chosen], settings.gates, data.classes),
        limits=settings.gates,
        unbalanced=any(is_unbalanced(data.counts[split]) for split in ("train", "val")),
        confidence=_confidence(job, chosen),
    )
    (job.out / "MODEL_CARD.md").write_bytes(page.model_card(facts, data, settings.card, settings.interface).encode())
    return facts


def _with_guesses(data: LabelledFacts, frames: Path) -> LabelledFacts:
    """Counts the images without labels by the teacher's answers."""
    guessed = {
        name: np.bincount(Images(frames, name).labels, minlength=len(data.classes)).tolist() for name in data.guessed
    }
    return replace(data, counts=data.counts | guessed)


def _confidence(job: Job[BundleSettings, BundleInputs], precision: str) -> Confidence:
    inputs, data, temperature = job.inputs, job.inputs.data.facts, job.inputs.export.facts.temperature
    logits = {split: np.load(inputs.stages[precision].folder / f"{precision}-{split}.npy") for split in ("val", "test")}
    labels, kind = {split: Images(inputs.frames.folder, split).labels for split in logits}, label_kind(data.label_kind)
    thresholds, asked = [], job.settings.gates.min_recall
    has_labels = not (data.is_generated or data.guessed)
    if has_labels and len(data.classes) == 2 and all(len(set(values)) == 2 for values in labels.values()):
        rarer = data.classes[int(np.argmin(data.counts["train"]))]
        for name, least in (asked if isinstance(asked, dict) else {rarer: asked or 0.9}).items():
            number = data.classes.index(name)
            val, test = ((kind.probabilities(logits[s] / temperature)[:, number], labels[s] == number) for s in logits)
            thresholds += [threshold_for(name, recall, val, test) for recall in sorted({0.9, 0.95, 0.99, least or 0.9})]
    before, after = (kind.calibration_error(logits["test"] / each, labels["test"]) for each in (1, temperature))
    return Confidence(temperature, before, after, thresholds)


def _folds_in_use(inputs: ReportInputs) -> Built[DataFacts] | None:
    return stage if (stage := inputs.find(FOLDS)) and stage.facts.folds else None


@implements(REPORT)
def report(job: Job[ReportSettings, ReportInputs]) -> ReportFacts:
    inputs, everything = job.inputs, {name: stage.facts for name, stage in job.inputs.stages.items()}
    real, quantized = inputs.find(DATA), inputs.find(QUANTIZE)
    labelled, delivered = inputs.find(GENERATED) or _folds_in_use(inputs) or inputs.the(DATA), inputs.the(BUNDLE).facts
    held_out = inputs.the(GUESSED_FRAMES).folder if labelled.facts.guessed else labelled.folder
    data = _with_guesses(labelled.facts, held_out)
    evaluated, here = inputs.the(EVALUATE).facts, inputs.the(LATENCY).facts
    precision, chosen = delivered.precision, delivered.files[delivered.precision]
    scores, latencies = evaluated.scores | {"onnx": chosen}, {"teacher": here.teacher, "onnx": chosen.latency}
    gains = (evaluated.gain, evaluated.teacher_gain) if inputs.the(TRAIN).facts.distilled else (None, None)
    said = verdict.remarks(scores, *gains, delivered, here, data)
    facts = ReportFacts(
        **vars(delivered),
        accuracy={role: values.top1 for role, values in scores.items() if delivered.accuracy_known},
        latency_ms={role: timing.p50 for role, timing in latencies.items() if timing},
        latencies=latencies,
        host=here.hardware,
        classes=data.classes,
        scores=scores,
        gain=evaluated.gain,
        int8=quantized.facts.search if quantized else Nothing(),
        considered=job.settings.considered,
        unreadable=len(real.facts.unreadable) if real else 0,
        notes=said + [note for found in everything.values() if isinstance(found, Noted) for note in found.notes],
    )

    test = Images(held_out, "test")
    logits = np.load(Exported(inputs.the(EXPORT), quantized).stages[precision].folder / f"{precision}-test.npy")
    probabilities = label_kind(data.label_kind).probabilities(logits / delivered.confidence.temperature)
    names, sheets = [f"generated image {number}" for number in range(len(test))], None
    if real and job.settings.source:
        items = read_source(job.settings.source).items
        names = [items[at].name for at in Images(labelled.folder if data.folds else real.folder, "test").positions]
        if guesses := inputs.find(GUESS):
            train = Images(labelled.folder, "train", real.folder)
            chances = label_kind(data.label_kind).probabilities(np.load(guesses.folder / "train-logits.npy"))
            rows = np.arange(train.labelled, len(chances))
            heap = train.only(rows)
            sheets = class_sheets(heap, [items[at].name for at in heap.positions], chances[rows], data.classes)
    answers = [
        (name, data.classes[row.argmax()], float(row.max()), data.classes[label])
        for name, row, label in zip(names, probabilities, test.labels, strict=True)
    ]
    truth = "true label" if delivered.accuracy_known else "teacher's label"
    (job.out / "predictions.csv").write_bytes(as_csv(("image", "label", "probability", truth), answers))
    sources = [found for found in everything.values() if isinstance(found, DataFacts)]
    story = page.Story(
        data=data,
        sheets=sheets,
        problems=list(dict.fromkeys(note for found in sources for note in notes.problems(found))),
        recipe=job.settings.recipe,
        graph=job.settings.graph,
        folders={name: stage.folder for name, stage in inputs.stages.items()},
        histories={
            name: found.history
            for name, found in everything.items()
            if isinstance(found, NetworkFacts) and found.history
        },
    )
    (job.out / "report.html").write_bytes(
        page.render(facts, story, test, names, probabilities).encode(errors="replace")
    )
    return facts
