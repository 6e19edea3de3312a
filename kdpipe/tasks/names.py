"""Gives an image-text teacher a head for the data's classes, from their names and whatever labels there are."""

from dataclasses import replace
from functools import cache

import numpy as np

from kdpipe.cache import cached_rows
from kdpipe.data.folds import NO_FOLD
from kdpipe.facts.training import NetworkFacts
from kdpipe.files import digest_of
from kdpipe.job import Array, Job
from kdpipe.models.build import load
from kdpipe.models.hub import TextTower
from kdpipe.stages.teacher import FROM_NAMES, NamesSettings, OnTeacher
from kdpipe.tasks import implements
from kdpipe.tasks.fitting import publish, training_images
from kdpipe.training import held_out
from kdpipe.training.head import install
from kdpipe.training.self_training import fit_from_names
from kdpipe.training.targets import head_file
from kdpipe.training.whole_frames import WholeFrames

_TEXTS_A_BATCH = 8


@implements(FROM_NAMES)
def adapt(job: Job[NamesSettings, OnTeacher]) -> NetworkFacts:
    data, train, network = job.inputs.data.facts, training_images(job.inputs), load(job.inputs.teacher, job)
    frames, layer = WholeFrames(network, job.settings.model, job), network.head()
    assert layer
    names = _text_features(job)
    features = np.asarray(frames.store(train, job.scratch / "train.npy", "training images"))
    install(fit_from_names(features, train.labels, names), layer)
    logits = np.zeros((len(train), len(names)), np.float32)
    for fold in range(data.folds):
        seen = train.folds != fold
        head = fit_from_names(features[seen], train.labels[seen], names)
        logits[~seen] = head.logits(features[~seen])
        np.savez(head_file(job.out, fold), **head._asdict())
    if data.folds:
        np.save(job.out / held_out.FILE, logits[train.folds != NO_FOLD])
    return replace(publish(job, network), crossed=data.crossed)


def _text_features(job: Job[NamesSettings, OnTeacher]) -> Array:
    """For each class, the direction of its prompts."""
    prompts, blueprint = job.settings.prompts, job.inputs.teacher.facts.blueprint
    texts, tower = [text for each in prompts for text in each], cache(lambda: TextTower(blueprint, job))

    def compute(rows: Array) -> Array:
        return tower()([texts[row] for row in np.resize(rows, _TEXTS_A_BATCH)])[: len(rows)]

    keys = np.array([int(digest_of(text)[:16], 16) for text in texts], np.uint64)
    kind, path = digest_of(["text", blueprint.model, blueprint.imports, blueprint.revision]), job.scratch / "text.npy"
    features = cached_rows(job, kind, keys, path, compute, label="reading the names", chunk=_TEXTS_A_BATCH)
    sums = np.add.reduceat(features, np.cumsum([0, *map(len, prompts[:-1])]))
    directions: Array = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return directions
