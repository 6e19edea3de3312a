"""The stage that stores what the teachers make of unlabelled images."""

import numpy as np

from kdpipe.data.images import Images
from kdpipe.errors import InputError, some
from kdpipe.job import Array, Job
from kdpipe.models.build import load
from kdpipe.stages.guesses import GUESS, GuessFacts, GuessInputs, GuessSettings
from kdpipe.tasks import implements
from kdpipe.tasks.fitting import training_images
from kdpipe.training import checks
from kdpipe.training.targets import head_of
from kdpipe.training.whole_frames import WholeFrames

_LEAST_TO_JUDGE = 20
_NEXT_TO_NOTHING = 0.02  # of an equal share


@implements(GUESS)
def guess(job: Job[GuessSettings, GuessInputs]) -> GuessFacts:
    settings, inputs, data = job.settings, job.inputs, job.inputs.data.facts
    train = training_images(inputs)
    splits = {"train": train.first(settings.images or len(train))}
    splits |= {name: Images(inputs.data.folder, name) for name in data.guessed}
    logits, features = dict[str, Array](), []
    for number, (stage, model, columns) in enumerate(
        zip(inputs.teacher, settings.models, settings.columns, strict=True)
    ):
        network = load(stage, job)
        frames, head = WholeFrames(network, model, job), head_of(network, columns)
        for name, images in splits.items():
            seen = frames.store(images, job.scratch / f"{name}-{number}.npy", f"{name} images")
            logits[name] = logits.get(name, 0) + head.logits(seen) / len(inputs.teacher)
            features += [_standardised(seen)] if name == "train" else []
    checks.refuse_not_finite(*logits.values())
    for name, each in logits.items():
        np.save(job.out / f"{name}-logits.npy", each)
    np.save(job.out / "features.npy", np.hstack(features).astype(np.float16))

    counts = np.bincount(logits["train"][train.labelled :].argmax(1), minlength=len(data.classes))
    taught = counts + data.counts["train"]
    if settings.check and np.count_nonzero(taught) == 1 and taught.sum() >= _LEAST_TO_JUDGE:
        raise InputError(
            f'The teacher takes every image for "{data.classes[taught.argmax()]}", so a student could learn nothing '
            "else. Check the classes and the images. To go on all the same, set teacher.check to false."
        )
    is_empty = (counts <= _NEXT_TO_NOTHING * counts.mean()) & ~np.array(data.counts["train"], bool)
    return GuessFacts(
        counts.tolist(), notes=_unmatched([data.classes[n] for n in np.flatnonzero(is_empty)], settings.named)
    )


def _standardised(features: Array) -> Array:
    centred = features - features.mean(0)
    unit: Array = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12)
    return unit


def _unmatched(names: list[str], named: bool) -> list[str]:
    if not names:
        return []
    names = [f'"{name}"' for name in names]  # ImageNet's hold commas
    if named:
        return [
            f"These names match nothing, or next to nothing, among the images: {some(names)}. The student will hardly "
            "ever say them. Describe them in other words, or add images or labels of them."
        ]
    return [
        f"The teacher sees nothing, or next to nothing, of {len(names)} of its classes in these images, so the student "
        f"will hardly learn them: {some(names, 5)}. To keep only some classes, name them in data.classes."
    ]
