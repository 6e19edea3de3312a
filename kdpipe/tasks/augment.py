"""A short training that shows which changes to an image leave its label true."""

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN
from kdpipe.facts.data import AugmentFacts
from kdpipe.job import Job
from kdpipe.methods.base import Teaching
from kdpipe.methods.labels import UNSMOOTHED, Labels
from kdpipe.models import layers
from kdpipe.models.build import build
from kdpipe.recipe.data import rare_classes
from kdpipe.stages.augment import AUGMENT, AugmentSettings
from kdpipe.stages.data import OnData
from kdpipe.tasks import implements
from kdpipe.training import evidence
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine


@implements(AUGMENT)
def weigh(job: Job[AugmentSettings, OnData]) -> AugmentFacts:
    settings, (train, val) = job.settings, (Images(job.inputs.data.folder, split) for split in ("train", "val"))
    if "val" in job.inputs.data.facts.crossed:
        train, val = train.only(train.folds != 0), train.only(train.folds == 0)
    machine, network = Machine.of(job).for_cost(settings.flops), build(settings.blueprint, job, settings.pretrained)
    if settings.pretrained:
        layers.freeze_stem(network)
    feed = Feed(train, PLAIN, settings.schedule.batch_size, 0, machine.device, rows=train.sample(settings.images))
    Trainer(Labels(network, Teaching(), UNSMOOTHED), feed, settings.schedule, machine, job).run()
    with machine.autocast():
        return evidence.weigh(network, val, rare_classes(job.inputs.data.facts.counts["train"]))
