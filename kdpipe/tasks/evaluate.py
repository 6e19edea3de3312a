"""Scores the teacher, the baseline and the student on the test split."""

import numpy as np

from kdpipe.data.images import Images
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.models.build import load
from kdpipe.report import metrics
from kdpipe.training.inference import eager, store_outputs
from kdpipe.training.machine import Machine


def evaluate(job: Job) -> Json:
    machine, test, logits = Machine.of(job), Images(job.inputs["frames"], "test"), {}
    if teachers := [folder for name, folder in job.inputs.items() if name.startswith("teacher_test")]:
        logits["teacher"] = np.mean([np.load(folder / "test-logits.npy") for folder in teachers], axis=0)
    earlier = {name: name.replace("distill", "generation") for name in job.inputs if name.startswith("distill_")}
    for name, role in ({"baseline": "baseline"} | earlier | {"distill": "student"}).items():
        if name in job.inputs:
            network = machine.place(load(job, name))
            logits[role] = store_outputs(job, job.scratch / f"{role}.npy", eager(network), network, test, role)
    if earlier:
        logits["ensemble"] = metrics.ensemble([logits[role] for role in (*earlier.values(), "student")])
    scores = {role: metrics.scores(values, test.labels) for role, values in logits.items()}
    for role in logits.keys() - {"teacher"} if "teacher" in logits else ():
        scores[role]["agreement"] = metrics.agreement(logits[role], logits["teacher"])
    if any(job.facts(name).get("may_have_seen_test") for name in job.inputs):
        scores["teacher"]["may_be_inflated"] = True
    gain = metrics.gain(logits["student"], logits["baseline"], test.labels) if "baseline" in logits else None
    return {"scores": scores, "gain": gain}
