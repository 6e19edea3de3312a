"""Where a teacher comes from. Each module here declares its stage, and has a `Source` called SOURCE."""

import importlib
from abc import ABC, abstractmethod

from kdpipe.data.labels import positions_among
from kdpipe.facts.data import DataFacts
from kdpipe.facts.models import ModelFacts
from kdpipe.facts.training import NetworkFacts
from kdpipe.pipeline.stage import Stage
from kdpipe.planning.context import Setup, Steps
from kdpipe.record import Record
from kdpipe.specs.model import Teacher


class Member(Record):
    """One of the spec's teachers, as the quick stages found it."""

    name: str
    asked: Teacher
    model: ModelFacts
    data: Stage[DataFacts]
    """What it learns from, if it is trained here."""

    @property
    def outputs(self) -> list[str] | None:
        """Their names, where the spec or the model gives them."""
        return self.asked.classes or self.model.labels


class Source(ABC):
    advice = "Allow finetune"
    """For a teacher whose outputs are not the data's classes."""

    @abstractmethod
    def plan(self, setup: Setup, member: Member, columns: list[int] | None) -> Steps[Stage[NetworkFacts]]:
        """The stage that saves the network. Its settings are what keys the teacher."""

    def columns(self, member: Member, classes: list[str]) -> list[int] | None:
        """Which of its outputs stands for each of the data's classes; None if it must be adapted."""
        return None

    def may_know_users_images(self, member: Member, columns: list[int] | None) -> bool:
        """Whether it may have learnt from the images that kdpipe sets apart for testing."""
        return False


def by_name(outputs: list[str], classes: list[str]) -> list[int] | None:
    found = positions_among(outputs, classes)
    return None if -1 in found or len(set(found)) < len(found) else found


def source_of(teacher: Teacher) -> Source:
    source: Source = importlib.import_module(f"{__name__}.{teacher.source}").SOURCE
    return source
