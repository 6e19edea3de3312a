"""The stage that picks the images most worth a label."""

import numpy as np

from kdpipe.data.coverage import most_telling
from kdpipe.data.images import Images, Records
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
    hashes = np.concatenate(
        [
            Records(stage.folder).column("hash")[train.positions[rows]]
            for stage, rows in ((inputs.data, slice(train.labelled)), (inputs.unlabeled, slice(train.labelled, None)))
        ]
    )
    names = {
        row: items[train.positions[row]].digest or f"{hashes[row]:016x}" for row in range(train.labelled, len(train))
    }
    waiting = set(settings.labelled)
    known = np.isin(hashes, hashes[[row not in names or names[row] in waiting for row in range(len(train))]])
    is_first = np.isin(np.arange(len(train)), np.unique(hashes, return_index=True)[1])
    features = np.load(inputs.guesses.folder / "features.npy").astype(np.float32)
    picks = list[Pick]()
    for row in most_telling(features, probabilities, known, is_first & ~known, settings.count):
        job.progress("saving pictures", len(picks), settings.count)
        guess, *others = (data.classes[n] for n in np.argsort(-probabilities[row], kind="stable")[: 1 + _RIVALS])
        picks.append(Pick(names[row], guess, float(probabilities[row].max()), others))
        _save(job, items[train.positions[row]], names[row])
    return PickFacts(picks)


def _save(job: Job[PickSettings, PickInputs], item: Item, name: str) -> None:
    with (item.load or item.open)() as image:
        shown = as_shown(image, job.inputs.data.facts.pixel_range)
        if not item.digest:
            shown.save(job.out / f"{name}.png")
        shown.thumbnail((_SIDE, _SIDE))
        shown.save(job.out / f"{name}.jpg", quality=80)
