"""The stage that picks the images most worth a label."""

import hashlib
import io

import numpy as np

from kdpipe.data.coverage import most_telling
from kdpipe.data.images import Images
from kdpipe.data.items import Item
from kdpipe.data.reading import read_source
from kdpipe.device.predict import as_shown
from kdpipe.job import Job
from kdpipe.labels import label_kind
from kdpipe.stages.guesses import PICK, Pick, PickFacts, PickInputs, PickSettings
from kdpipe.tasks import implements

_SIDE, _RIVALS = 448, 8


@implements(PICK)
def pick(job: Job[PickSettings, PickInputs]) -> PickFacts:
    settings, inputs, data = job.settings, job.inputs, job.inputs.data.facts
    assert settings.source
    train, items = Images(inputs.data.folder, "train", inputs.unlabeled.folder), read_source(settings.source).items
    probabilities = label_kind(data.label_kind).probabilities(np.load(inputs.guesses.folder / "train-logits.npy"))
    waiting, digests = set(settings.labelled), train.digests()
    known = np.array([row < train.labelled or items[at].digest in waiting for row, at in enumerate(train.positions)])
    known = np.isin(digests, digests[known])
    is_first = np.isin(np.arange(len(train)), np.unique(digests, return_index=True)[1])
    features = np.load(inputs.guesses.folder / "features.npy").astype(np.float32)
    picks = []
    for row in most_telling(features, probabilities, known, is_first & ~known, settings.count):
        job.progress("saving pictures", len(picks), settings.count)
        guess, *others = (data.classes[n] for n in np.argsort(-probabilities[row], kind="stable")[: 1 + _RIVALS])
        picks.append(Pick(_save(job, items[train.positions[row]]), guess, float(probabilities[row].max()), others))
    return PickFacts(picks)


def _save(job: Job[PickSettings, PickInputs], item: Item) -> str:
    with (item.load or item.open)() as image:
        shown, digest = as_shown(image, job.inputs.data.facts.pixel_range), item.digest
        if not digest:
            shown.save(content := io.BytesIO(), "PNG")
            digest = hashlib.sha256(content.getvalue()).hexdigest()
            (job.out / f"{digest}.png").write_bytes(content.getvalue())
        shown.thumbnail((_SIDE, _SIDE))
        shown.save(job.out / f"{digest}.jpg", quality=80)
    return digest
