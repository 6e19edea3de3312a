"""A teacher that is trained here."""

from dataclasses import field

from kdpipe.facts.data import DataFacts
from kdpipe.facts.models import Blueprint
from kdpipe.facts.training import LoopSettings, NetworkFacts
from kdpipe.pipeline.stage import Stage, StageKind
from kdpipe.planning.context import Setup, Steps
from kdpipe.planning.training import plan_training
from kdpipe.recipe.schedules import Learner
from kdpipe.record import UNHASHED, Built, Record
from kdpipe.teachers import Member, Source, by_name


class TrainedSettings(LoopSettings):
    blueprint: Blueprint
    data: str
    """The fingerprint of the pixels that it learns from, so that a change to how they were read need not retrain it."""


class TrainedInputs(Record):
    data: Built[DataFacts] = field(metadata=UNHASHED)


TRAINED = StageKind("teacher:trained", ("teacher",), TrainedSettings, TrainedInputs, NetworkFacts, parallel=True)


class Trained(Source):
    def plan(self, setup: Setup, member: Member, columns: list[int] | None) -> Steps[Stage[NetworkFacts]]:
        images, learner = member.data.facts.images["train"], Learner.of(member.model, pretrained=False)
        settings = TrainedSettings(
            member.model.blueprint,
            member.data.facts.fingerprint,
            schedule=setup.schedules.plain(member.asked, learner, images, member.asked.seed),
            augmentation=setup.augmentation,
            backdrops=setup.scarce_flaws,
            workload=setup.models.workload(member.model),
        )
        inputs, words = TrainedInputs(member.data), "; labels, {}"
        return plan_training(setup.planning, TRAINED, member.name, settings, inputs, images=images, words=words)

    def columns(self, member: Member, classes: list[str]) -> list[int] | None:
        if member.asked.data and all(name.isdigit() for name in member.data.facts.classes):
            return None  # the numbers of two data sets mean different things
        return by_name(member.data.facts.classes, classes)


SOURCE = Trained()
