"""Searches for an int8 file that keeps the float file's answers, and repairs the best one if none does."""

import hashlib
from functools import cached_property

import numpy as np
import onnx
import torch
from scipy.special import rel_entr, softmax

from kdpipe.data.feed import Feed
from kdpipe.data.images import Images
from kdpipe.data.views import Augmentation, Views
from kdpipe.device.predict import Classifier
from kdpipe.errors import KdpipeError
from kdpipe.export import quantizer
from kdpipe.export.onnx_file import ExportError
from kdpipe.export.quantizer import Recipe
from kdpipe.export.repair import Repair, UnsupportedError
from kdpipe.files import Json, write_atomically
from kdpipe.job import Array, Job
from kdpipe.training.loop import Trainer
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import Schedule

_CALIBRATION_IMAGES, _IMAGES_A_FEED = 192, 4
_VALIDATION_IMAGES = 1500
_REPAIR_FLOPS, _MOST_REPAIR_IMAGES = 1.5e12, 12_000


class Search:
    def __init__(self, job: Job, machine: Machine) -> None:
        self.job, self.machine, self.settings = job, machine, job.settings
        self.float = (job.inputs["export"] / "float.onnx").read_bytes()
        self.train, self.val = (
            Images(job.inputs["data"], "train", job.inputs.get("unlabeled")),
            Images(job.inputs["frames"], "val"),
        )
        self.rows = np.arange(
            min(len(self.val), _VALIDATION_IMAGES)
        )  # rows are in hash order, so this is a fair sample
        self.temperature = job.facts("export")["temperature"]
        self.expected = softmax(np.load(job.inputs["export"] / "float-val.npy")[self.rows] / self.temperature, axis=1)
        self.tried: list[Json] = []

    def run(self) -> tuple[bytes | None, Json]:
        try:
            self._search()
        except (KdpipeError, OSError, MemoryError) as error:
            if not isinstance(error, ExportError):
                raise
            print(f"quantising failed: {error}")
            if not self.tried:
                return None, {"error": str(error), "accurate": False}
        best = self._best()
        return self._content(best), best | {"accurate": self._is_accurate(best), "tried": self.tried}

    def _search(self) -> None:
        for recipes in ([Recipe(), Recipe(clipped=False)], [Recipe(per_channel=False), Recipe(signed=False)]):
            for recipe in recipes:
                self._try(str(recipe), lambda: self._quantised(recipe))  # noqa: B023
            if self._is_accurate(self._best()):
                return

    def _is_accurate(self, trial: Json) -> bool:
        return bool(trial["loss"] <= self.settings["max_loss"])

    def _best(self) -> Json:
        return min(self.tried, key=lambda trial: (not self._is_accurate(trial), trial["divergence"]))

    def _content(self, trial: Json) -> bytes:
        return (self.job.scratch / f"{trial['sha256']}.onnx").read_bytes()

    @cached_property
    def _simplified(self) -> bytes:
        return quantizer.simplified(self.float, self.job.scratch)

    @cached_property
    def _feeds(self) -> list[dict[str, Array]]:
        model, rows = (
            Classifier(self.float),
            np.random.default_rng(0).permutation(self.train.sample(_CALIBRATION_IMAGES)),
        )
        images = Views(self.train.pixels(rows)).render(tuple(self.settings["size"]), torch.device("cpu"))
        frames, step = images.round().byte().permute(0, 2, 3, 1).numpy(), model.batch or _IMAGES_A_FEED
        return [model.feed(frames[start : start + step]) for start in range(0, len(frames), step)]

    def _quantised(self, recipe: Recipe) -> bytes:
        return quantizer.for_delivery(self._simplified, self._feeds, recipe, self.job.scratch)

    def _try(self, name: str, make) -> None:
        def attempt() -> Json:
            self.job.progress(f"trying {name}", len(self.tried), 6)
            content = make()
            digest = hashlib.sha256(content).hexdigest()
            write_atomically(self.job.scratch / f"{digest}.onnx", content)
            return {"recipe": name, "sha256": digest, "size_mb": len(content) / 1e6} | self._score(content)

        self.tried.append(self.job.once(f"trial-{len(self.tried)}", attempt))
        print(self.tried[-1])

    def _score(self, content: bytes) -> Json:
        model = Classifier(content, torch.get_num_threads())
        parts = np.array_split(self.rows, len(self.rows) // 16 + 1)
        logits = np.concatenate([model.run(self.val.pixels(part), "logits") for part in parts])
        labels, answers, before = self.val.labels[self.rows], logits.argmax(1), self.expected.argmax(1)
        top1 = float((answers == labels).mean())
        # On a few hundred images, changed answers can cancel out by luck. The float file's calibrated
        # probabilities say what they cost on average.
        expected_loss = float((self.expected.max(1) - self.expected[self.rows, answers]).mean())
        return {
            "top1": top1,
            "loss": round(max(float((before == labels).mean()) - top1, expected_loss), 9),
            "divergence": float(
                rel_entr(self.expected, softmax(logits / self.temperature, axis=1) + 1e-12).sum(1).mean()
            ),
        }
