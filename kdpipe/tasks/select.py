"""Chooses between the distilled student and the baseline."""

from dataclasses import replace

from kdpipe.data.feed import class_weights
from kdpipe.data.images import Images
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Array, Job
from kdpipe.labels import label_kind
from kdpipe.models.build import load
from kdpipe.record import Built, Nothing
from kdpipe.stages.student import SAME, SELECT, Rivals, Trainee
from kdpipe.tasks import implements
from kdpipe.tasks.fitting import copy
from kdpipe.training import held_out
from kdpipe.training.inference import eager, store_outputs
from kdpipe.training.machine import Machine


@implements(SELECT)
def better(job: Job[Nothing, Rivals]) -> NetworkFacts:
    inputs, machine, val = job.inputs, Machine.of(job), Images(job.inputs.frames.folder, "val")

    def logits(role: str, stage: Built[NetworkFacts]) -> Array:
        def own() -> Array:
            network = machine.place(load(stage, job))
            return store_outputs(job, job.scratch / f"{role}.npy", eager(network), network, val, role)

        return held_out.fair_logits(stage, "val", own)

    student, baseline = logits("student", inputs.student), logits("baseline", inputs.baseline)
    kind = label_kind(inputs.data.facts.label_kind)
    # A rare class counts for more, as in training.
    worth = class_weights(Images(inputs.data.folder, "train").labels, student.shape[1])[val.labels]
    if not kind.is_clearly_better(baseline, student, val.labels, worth):
        return copy(inputs.student, job.out)
    won, lost = (kind.scores(each, val.labels) for each in (baseline, student))
    note = (
        f"The labels alone did clearly better than distilling on validation images: {won.top1:.1%} against "
        f"{lost.top1:.1%}, or {won.balanced_accuracy:.1%} against {lost.balanced_accuracy:.1%} balanced. So the "
        "baseline is delivered. A spec that sets distill.method trains that method's student, and always delivers it."
    )
    return replace(copy(inputs.baseline, job.out), notes=[note])


@implements(SAME)
def same(job: Job[Nothing, Trainee]) -> NetworkFacts:
    return copy(job.inputs.student, job.out)
