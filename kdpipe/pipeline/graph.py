"""Turns a spec into stages. It imports no torch: what needs torch is settled by quick stages, and read back."""

import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from kdpipe.data import notes
from kdpipe.device.predict import hardware
from kdpipe.errors import InputError, did_you_mean, some
from kdpipe.files import Json, digest_of
from kdpipe.pipeline import budget
from kdpipe.pipeline.inputs import Inputs, device_timings
from kdpipe.pipeline.stage import Stage
from kdpipe.pipeline.store import Store
from kdpipe.specs.catalog import METHODS, architecture, model_kind
from kdpipe.specs.model import Finetune, Spec, Training
from kdpipe.specs.recipe import PHOTO_SIDE, Recipe, is_published

_STEP_COST = 3.5  # a training step, in forward passes
_LABELS = {"smoothing": 0.1}
_CHEAP_PASSES_FLOPS = 5e12


class Planner:
    """`settle` builds a stage whose facts the rest of the graph depends on."""

    def __init__(self, spec: Spec, store: Store, settle: Callable[[Stage], None]) -> None:
        self.spec, self.store, self._settle = spec, store, settle
        self.inputs = Inputs(spec.data, store, [spec.teacher.data])
        self.stages: dict[str, Stage] = {}
        self.files, self.notes = self.inputs.files, self.inputs.notes
        self.recipe: dict[str, str] = {}
        self.images: dict[str, int] = {}
        self._considered: list[str] = []

    def graph(self) -> list[Stage]:
        """Every stage, each after those it needs."""
        spec, timings = self.spec, self.spec.export.device_timings
        self.device = device_timings(timings) if timings else None
        self.data = self.read_data()
        self._check_recall_gates()
        self.defaults = Recipe(spec, self.data, self._settled(Stage("hardware", "resolve:machine", {})))
        self._read_other_data()
        self._resolve_models()
        self._decide_augmentation()
        self._plan_frames()
        images = self.images["train"] + self.images.get("unlabeled", 0)
        self.schedule = self.defaults.schedule(spec.distill, self.student["flops"], images, self.pretrained, spec.seed)
        if spec.needs_teacher:
            self._plan_teacher()
        elif "teacher" in spec.model_fields_set or spec.data.unlabeled:
            self.notes.append(f'"{spec.distill.method}" needs no teacher, so it and any unlabelled images are skipped.')
        self._plan_students()
        self._plan_delivery()
        return list(self.stages.values())

    def _add(self, stage: Stage) -> Stage:
        self.stages[stage.name] = stage
        return stage

    def _settled(self, stage: Stage) -> Json:
        self._settle(self._add(stage))
        return self.store.facts(stage.id)

    def _named(self, *names: str, **renamed: Stage | None) -> dict[str, Stage]:
        """Those of these stages that the graph has."""
        return {name: self.stages[name] for name in names if name in self.stages} | {
            k: v for k, v in renamed.items() if v
        }

    # Data

    def _decoding(self, *splits: str) -> Json:
        data = self.spec.data
        sizes = [[PHOTO_SIDE] * 2, *filter(None, (data.image_size, self.spec.teacher.image_size))]
        height, width = data.image_size or (1, 1)
        return {
            "largest": [max(sides) for sides in zip(*sizes, strict=True)],
            "fit": data.fit,
            "aspect": height / width if data.fit == "crop" else None,
            "skip_unreadable": data.skip_unreadable,
            "shares": {split: getattr(data, f"{split}_fraction") for split in splits},
        }

    def read_data(self) -> Json:
        content, context = self.inputs.main()
        facts = self._settled(Stage("data", "data:main", content | self._decoding("val", "test"), context=context))
        self.images = dict(facts["images"])
        self.notes += notes.problems(facts)
        return facts

    def _check_recall_gates(self) -> None:
        classes, asked = self.data["classes"], self.spec.gates.min_recall
        names = list(asked) if isinstance(asked, dict) else classes if asked else []
        if unknown := [name for name in names if name not in classes]:
            raise InputError(f'gates.min_recall: there is no class "{unknown[0]}".{did_you_mean(unknown[0], classes)}')
        untested = {name for name, count in zip(classes, self.data["counts"]["test"], strict=True) if not count}
        if missing := [name for name in names if name in untested]:
            raise InputError(f"gates.min_recall cannot be checked: the test split has no images of {some(missing)}.")

    def _read_other_data(self) -> None:
        spec, main, self.teacher_data = self.spec, self._named("data"), self.data
        if spec.data.unlabeled and spec.needs_teacher:
            content, context = self.inputs.unlabeled(spec.data.unlabeled)
            settings = content | self._decoding() | {"shape": self.data["shape"]}
            facts = self._settled(Stage("unlabeled", "data:extra", settings, main, context=context))
            self.images["unlabeled"] = facts["images"]["train"]
            self.notes += [f"data.unlabeled: {note}" for note in notes.problems(facts)]
        if spec.teacher.data and spec.needs_teacher:
            content, context = self.inputs.teacher_data(spec.teacher.data)
            settings = content | self._decoding("val")
            self.teacher_data = self._settled(Stage("teacher_data", "data:extra", settings, main, context=context))
            self.notes += [f"teacher.data: {note}" for note in notes.problems(self.teacher_data)]

    def _plan_frames(self) -> None:
        shape, data = [*self.student["blueprint"]["size"], self.data["shape"][2]], self.stages["data"]
        self.frames = data
        if shape != self.data["shape"]:
            disk = (self.images["val"] + self.images["test"]) * shape[0] * shape[1] * shape[2]
            settings = {"shape": shape, "fit": self.spec.data.fit}
            self.frames = self._add(
                Stage("frames", "data:frames", settings, {"data": data}, context=data.context, disk=disk)
            )

    # Models

    def _wish(self, model: str, size: list[int], data: Json, **more: object) -> Json:
        known = {"size": size, "usual_size": size, "classes": len(data["classes"]), "channels": data["shape"][2]}
        statistics = {} if is_published(model) else {"data_mean": data["mean"], "data_std": data["std"]}
        nothing = dict.fromkeys(("data_mean", "data_std", "mean", "std", "weights", "pretrained", "named"))
        return nothing | self.inputs.model(model) | known | statistics | more

    def _resolve_models(self) -> None:
        spec, defaults, export = self.spec, self.defaults, self.spec.export
        self.interface = {"channels": self.data["shape"][2], "fit": spec.data.fit}
        self.interface |= export.model_dump(include={"opset", "input", "batch"})
        common = {"classes": len(self.data["classes"]), "interface": self.interface}
        model = spec.student.model or defaults.effort.student
        model, size = self._automatic_student(common) if model == "auto" else (model, defaults.student_size(model))
        self.pretrained = is_published(model) and spec.student.pretrained is not False
        self.names = {"student": model, "teacher": spec.teacher.model or defaults.effort.teacher}
        init = spec.init and spec.init.model_dump(include={"method", "teacher_layers", "student_layers"})
        wishes = {"student": self._wish(model, size, self.data, pretrained=self.pretrained)}
        settings = common | wishes | {"teacher": self._teacher_wish() if spec.needs_teacher else None, "init": init}
        self.resolved = self._settled(Stage("resolve", "resolve:models", settings))
        self.student, self.teacher = self.resolved["student"], self.resolved.get("teacher", {})
        for role in ("teacher", "student"):
            if about := self.resolved.get(role):
                self.names[role] = (
                    Path(self.names[role]).name
                    if model_kind(self.names[role]) in ("source", "onnx")
                    else self.names[role]
                )
                origin = (
                    spec.teacher.origin if role == "teacher" else "pretrained" if self.pretrained else "from scratch"
                )
                sides, millions = about["blueprint"]["size"], about["parameters"] / 1e6
                self.recipe[role] = (
                    f"{self.names[role]}, {origin}, {sides[0]} x {sides[1]} px, {millions:.2f}M parameters"
                )
        needed = architecture(
            self.student["blueprint"]["model"],
            size,
            "fp16" if export.fp16 else "int8" if export.int8 is True else "float",
        )
        if self.device and needed not in self.device["latency_ms"]:
            raise InputError(
                f'export.device_timings has no figure for "{needed}", only for {some(self.device["latency_ms"], 3)}. '
                "Run without the setting first, and benchmark that bundle on the device."
            )

    def _teacher_wish(self) -> Json:
        asked, model = self.spec.teacher, self.names["teacher"]
        wish = self._wish(model, self.defaults.teacher_size(model, self.teacher_data), self.teacher_data)
        wish |= {
            "size": asked.image_size,
            "mean": asked.mean,
            "std": asked.std,
            "pretrained": asked.origin == "pretrained",
        }
        wish |= {"weights": asked.weights and self.inputs.file(asked.weights), "named": bool(asked.classes)}
        return wish | ({"classes": len(asked.classes)} if asked.classes else {})

    def _automatic_student(self, common: Json) -> tuple[str, list[int]]:
        gates, export = self.spec.gates, self.spec.export
        int8 = export.int8 is True or (export.int8 and gates.max_size_mb)
        settings = (
            common | _timing_conditions() | {"other_precision": "fp16" if export.fp16 else "int8" if int8 else None}
        )
        settings["candidates"] = [
            self._wish(each["model"], each["size"], self.data) for each in self.defaults.candidates()
        ]
        measured = self._settled(Stage("budget", "resolve:budget", settings, alone=True))
        chosen, self._considered = budget.pick(measured, gates, export, self.device)
        self.recipe["budget"] = f"of {len(self._considered)} candidates, " + next(
            line for line in self._considered if line.endswith("chosen")
        )
        return chosen["model"], chosen["size"]

    def _decide_augmentation(self) -> None:
        asked, self.evidence = self.spec.data.augment, {}
        crop, flips = asked.crop, asked.flips
        if crop is None or flips is None:
            self.evidence = self._settled(self._probe())
            crop = self.evidence["crop"]["safe"] if crop is None else crop
            flips = self.evidence["horizontal"]["safe"] if flips is None else flips
        self.augmentation = {
            "crop": crop,
            "horizontal": flips in (True, "horizontal", "both"),
            "vertical": flips in ("vertical", "both"),
            "colour": asked.colour,
        }
        words = {"crop": "crops", "horizontal": "horizontal flips", "vertical": "vertical flips", "colour": "colour"}
        self.recipe["augment"] = ", ".join(words[name] for name, used in self.augmentation.items() if used) or "none"
        left = {"crop": asked.crop, "horizontal": asked.flips}
        if refused := [words[name] for name, value in left.items() if value is None and not self.augmentation[name]]:
            why = "a quick model could not show them to be safe" if self.evidence["blind"] else "they change the label"
            self.recipe["augment"] += f" (no {' or '.join(refused)}: {why}, judging by validation images)"

    def _probe(self) -> Stage:
        """A few seconds of training: of the student if it is pretrained, or else of a small ResNet."""
        blueprint, flops, images, seen = self.student["blueprint"], self.student["flops"], 800, 1600
        if not self.pretrained:
            size, channels = [min(side, 48) for side in self.data["shape"][:2]], self.data["shape"][2]
            blueprint = {"model": "cifar_resnet8", "classes": blueprint["classes"], "channels": channels, "size": size}
            blueprint |= {"mean": self.data["mean"], "std": self.data["std"]}
            flops, images, seen = 25_000 * size[0] * size[1], 2000, 4000
        images = min(images, self.images["train"])
        asked = Training(epochs=min(12, round(seen / images)), batch_size=max(2, min(32, images // 4)))
        schedule = self.defaults.schedule(asked, flops, images, self.pretrained, seed=0)
        settings = {"blueprint": blueprint, "pretrained": self.pretrained, "flops": flops, "images": images}
        return Stage("augment", "resolve:augment", settings | {"schedule": schedule}, self._named("data"))

    def _training(
        self, name: str, task: str, settings: Json, schedule: Json, inputs: dict[str, Stage], role: str, **more: object
    ) -> Stage:
        about = self.resolved[role]
        images = (self.teacher_data if name == "teacher" else self.data)["images"]["train"]
        images += self.images.get("unlabeled", 0) if "unlabeled" in inputs else 0
        live = name == "init" or (name == "distill" and "teacher" in inputs)
        each = _STEP_COST * about["seconds"] + (self.teacher["seconds"] if live else 0)
        settings = settings | {"schedule": schedule, "augmentation": self.augmentation}
        line = "{epochs} epochs, batch {batch_size}, {optimizer} at {lr:g}".format(**schedule)
        self.recipe["training the teacher" if name == "teacher" else name] = ", ".join(
            [*filter(None, [settings.get("method"), settings.get("layers") and f"{settings['layers']} layers"]), line]
        )
        context = {"flops": about["flops"], "about": self.teacher}
        seconds, disk = schedule["epochs"] * images * each, 52 * about["parameters"]  # weights, and three checkpoints
        return self._add(Stage(name, task, settings, inputs, context=context, seconds=seconds, disk=disk, **more))  # type: ignore[arg-type]

    # The teacher

    def _columns(self) -> list[int] | None:
        """Which of the teacher's outputs stands for each of the data's classes; None if it must be adapted."""
        asked, classes = self.spec.teacher, self.data["classes"]
        names = self.teacher_data["classes"] if asked.origin == "trained" else asked.classes or self.teacher["labels"]
        if names is None:  # its answers on validation images will have to confirm the order
            same = asked.origin == "weights" and self.teacher["blueprint"]["classes"] == len(classes)
            return list(range(len(classes))) if same else None
        if asked.data and all(name.isdigit() for name in names):
            return None  # the numbers of two data sets mean different things
        numbers = {name: number for number, name in enumerate(names)}
        return [numbers[name] for name in classes] if numbers.keys() >= set(classes) else None

    def _plan_teacher(self) -> None:
        spec, about, columns = self.spec, self.teacher, self._columns()
        asked, settings, disk = spec.teacher, {"blueprint": about["blueprint"]}, 4 * about["parameters"]
        is_onnx = model_kind(about["blueprint"]["model"]) == "onnx"
        if columns is None and (spec.finetune is False or is_onnx):
            raise InputError(
                f"The teacher's {about['blueprint']['classes']} outputs are not the data's {len(self.data['classes'])} "
                f"classes ({some(self.data['classes'], 5)}). Name its outputs in teacher.classes, as the data spells them"
                + ("." if is_onnx else ", or allow finetune.")
            )
        if asked.origin == "pretrained":
            self._add(Stage("teacher", "teacher:pretrained", settings, seconds=2, disk=disk))
        elif asked.origin == "weights":
            guess = not (asked.mean or is_published(about["blueprint"]["model"]) or about["labels"]) and columns
            settings |= {"weights": asked.weights and self.inputs.file(asked.weights), "try_normalisations": guess}
            self._add(Stage("teacher", "teacher:from_file", settings, self._named("data") if guess else {}, disk=disk))
        else:
            schedule = self.defaults.schedule(
                asked, about["flops"], self.teacher_data["images"]["train"], False, asked.seed
            )
            settings["data"] = self.teacher_data["fingerprint"]
            source = {"data": self.stages["teacher_data" if asked.data else "data"]}
            self._training("teacher", "teacher:trained", settings, schedule, {}, "teacher", uses=source)
        shared = self._plan_finetune() if columns is None or spec.finetune else 0
        self.adapted = self.stages.get("finetune") or self.stages["teacher"]
        self._plan_targets(None if "finetune" in self.stages else columns, shared)

    def _plan_finetune(self) -> int:
        """Returns how many views' features it leaves for the targets stage."""
        about, images, layers = self.teacher, self.images["train"], self.defaults.finetune_layers(self.teacher)
        views = min(self.defaults.views(about["flops"], images, self.augmentation), 3 if layers == "head" else 1)
        settings, inputs = {"layers": layers, "views": views}, self._named("teacher", "data")
        if layers != "head":
            asked = self.spec.finetune or Finetune()
            schedule = self.defaults.schedule(asked, about["flops"], images, True, self.spec.teacher.seed, share=0.5)
            # A large general model is easily spoilt; a small one has far to go.
            schedule["lr"] *= 1 if asked.lr else 0.2 if about["flops"] > 1e9 else 4
            self._training("finetune", "teacher:finetune", settings, schedule, inputs, "teacher")
            return 0
        self.recipe["finetune"] = f"a new head, fitted on {views} views"
        seconds, disk = (views * images + self.images["val"]) * about["seconds"], 4 * about["parameters"]
        settings["augmentation"] = self.augmentation
        disk += 4 * views * images * about["width"]
        self._add(Stage("finetune", "teacher:finetune", settings, inputs, {}, {"about": about}, False, seconds, disk))
        return views

    def _plan_targets(self, columns: list[int] | None, shared: int) -> None:
        spec, about = self.spec, self.teacher
        images = self.images["train"] + self.images.get("unlabeled", 0)
        views = spec.distill.views or self.defaults.views(about["flops"], images, self.augmentation)
        if views == "live" or not METHODS[spec.distill.method].needs_teacher:
            views = 0
        elif not spec.distill.views and views * images * about["flops"] > _CHEAP_PASSES_FLOPS:
            views = min(views, max(shared, self.schedule["epochs"]))  # a short run would never see the rest
        self.views = int(views)
        self.recipe["targets"] = f"{views} stored views of each image" if views else "none stored"
        settings = {
            "views": views,
            "augmentation": self.augmentation if views else None,
            "columns": columns or list(range(len(self.data["classes"]))),
            "origin": spec.teacher.origin if columns or spec.teacher.origin == "trained" else "pretrained",
            # A teacher that the user did not choose is no mistake of theirs: the student falls back on the labels.
            "check": spec.teacher.check and bool(spec.teacher.model),
        }
        passes = self.views * images - min(shared, self.views) * self.images["train"] + self.images["test"]
        inputs = self._named("data", *["unlabeled"] * bool(views), teacher=self.adapted)
        seconds, disk = passes * about["seconds"], 4 * self.views * images * about["width"]
        self._add(Stage("targets", "teacher:targets", settings, inputs, {}, {"about": about}, False, seconds, disk))

    # The student

    def _plan_students(self) -> None:
        spec, about, labelled = self.spec, self.student, self.images["train"]
        start = {"blueprint": about["blueprint"], "pretrained": self.pretrained}
        if spec.init:
            images = labelled + self.images.get("unlabeled", 0)
            schedule = self.defaults.schedule(spec.init, about["flops"], images, self.pretrained, spec.seed, share=0.15)
            settings = start | {"method": spec.init.method, "pairs": self.resolved["pairs"]}
            inputs = self._named("data", "unlabeled", teacher=self.adapted)
            self._training("init", "student:initialise", settings, schedule, inputs, "student")
            self.recipe["init"] += "; " + ", ".join(
                f"{its['name']} to {own['name']}" for its, own in self.resolved["pairs"]
            )
        alone = self._named("data", frames=self.frames)
        settings, inputs = start | {"method": spec.distill.method, "options": _LABELS}, alone | self._named("init")
        if taught := METHODS[spec.distill.method].needs_teacher:
            options = self.defaults.distill_options()
            fallback = (
                None
                if spec.teacher.model
                else {"options": _LABELS, "to_beat": self.evidence.get("balanced_accuracy", 0)}
            )
            settings |= {"options": options, "views": self.views, "fallback": fallback}
            inputs |= self._named("targets", "unlabeled", teacher=None if self.views else self.adapted)
        self._training("distill", "student:train", settings, self.schedule, inputs, "student")
        if taught:
            self.recipe["distill"] += "; temperature {temperature:g}, alpha {alpha:g}, features {features:g}".format(
                **options
            )
        if spec.baseline:
            # Among many unlabelled images the student takes many more steps an epoch, which the baseline is owed too.
            epochs = None if "unlabeled" in inputs and not spec.distill.epochs else self.schedule["epochs"]
            asked = Training(epochs=epochs, batch_size=spec.distill.batch_size)
            schedule = self.defaults.schedule(asked, about["flops"], labelled, self.pretrained, spec.seed)
            self._training(
                "baseline",
                "student:train",
                start | {"method": "labels", "options": _LABELS},
                schedule,
                alone,
                "student",
            )

    # From the student to the report

    def _plan_delivery(self) -> None:
        spec, about, student = self.spec, self.student, self.stages["distill"]
        held_out, size = self.images["val"] + self.images["test"], 4 * about["parameters"]
        seconds, teacher = 3 + 2 * held_out * about["seconds"], self.adapted if spec.needs_teacher else None

        def add(name: str, task: str, settings: Json, *needs: str, **more: Stage | None) -> Stage:
            inputs = self._named(*needs, **more)
            return self._add(
                Stage(name, task, settings, inputs, alone=name == "latency", seconds=seconds, disk=2 * size)
            )

        add("evaluate", "evaluate:evaluate", {}, "targets", "baseline", student=student, frames=self.frames)
        settings = {"interface": self.interface, "fp16": spec.export.fp16}
        add("export", "export:export", settings, "data", student=student, frames=self.frames)
        if spec.export.int8 and not spec.export.fp16:
            settings = {"max_loss": spec.export.max_int8_loss, "required": spec.export.int8 is True}
            settings |= {"augmentation": self.augmentation, "size": about["blueprint"]["size"], "flops": about["flops"]}
            add("quantize", "export:quantize", settings, "data", "unlabeled", "export", frames=self.frames)
        add("latency", "export:latency", _timing_conditions(), "export", "quantize", teacher=teacher)
        licences = {
            self.names[role]: r["licence"] for role in self.names if (r := self.resolved.get(role)) and r["licence"]
        }
        card = {"student": self.names["student"], "size": about["blueprint"]["size"], "licences": licences}
        settings = {"gates": spec.gates.model_dump(), "int8": spec.export.int8, "device": self.device}
        settings |= {"about": card, "interface": self.interface}
        add("bundle", "deliver:bundle", settings, "data", "export", "quantize", "latency", frames=self.frames)

        shown = {
            name: stage
            for name, stage in self.stages.items()
            if name not in ("hardware", "budget", "resolve", "augment")
        }
        graph = {name: sorted({other.name for other in stage.needs.values()}) for name, stage in shown.items()}
        context, root = self.stages["data"].context, Path(spec.data.path)
        context = context | {"root": str(root if root.is_dir() else root.parent)}
        names = digest_of(
            [
                row[1].removeprefix(context["root"]) if row[1].startswith(context["root"]) else Path(row[1]).name
                for row in context["source"]["entries"]
            ]
        )
        settings = {"graph": graph | {"report": ["evaluate", "bundle"]}, "recipe": self.recipe, "file names": names}
        self._add(
            Stage(
                "report", "deliver:report", settings | {"considered": self._considered}, shown, {}, context, seconds=2
            )
        )


def _timing_conditions() -> Json:
    runtimes = ("onnxruntime", "onnxruntime-gpu")
    versions = [found.version for name in runtimes for found in importlib.metadata.distributions(name=name)]
    return {"hardware": hardware(), "onnxruntime": versions[:1]}
