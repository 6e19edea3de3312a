"""A published model with its published weights, keyed by their digest in its blueprint."""

from kdpipe.facts.models import Blueprint
from kdpipe.facts.training import NetworkFacts
from kdpipe.pipeline.stage import Stage, StageKind
from kdpipe.planning.context import Setup, Steps
from kdpipe.record import Nothing, Record
from kdpipe.specs.catalog import HUB
from kdpipe.teachers import Member, Source


class PretrainedSettings(Record):
    blueprint: Blueprint


PRETRAINED = StageKind("teacher:pretrained", ("teacher",), PretrainedSettings, Nothing, NetworkFacts)


class Pretrained(Source):
    def plan(self, setup: Setup, member: Member, columns: list[int] | None) -> Steps[Stage[NetworkFacts]]:
        settings, disk = PretrainedSettings(member.model.blueprint), 4 * member.model.parameters
        yield (stage := setup.planning.stage(PRETRAINED, settings, Nothing(), member.name, seconds=2, disk=disk))
        return stage

    def may_know_users_images(self, member: Member, columns: list[int] | None) -> bool:
        model = member.model.blueprint.model
        return HUB in model and f"{HUB}timm/" not in model  # anyone can upload there


SOURCE = Pretrained()
