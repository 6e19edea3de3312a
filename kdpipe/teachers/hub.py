"""A Hugging Face model, keyed by its revision or, for a folder, by its files."""

from kdpipe.teachers import Member, by_name
from kdpipe.teachers.pretrained import Pretrained


class Hub(Pretrained):
    advice = "Name its outputs in teacher.classes, as the data spells them, or allow finetune"

    def columns(self, member: Member, classes: list[str]) -> list[int] | None:
        return by_name(member.outputs, classes) if member.outputs else None

    def may_know_users_images(self, member: Member, columns: list[int] | None) -> bool:
        return bool(columns)


SOURCE = Hub()
