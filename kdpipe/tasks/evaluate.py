"""Scores the teacher, the baseline and the student on the test split."""

from dataclasses import replace
from functools import partial

import numpy as np

from kdpipe.data.images import Images
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Array, Job
from kdpipe.labels import label_kind
from kdpipe.labels.single import ensemble
from kdpipe.models.build import load
from kdpipe.record import Built, Nothing
from kdpipe.stages.delivery import EVALUATE, EvaluateFacts, EvaluateInputs
from kdpipe.tasks import implements
from kdpipe.training.held_out import fair_logits
from kdpipe.training.inference import eager, store_outputs
from kdpipe.training.machine import Machine


@implements(EVALUATE)
def evaluate(job: Job[Nothing, EvaluateInputs]) -> EvaluateFacts:
    inputs, machine, logits = job.inputs, Machine.of(job), {}
    test, kind = Images(inputs.frames.folder, "test"), label_kind(inputs.distill.facts.blueprint.label_kind)
    if inputs.teacher_test:
        logits["teacher"] = np.mean([np.load(each.folder / "test-logits.npy") for each in inputs.teacher_test], axis=0)
    earlier = {f"generation_{number}": stage for number, stage in enumerate(inputs.generations.values(), 1)}

    def own(role: str, stage: Built[NetworkFacts]) -> Array:
        network = machine.place(load(stage, job))
        return store_outputs(job, job.scratch / f"{role}.npy", eager(network), network, test, role)

    for role, stage in {"baseline": inputs.baseline, **earlier, "student": inputs.distill}.items():
        if stage:
            logits[role] = fair_logits(stage, "test", partial(own, role, stage))
    if earlier:
        logits["ensemble"] = ensemble([logits[role] for role in (*earlier, "student")])
    # The teacher may have been scored on the first rows only.
    labels = {role: test.labels[: len(values)] for role, values in logits.items()}
    scores = {role: kind.scores(values, labels[role], in_full=True) for role, values in logits.items()}
    gain = kind.gain(logits["student"], logits["baseline"], test.labels) if inputs.baseline else None
    if not inputs.teacher_test:
        return EvaluateFacts(scores, gain)
    teacher, count = logits.pop("teacher"), len(labels["teacher"])
    for role, values in logits.items():
        scores[role] = replace(scores[role], agreement=kind.agreement(values[:count], teacher))
    scores["teacher"] = replace(
        scores["teacher"],
        may_be_inflated=any(each.facts.may_have_seen_test for each in inputs.teacher_test),
        images=count if count < len(test) else None,
    )
    lead = kind.gain(teacher, logits["baseline"][:count], labels["teacher"]) if inputs.baseline else None
    return EvaluateFacts(scores, gain, lead)
