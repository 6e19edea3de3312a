"""Scores the teacher, the baseline and the student on the test split."""

from dataclasses import replace

import numpy as np

from kdpipe.data.images import Images
from kdpipe.job import Job
from kdpipe.labels import label_kind
from kdpipe.labels.single import ensemble
from kdpipe.models.build import load
from kdpipe.record import Nothing
from kdpipe.stages.delivery import EVALUATE, EvaluateFacts, EvaluateInputs
from kdpipe.tasks import implements
from kdpipe.training.inference import eager, store_outputs
from kdpipe.training.machine import Machine


@implements(EVALUATE)
def evaluate(job: Job[Nothing, EvaluateInputs]) -> EvaluateFacts:
    inputs, machine, logits = job.inputs, Machine.of(job), {}
    test, kind = Images(inputs.frames.folder, "test"), label_kind(inputs.distill.facts.blueprint.label_kind)
    if inputs.teacher_test:
        logits["teacher"] = np.mean([np.load(each.folder / "test-logits.npy") for each in inputs.teacher_test], axis=0)
    earlier = {f"generation_{number}": stage for number, stage in enumerate(inputs.generations.values(), 1)}
    for role, stage in {"baseline": inputs.baseline, **earlier, "student": inputs.distill}.items():
        if stage:
            network = machine.place(load(stage, job))
            logits[role] = store_outputs(job, job.scratch / f"{role}.npy", eager(network), network, test, role)
    if earlier:
        logits["ensemble"] = ensemble([logits[role] for role in (*earlier, "student")])
    scores = {role: kind.scores(values, test.labels, in_full=True) for role, values in logits.items()}
    for role in logits.keys() - {"teacher"} if inputs.teacher_test else ():
        scores[role] = replace(scores[role], agreement=kind.agreement(logits[role], logits["teacher"]))
    if any(each.facts.may_have_seen_test for each in inputs.teacher_test):
        scores["teacher"] = replace(scores["teacher"], may_be_inflated=True)
    return EvaluateFacts(
        scores, kind.gain(logits["student"], logits["baseline"], test.labels) if inputs.baseline else None
    )
