"""The stages that ask the teachers about unlabelled images: what they show, and which are most worth a label."""

from collections.abc import Sequence
from dataclasses import field

from kdpipe.errors import InputError
from kdpipe.facts.data import DataFacts, Noted, Source
from kdpipe.facts.models import ModelFacts
from kdpipe.facts.training import NetworkFacts
from kdpipe.pipeline.stage import Stage, StageKind
from kdpipe.planning.context import Setup, Steps
from kdpipe.record import UNHASHED, Built, Record
from kdpipe.stages.data import DataSettings
from kdpipe.stages.teacher import Tutor

_ENOUGH_TO_SHOW = 1000


class GuessSettings(Record):
    columns: list[list[int]]
    """For each teacher."""
    images: int | None
    """How many of the training images, if not all."""
    check: bool
    named: bool
    """Whether the spec names the classes, and so expects images of each."""
    models: list[ModelFacts] = field(metadata=UNHASHED)


class GuessInputs(Record):
    data: Built[DataFacts]
    teacher: Sequence[Built[NetworkFacts]]
    unlabeled: Built[DataFacts] | None


class GuessFacts(Noted):
    counts: list[int]
    """How many unlabelled training images each class got."""


class PickSettings(Record):
    count: int
    labelled: list[str]
    """The digests of files that have a label which the spec does not know of yet."""
    source: Source | None = field(default=None, metadata=UNHASHED)


class PickInputs(Record):
    data: Built[DataFacts]
    unlabeled: Built[DataFacts]
    guesses: Built[GuessFacts]


class Pick(Record):
    digest: str
    """Of its file or, for a frame or a packed image, of its pixels. The stage holds those as DIGEST.png."""
    guess: str
    probability: float
    others: list[str]
    """The next likeliest classes."""


class PickFacts(Record):
    picks: list[Pick]
    """The stage holds a small picture of each, as DIGEST.jpg."""


GUESS = StageKind("guesses:guess", ("guesses",), GuessSettings, GuessInputs, GuessFacts, parallel=True)
PICK = StageKind("picks:pick", ("picks",), PickSettings, PickInputs, PickFacts)


def plan(setup: Setup, tutors: list[Tutor], of_all: bool = False) -> Steps[Stage[GuessFacts]]:
    """Teachers that teach by whole frames have seen every image already. Others see a sample, unless `of_all`."""
    data, is_stored, most = setup.data, all(tutor.views == 1 for tutor in tutors), setup.data.labelled + _ENOUGH_TO_SHOW
    images = None if of_all or is_stored or data.teachable <= most else most
    check, models = all(each.check for each in setup.objective.teachers), [tutor.model for tutor in tutors]
    settings = GuessSettings([tutor.columns for tutor in tutors], images, check, bool(setup.spec.data.classes), models)
    passes = sum(data.main.facts.images[split] for split in data.main.facts.guessed)
    passes += 0 if is_stored else images or data.teachable
    inputs = GuessInputs(data.main, [tutor.network for tutor in tutors], data.unlabeled)
    yield (stage := setup.planning.stage(GUESS, settings, inputs, seconds=passes * sum(m.seconds for m in models)))
    return stage


def plan_picks(setup: Setup, tutors: list[Tutor], asked: PickSettings) -> Steps[None]:
    if not (tutors and (unlabeled := setup.data.unlabeled)):
        raise InputError("There is nothing to choose from. It takes images in data.unlabeled, and a teacher.")
    guesses = yield from plan(setup, tutors, of_all=True)
    assert isinstance(unlabeled.settings, DataSettings)
    settings = PickSettings(asked.count, asked.labelled, unlabeled.settings.source)
    yield setup.planning.stage(PICK, settings, PickInputs(setup.data.main, unlabeled, guesses), seconds=2)
