"""What every training stage does around its method."""

from dataclasses import asdict

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import Augmentation
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.methods.base import Method
from kdpipe.models.build import save
from kdpipe.models.network import Network
from kdpipe.training.inference import validator
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import Schedule


def training_images(job: Job) -> Images:
    return Images(job.inputs["data"], "train", job.inputs.get("unlabeled"))


def publish(job: Job, network: Network, **facts: object) -> Json:
    save(network, job.out)
    return {"blueprint": asdict(network.blueprint), **facts}


def fit(job: Job, method: Method, machine: Machine, val: Images | None, stored_views: int | None = None) -> Json:
    schedule, augmentation = Schedule(**job.settings["schedule"]), Augmentation(**job.settings["augmentation"])
    feed = Feed(training_images(job), augmentation, schedule.batch_size, schedule.seed, machine.device, stored_views)
    validate = validator(method.network, val, job.context["flops"]) if val else None
    return publish(job, method.network, **Trainer(method, feed, schedule, machine, job).run(validate))
