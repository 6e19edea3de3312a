"""Settles which methods train the student, with which settings, and what they need of a teacher."""

from kdpipe.errors import InputError, did_you_mean
from kdpipe.facts.training import MethodChoice
from kdpipe.files import Json
from kdpipe.pipeline.stage import StageKind
from kdpipe.planning.context import Objective, Planning, Remarks, Steps
from kdpipe.recipe.models import teachers
from kdpipe.recipe.teaching import method_defaults
from kdpipe.record import Nothing
from kdpipe.specs.methods import METHODS, SETTINGS, MethodEntry, Need, Setting
from kdpipe.specs.model import MethodSettings, Spec
from kdpipe.stages.trials import TrialFacts, TrialSettings, plan_trial, stage_names


class UserMethod(TrialSettings):
    method: str
    imports: str


class UserMethodFacts(TrialFacts):
    needs: Need
    settings: Json
    has_several_updates: bool


METHOD = StageKind("resolve:method", ("method",), UserMethod, Nothing, UserMethodFacts, revision=3, quick=True)


def plan(planning: Planning) -> Steps[Objective]:
    spec, names = planning.spec, stage_names("method")
    methods, needs, words, notes = [], set[Need](), [], []
    asked: dict[str, MethodSettings] = {spec.method: spec.distill, **spec.distill.add}
    for name, block in asked.items():
        keyed, imports = (name, None) if name in METHODS else planning.files.model(name)
        if imports is None:
            entry = METHODS[name]
        else:
            entry = _entry((yield from plan_trial(planning, METHOD, UserMethod(keyed, imports), names)))
            if entry.why_not_added and name != spec.method:
                raise InputError(f"distill.add: {name} can only be the main method, since {entry.why_not_added}.")
        given = {key: value for key in SETTINGS if (value := getattr(block, key)) is not None}
        # Not refused, so that one spec can be run or swept with several methods.
        if unused := [key for key in given if key not in entry.settings]:
            notes.append(f"{name} has no use for {', '.join(unused)}.")
        options = _options(spec, name, entry, {key: given[key] for key in given if key not in unused}, block.settings)
        _check(planning, name, entry, need := entry.need(options))
        methods.append(MethodChoice(keyed, options, imports))
        needs |= set() if need == "nothing" else {need}
        shown = [f"{key} {value:g}" for key, value in options.items() if type(value) is float and value not in (0, 1)]
        words.append(name.rpartition(":")[2] + (f" ({', '.join(shown)})" if shown else ""))
    if len(spec.teachers) > 1 and (spec.init or spec.entry.generations):
        raise InputError(f"{spec.init.method if spec.init else spec.method} needs a single teacher, not an ensemble.")
    # Without a teacher from the spec, the first generation is a student too.
    has_teachers = spec.init or (needs and (spec.teachers[0].model or not spec.entry.generations))
    objective = Objective(methods, needs, " + ".join(words), teachers(spec) if has_teachers else [])
    if spec.distill.views not in (None, "live") and objective.is_live:
        notes.append("The teacher runs at every step to give its feature maps, so distill.views is not used.")
    if not (needs or spec.init) and ("teacher" in spec.model_fields_set or spec.data.unlabeled):
        notes.append(f'"{spec.method}" needs no teacher, so it and unlabelled images are skipped.')
    yield Remarks(notes)
    return objective


def _entry(facts: UserMethodFacts) -> MethodEntry:
    settings = {key: Setting(type(value), value, "") for key, value in facts.settings.items()}
    alternates = "it takes several updates a step" if facts.has_several_updates else ""
    return MethodEntry("", "", facts.needs, settings | {"weight": SETTINGS["weight"]}, alternates, alternates)


def _options(spec: Spec, name: str, entry: MethodEntry, given: Json, user_settings: Json) -> Json:
    for key, value in user_settings.items():
        if name in METHODS or key not in entry.settings:
            hint = " A built-in method's settings stand beside its name." if name in METHODS else ""
            raise InputError(f'settings: {name} has no "{key}" there.{hint or did_you_mean(key, entry.settings)}')
        kind = entry.settings[key].kind
        if type(value) not in (kind, int if kind is float else kind) and kind is not type(None):
            raise InputError(f"settings.{key}: {name} wants {kind.__name__}, not {type(value).__name__}.")
    chosen = (method_defaults(spec, given) if name in METHODS else {}) | given | user_settings
    return {key: chosen.get(key, setting.default) for key, setting in entry.settings.items()}


def _check(planning: Planning, name: str, entry: MethodEntry, need: Need) -> None:
    spec = planning.spec
    if need in ("maps", "network", "no data"):
        if len(spec.teachers) > 1:
            raise InputError(f"{name} works on the inside of a single teacher, so it cannot use an ensemble.")
        if not spec.teachers[0].has_layers:
            raise InputError(
                f"{name} works on the inside of the teacher, and this one, like an ONNX file, gives outputs only."
            )
    if need == "maps" and spec.entry.generations:
        raise InputError(f"{name} pairs the layers of one teacher, and {spec.method} has another in each generation.")
    if need == "live outputs" and spec.distill.views not in (None, "live"):
        raise InputError(f"{name} shows the teacher new images at every step, so distill.views cannot be stored.")
    if planning.devices > 1 and entry.why_not_sharded:
        raise InputError(f"{name} cannot train on several devices, since {entry.why_not_sharded}. Leave out --devices.")
