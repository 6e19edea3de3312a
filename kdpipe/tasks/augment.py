"""A short training that shows which changes to an image leave its label true."""

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Teaching
from kdpipe.methods.labels import Labels
from kdpipe.models import layers
from kdpipe.models.build import build
from kdpipe.models.network import Blueprint
from kdpipe.training import evidence
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import Schedule


def weigh(job: Job) -> Json:
    settings, train = job.settings, Images(job.inputs["data"], "train")
    machine, schedule = Machine.of(job).for_cost(settings["flops"]), Schedule(**settings["schedule"])
    network = build(Blueprint(**settings["blueprint"]), job, settings["pretrained"])
    if settings["pretrained"]:
        layers.freeze_stem(network)
    feed = Feed(train, PLAIN, schedule.batch_size, 0, machine.device, rows=train.sample(settings["images"]))
    Trainer(Labels(network, Teaching(), {"smoothing": 0.0}), feed, schedule, machine, job).run()
    return evidence.weigh(network, Images(job.inputs["data"], "val"))
