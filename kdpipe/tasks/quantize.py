"""Searches for an int8 file that keeps the float file's answers, and repairs one if none does."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
import torch
from scipy.special import rel_entr

from kdpipe.data.feed import Feed, class_weights
from kdpipe.data.images import Images
from kdpipe.data.views import PLAIN, Views
from kdpipe.device.predict import Classifier
from kdpipe.errors import KdpipeError
from kdpipe.export import quantizer, scoring
from kdpipe.export.formats import format_named
from kdpipe.export.onnx_file import runtime_errors
from kdpipe.export.qdq_graph import can_simulate
from kdpipe.export.quantizer import Recipe
from kdpipe.export.repair import Repair, sensitive_layers
from kdpipe.export.tracing import ExportError
from kdpipe.facts.data import Augmentation
from kdpipe.facts.delivery import Int8Search, Int8Trial
from kdpipe.facts.training import Schedule
from kdpipe.files import write_atomically
from kdpipe.job import Array, Job
from kdpipe.stages.delivery import QUANTIZE, QuantizeFacts, QuantizeInputs, QuantizeSettings
from kdpipe.tasks import implements
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine

_CPU = torch.device("cpu")
_CALIBRATION_IMAGES, _IMAGES_A_FEED, _PROBE_IMAGES, _VALIDATION_IMAGES = 192, 4, 12, 1500
_REPAIR_FLOPS, _REPAIR_IMAGES, _REPAIR_BATCH = 1e12, (1500, 3000), 16
_BRIEF_REPAIR_IMAGES = 480  # which is mostly enough
_REPAIR_RATES = (0.003, 0.015)  # in steps of the integer grid; worse damage takes larger ones
_LEAST_EVIDENCE = 200
_LOSS_A_NAT = 1 / 3  # damaged files lose a third to a half of their divergence from the float file
_LEAST_SHRINKAGE = 3


@implements(QUANTIZE)
def quantize(job: Job[QuantizeSettings, QuantizeInputs]) -> QuantizeFacts:
    Machine.of(job)
    content, found = Search(job).run()
    if content is None:
        if job.settings.required:
            raise KdpipeError(f"The student cannot be quantised: {found.error}")
        return QuantizeFacts(found, {})
    export, frames = job.inputs.export, job.inputs.frames.folder
    known = {split: np.load(export.folder / f"float-{split}.npy") for split in job.inputs.data.facts.crossed}
    file = scoring.keep(job, "int8", format_named("float"), content, export.facts.blueprint, frames, known)
    return QuantizeFacts(found, {"int8": file})


class Search:
    def __init__(self, job: Job[QuantizeSettings, QuantizeInputs]) -> None:
        self.job, self.settings, inputs = job, job.settings, job.inputs
        self.float = (inputs.export.folder / "float.onnx").read_bytes()
        self.train = Images(inputs.data.folder, "train", inputs.unlabeled.folder if inputs.unlabeled else None)
        self.val = Images(inputs.frames.folder, "val")
        self.rows = np.arange(min(len(self.val), _VALIDATION_IMAGES))  # rows are in hash order: a fair sample
        self.tried: list[Int8Trial] = []
        self.recipes: dict[str, Recipe] = {}

    def run(self) -> tuple[bytes | None, Int8Search]:
        try:
            with runtime_errors():
                # A file that only just passes here is as likely as not to fail on other images.
                for _ in self._rounds():
                    if self._best().loss <= self.settings.max_loss / 2:
                        break
        except ExportError as error:
            print(f"the search ends early: {error}")
            if not self.tried:
                return None, Int8Search(accurate=False, error=str(error))
        best = self._best()
        return self._content(best), Int8Search(**vars(best), accurate=self._is_accurate(best), tried=self.tried)

    def _rounds(self) -> Iterator[None]:
        """From the quickest to try, which are also the fastest to run, to the dearest."""
        self._try_recipes(Recipe(), Recipe(clipped=False), Recipe(per_channel=False))
        yield
        start = self._best()
        recipe = self.recipes[start.recipe]
        images = torch.from_numpy(self._calibration[:_PROBE_IMAGES]).permute(0, 3, 1, 2).float()

        def probe() -> list[tuple[str, ...]]:
            self.job.progress("finding sensitive layers", 1, 2)
            return sensitive_layers(self._content(start), self._simplified, images)

        if can_simulate(self._content(start)):
            for names in self.job.once("sensitive", list[tuple[str, ...]], probe):
                self._try_recipes(replace(recipe, in_float=names))
                yield
            # Layers in float slow the file down, so they must earn their place.
            damaged = self._best() if self._best().divergence < 0.75 * start.divergence else start
            self._try_repair(damaged, _BRIEF_REPAIR_IMAGES)
            yield
            # A long repair about halves what a brief one has left.
            if self.settings.thorough or self.settings.max_loss < self._best().loss <= 2 * self.settings.max_loss:
                self._try_repair(damaged, int(np.clip(_REPAIR_FLOPS / self.settings.flops, *_REPAIR_IMAGES)))
                yield
        if self.settings.thorough:
            self._try_recipes(replace(recipe, signed=False))  # on x86, slower than float
            yield

    def _is_accurate(self, trial: Int8Trial) -> bool:
        return bool(trial.loss <= self.settings.max_loss)

    def _best(self) -> Int8Trial:
        def rank(trial: Int8Trial) -> tuple[bool, bool, float]:
            too_large = trial.size_mb > max(len(self.float) / 1e6 / _LEAST_SHRINKAGE, 1.05 * self.tried[0].size_mb)
            return too_large, not self._is_accurate(trial), trial.divergence

        return min(self.tried, key=rank)

    def _content(self, trial: Int8Trial) -> bytes:
        return (self.job.scratch / f"{trial.sha256}.onnx").read_bytes()

    @cached_property
    def _simplified(self) -> bytes:
        return quantizer.simplified(self.float, self.job.scratch)

    def _frames(self, rows: Array, augmentation: Augmentation) -> Array:
        """Training images as the file takes them."""
        views = Views(self.train.pixels(rows), augmentation, None, 1)
        return (
            views.render((self.settings.size[0], self.settings.size[1]), _CPU)
            .round()
            .byte()
            .permute(0, 2, 3, 1)
            .numpy()
        )

    @cached_property
    def _calibration(self) -> Array:
        return self._frames(np.random.default_rng(0).permutation(self.train.sample(_CALIBRATION_IMAGES)), PLAIN)

    @cached_property
    def _more_evidence(self) -> list[Array]:
        """Crops of training images, where the validation images are too few or too familiar to show a change."""
        unseen = 0 if "val" in self.job.inputs.data.facts.crossed else len(self.rows)
        missing = max(0, _LEAST_EVIDENCE - unseen)
        return (
            [self._frames(np.resize(self.train.sample(missing), missing), Augmentation(crop=True))] if missing else []
        )

    def _probabilities(self, content: bytes) -> Array:
        model = Classifier(content, torch.get_num_threads())
        parts = chain(map(self.val.pixels, np.array_split(self.rows, len(self.rows) // 16 + 1)), self._more_evidence)
        return np.concatenate([model.run(frames) for frames in parts]).astype(float)

    @cached_property
    def _expected(self) -> Array:
        return self._probabilities(self.float)

    def _try_recipes(self, *recipes: Recipe) -> None:
        model, frames = Classifier(self.float), self._calibration
        step = model.batch or _IMAGES_A_FEED
        feeds = [model.feed(frames[start : start + step]) for start in range(0, len(frames), step)]
        for recipe in recipes:
            self.recipes[str(recipe)] = recipe
            self._try(str(recipe), partial(quantizer.for_delivery, self._simplified, feeds, recipe, self.job.scratch))

    def _try_repair(self, trial: Int8Trial, images: int) -> None:
        self._try(f"{trial.recipe}, repaired by distillation on {images} views", partial(self._repaired, trial, images))

    def _repaired(self, trial: Int8Trial, images: int) -> bytes:
        method = Repair(self._content(trial), self._simplified, self.settings.size, self.train.channels)
        rows = self.train.sample(images)
        feed = Feed(self.train, Augmentation(**vars(self.settings.augmentation)), _REPAIR_BATCH, 0, _CPU, rows=rows)
        rate = float(np.clip(trial.divergence / 10, *_REPAIR_RATES))
        schedule = Schedule(min(30, round(images / len(rows))), feed.batch_size, "adamw", rate, 0.0, 0)
        Trainer(method, feed, schedule, Machine(_CPU, bfloat16=False), self.job.part(f"repair on {images} views")).run()
        return method.graphs[0].content()

    def _try(self, name: str, make: Callable[[], bytes]) -> None:
        def attempt() -> Int8Trial:
            self.job.progress(name, 0, 1)
            content = make()
            digest = hashlib.sha256(content).hexdigest()
            write_atomically(self.job.scratch / f"{digest}.onnx", content)
            return replace(self._score(content), recipe=name, sha256=digest, size_mb=len(content) / 1e6)

        self.tried.append(self.job.once(f"trial-{len(self.tried)}", Int8Trial, attempt))
        print(self.tried[-1])

    def _score(self, content: bytes) -> Int8Trial:
        expected, found = self._expected, self._probabilities(content)
        # A rare class counts for more, as in training.
        labels, worth = self.val.labels[self.rows], class_weights(self.train.labels, found.shape[1])
        before, top1 = (
            float(np.average(p[self.rows].argmax(1) == labels, weights=worth[labels])) for p in (expected, found)
        )
        mean = partial(np.average, weights=worth[expected.argmax(1)])
        # On a few hundred images, changed answers can cancel out by luck. The float file's calibrated
        # probabilities say what they cost on average.
        expected_loss = float(mean(expected.max(1) - expected[np.arange(len(found)), found.argmax(1)]))
        divergence = float(mean(rel_entr(expected, found + 1e-12).sum(1)))
        loss = max(before - top1, expected_loss, _LOSS_A_NAT * divergence)
        return Int8Trial(top1=top1, loss=round(loss, 9), divergence=divergence)
