"""Turns a spec into stages."""

from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from kdpipe import limits
from kdpipe.errors import InputError
from kdpipe.facts.delivery import Timings
from kdpipe.pipeline.stage import AnyStage
from kdpipe.planning.context import Objective, Planning, Remarks, Setup, Steps
from kdpipe.planning.files import Files
from kdpipe.recipe.data import are_flaws_scarce, augment_without_labels, augmentation, has_rare_detail, is_subtle
from kdpipe.recipe.models import delivered_size, freezes_lower, second_teacher
from kdpipe.record import from_json
from kdpipe.specs.load import parse, read_bytes
from kdpipe.specs.model import Spec
from kdpipe.stages import augment, data, data_free, delivery, guesses, objective, resolve, student, teacher


def plan(spec: Spec, files: Files, devices: int) -> Steps[None]:
    """Every stage, each after those it needs."""
    planning = Planning(spec, files, devices, _device_timings(spec.export.device_timings))
    steps = list[AnyStage | Remarks]()
    for step in _up_to_the_report(planning):
        steps.append(step)
        yield step
    yield delivery.plan_report(planning, steps)


def plan_picks(asked: guesses.PickSettings, spec: Spec, files: Files, devices: int) -> Steps[None]:
    """The stages that choose which images to label."""
    planning = Planning(spec, files, devices, None)
    setup = yield from _set_up(planning, (yield from objective.plan(planning)))
    yield from guesses.plan_picks(setup, (yield from teacher.plan(setup)).tutors, asked)


def _up_to_the_report(planning: Planning) -> Steps[None]:
    goal = yield from objective.plan(planning)
    training = data_free.plan if planning.spec.is_data_free else _with_data
    trained = yield from training(planning, goal)
    yield from delivery.plan(planning, trained)


def _with_data(planning: Planning, goal: Objective) -> Steps[delivery.Trained]:
    setup = yield from _set_up(planning, goal)
    teachers, main = (yield from teacher.plan(setup)), setup.data.main
    is_guessing = teachers.tutors and (main.facts.pool or main.facts.guessed)
    guessed = (yield from guesses.plan(setup, teachers.tutors)) if is_guessing else None
    size = setup.delivered_size or setup.models.student.facts.blueprint.size
    labels = guessed if main.facts.guessed else None
    frames = yield from data.plan_frames(planning, main, size, main.facts.shape[2], labels)
    return (yield from student.plan(replace(setup, frames=frames), teachers))


def _set_up(planning: Planning, goal: Objective) -> Steps[Setup]:
    """The quick stages."""
    images = yield from data.plan(planning, goal, (yield from resolve.plan_classes(planning)))
    hardware = yield from resolve.plan_hardware(planning)
    models = yield from resolve.plan(planning, goal, images)
    evidence = yield from augment.plan(planning, hardware, images.main, models.student)
    spec, asked, facts = planning.spec, planning.spec.data.augment, images.main.facts
    if not facts.has_enough_labels:
        sees_views = spec.distill.views != 1 and not any(each.facts.reads_text for each in models.teachers)
        asked = augment_without_labels(asked, facts, sees_views)
    subtle = is_subtle(facts, evidence, models.student.pretrained)
    rare_detail = has_rare_detail(asked, facts, evidence)
    scarce_flaws = rare_detail and are_flaws_scarce(facts)
    used = augmentation(asked, evidence, subtle, common_flaws=rare_detail and not scarce_flaws)
    yield augment.in_words(asked, used, evidence, scarce_flaws)
    student_size, has_details = models.student.facts.blueprint.size, subtle or rare_detail
    if size := delivered_size(spec, student_size, used, facts):
        yield Remarks(recipe={"student": f"; delivered for {size[0]} x {size[1]} px"})
    if second := second_teacher(spec, hardware, facts, images.teachable, evidence, has_details):
        model = yield from resolve.plan_second_teacher(planning, second, facts)
        goal, models = (
            replace(goal, teachers=[*goal.teachers, second]),
            replace(models, teachers=[*models.teachers, model]),
        )
        images = replace(images, of_teachers=[images.main] * 2)
    if frozen := freezes_lower(spec, models.student.facts, models.student.pretrained, rare_detail):
        yield Remarks(recipe={"student": "; only its last stage learns"})
    return Setup(planning, hardware, goal, images, models, images.main, used, rare_detail, scarce_flaws, size, frozen)


def _device_timings(path: str | None) -> Timings | None:
    try:
        return from_json(Timings, parse(read_bytes(Path(path), limits.SPEC_BYTES), path)) if path else None
    except ValidationError:
        raise InputError(f"export.device_timings: {path} was not written by `predict.py --benchmark`.") from None
