"""A model with the user's weights."""

from kdpipe.facts.data import DataFacts
from kdpipe.facts.models import Blueprint, ModelFacts, Variant
from kdpipe.facts.training import NetworkFacts
from kdpipe.pipeline.stage import Stage, StageKind
from kdpipe.planning.context import Planning, Setup, Steps
from kdpipe.record import Built, Record
from kdpipe.specs.catalog import family, model_kind
from kdpipe.specs.model import Teacher
from kdpipe.teachers import Member, Source, by_name


class Unstated(Record):
    """What is not known of how the teacher's input is prepared, and is to be found on validation images."""

    size: bool
    normalisation: bool
    channel_order: bool
    rivals: list[Variant]
    columns: list[int] | None


class FileSettings(Record):
    blueprint: Blueprint
    weights: str | None
    unstated: Unstated
    weights_key: str | None = None


class FileInputs(Record):
    data: Built[DataFacts] | None


FROM_FILE = StageKind("teacher:from_file", ("teacher",), FileSettings, FileInputs, NetworkFacts, revision=2)


def from_file(
    planning: Planning,
    name: str,
    asked: Teacher,
    model: ModelFacts,
    data: Stage[DataFacts] | None,
    columns: list[int] | None,
) -> Stage[NetworkFacts]:
    blueprint = model.blueprint
    kind = model_kind(model.blueprint.model)
    grows = planning.spec.init and planning.spec.init.grows
    is_described, any_size = bool(model.labels or model.prepared), kind.is_code or family(blueprint.model) == "resnet"
    size = any_size and not (asked.image_size or grows or model.prepared)
    normalisation = not (asked.mean or kind.is_published or is_described)
    order = bool(data and columns and data.facts.shape[2] == blueprint.channels == 3) and not (
        asked.channel_order or is_described
    )
    weights = asked.weights and planning.files.digest(asked.weights)
    settings = FileSettings(
        blueprint, weights, Unstated(size, normalisation, order, model.rivals, columns), asked.weights_key
    )
    inputs = FileInputs(data if columns and (size or normalisation or order or model.rivals) else None)
    return planning.stage(FROM_FILE, settings, inputs, name, disk=4 * model.parameters)


class Weights(Source):
    advice = "Name its outputs in teacher.classes, as the data spells them, or allow finetune"

    def plan(self, setup: Setup, member: Member, columns: list[int] | None) -> Steps[Stage[NetworkFacts]]:
        yield (stage := from_file(setup.planning, member.name, member.asked, member.model, member.data, columns))
        return stage

    def columns(self, member: Member, classes: list[str]) -> list[int] | None:
        if member.outputs:
            return by_name(member.outputs, classes)
        # Its answers on validation images will have to confirm the order.
        return list(range(len(classes))) if member.model.blueprint.classes == len(classes) else None

    def may_know_users_images(self, member: Member, columns: list[int] | None) -> bool:
        return True


SOURCE = Weights()
