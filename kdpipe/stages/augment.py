"""The stage that tries out augmentations, where the spec leaves them open."""

from kdpipe.facts.data import Augmentation, AugmentFacts, DataFacts
from kdpipe.facts.models import Blueprint, Hardware
from kdpipe.facts.training import Schedule
from kdpipe.pipeline.stage import Stage, StageKind
from kdpipe.planning.context import Model, Planning, Remarks, Steps
from kdpipe.recipe.data import needs_evidence
from kdpipe.recipe.models import pretrained_probe, probe_network
from kdpipe.recipe.schedules import Learner, Schedules
from kdpipe.record import Record
from kdpipe.specs.data import Augment
from kdpipe.stages.data import OnData

_WORDS = {
    "crop": "crops",
    "horizontal": "horizontal flips",
    "vertical": "vertical flips",
    "colour": "colour",
}


class AugmentSettings(Record):
    blueprint: Blueprint
    pretrained: bool
    flops: int
    images: int
    schedule: Schedule


AUGMENT = StageKind("augment:weigh", ("augment",), AugmentSettings, OnData, AugmentFacts, revision=4, quick=True)


def plan(planning: Planning, hardware: Hardware, data: Stage[DataFacts], student: Model) -> Steps[AugmentFacts | None]:
    """Later keys hold only what it decides, so students whose trials agree share a teacher."""
    if not needs_evidence(planning.spec, data.facts, student.pretrained):
        return None
    blueprint, flops = pretrained_probe(student.facts, data.facts) if student.pretrained else probe_network(data.facts)
    learner = Learner(flops, convolutional=True, pretrained=student.pretrained)
    held_out = data.facts.images["val"] // data.facts.folds if "val" in data.facts.crossed else 0
    schedule, images = Schedules(planning.spec, hardware).probe(learner, data.facts.images["train"] - held_out)
    settings = AugmentSettings(blueprint, student.pretrained, flops, images, schedule)
    yield (stage := planning.stage(AUGMENT, settings, OnData(data)))
    return stage.facts


def in_words(asked: Augment, used: Augmentation, evidence: AugmentFacts | None, backdrops: bool) -> Remarks:
    words = "gentle " * used.gentle + ", ".join(word for name, word in _WORDS.items() if getattr(used, name)) or "none"
    refusals = {"crop": asked.crop is None and not used.crop, "horizontal": asked.flips is None and not used.horizontal}
    if evidence and (refused := [_WORDS[name] for name in refusals if refusals[name]]):
        why = "a quick model could not show them to be safe" if evidence.near_chance else "they can change the label"
        words += f" (no {' or '.join(refused)}: {why}, judging by validation images)"
    if backdrops:
        words += "; without a teacher, the commonest class shows through each image"
    return Remarks(recipe={"augment": words})
