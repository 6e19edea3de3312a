"""Hugging Face classifiers, backbones and image-text models, through transformers. Their own code never runs."""

import inspect
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from kdpipe.data.labels import clean_label
from kdpipe.errors import InputError, KdpipeError, some
from kdpipe.facts.models import Blueprint
from kdpipe.job import Array, Job
from kdpipe.models import user_file
from kdpipe.models.downloads import fetching, first_line
from kdpipe.specs.catalog import HF, model_kind
from kdpipe.specs.user_code import folder_digest

# Or transformers would ask the hub, in the user's name, to convert a model that has no safetensors file.
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
_PROBE_SIDE = 256


@dataclass(frozen=True)
class Description:
    size: list[int]
    mean: list[float]
    std: list[float]
    bgr: bool
    labels: list[str] | None
    """A classifier's."""
    reads_text: bool
    revision: str
    licence: str
    watched: list[Path]
    """The files of the library's cache that say which revision is the latest."""


class Repository:
    """One revision of a model on the hub, or a folder."""

    def __init__(self, blueprint: Blueprint, job: Job) -> None:
        self.revision: str | None = None
        self.watched: list[Path] = []
        if model_kind(blueprint.model).is_file:
            self.name = str(user_file.locate(blueprint.model, job).parent)
            if folder_digest(Path(self.name)) != blueprint.imports:
                raise KdpipeError(f"A file in {self.name} changed during the run.")
        else:
            self.name, _, asked = blueprint.model.removeprefix(HF).partition("@")
            self.revision = blueprint.revision or self._commit(asked or "main")
        self.config = self._config()

    def _commit(self, revision: str) -> str:
        """With the model at hand, the hub need not be asked whether it has changed."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        with fetching(self.name):
            cached = try_to_load_from_cache(self.name, "config.json", revision=revision)
            path = Path(
                cached if isinstance(cached, str) else hf_hub_download(self.name, "config.json", revision=revision)
            )
        self.watched = list(filter(Path.is_file, [path.parents[2] / "refs" / revision]))
        return path.parent.name

    def load(self, kind: Any, **options: Any) -> Any:
        with fetching(self.name):
            return kind.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    def _config(self) -> Any:
        from transformers import AutoConfig

        try:
            config = self.load(AutoConfig)
        except KdpipeError as error:
            if not isinstance(error.__cause__, ValueError):
                raise
            raise InputError(
                f"{self.name} is not a kind of model that transformers has, and kdpipe never runs a model's own code. "
                f"({first_line(error.__cause__)})"
            ) from error
        if config.model_type == "timm_wrapper":
            raise InputError(f'{self.name} is a timm model. Name it as "timm:hf-hub:NAME".')
        return config

    @property
    def is_classifier(self) -> bool:
        return any("ForImageClassification" in name for name in self.config.architectures or ())

    @property
    def reads_text(self) -> bool:
        methods = ("get_image_features", "get_text_features")
        return not self.is_classifier and all(hasattr(self._base_class, name) for name in methods)

    @property
    def sees_images(self) -> bool:
        is_backbone = getattr(self._base_class, "main_input_name", "") == "pixel_values"
        return self.is_classifier or self.reads_text or (is_backbone and not self.config.is_encoder_decoder)

    @property
    def _base_class(self) -> Any:
        from transformers import MODEL_MAPPING

        return MODEL_MAPPING.get(type(self.config), None)

    def model(self) -> Any:
        """With its published weights."""
        from transformers import AutoModel, AutoModelForImageClassification

        kind = AutoModelForImageClassification if self.is_classifier else AutoModel
        model, found = self.load(kind, dtype=torch.float32, output_loading_info=True)
        # A backbone's pooler is not used.
        if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
            raise InputError(f"{self.name} lacks some of its weights: {some(missing, 3)}.")
        if not self.is_classifier and not self.reads_text and found["missing_keys"]:
            model.pooler = None
        return model

    def licence(self) -> str:
        from huggingface_hub import hf_hub_download, metadata_load

        if not self.revision:
            return "unknown, since they were given as a folder"
        try:
            licence = (metadata_load(hf_hub_download(self.name, "README.md", revision=self.revision)) or {})["license"]
        except Exception:  # the model card is optional, and each HTTP client has errors of its own
            licence = "not stated"
        return f"{licence} ({self.name}, revision {self.revision[:7]})"


def describe(blueprint: Blueprint, job: Job) -> Description:
    from transformers import AutoImageProcessor

    repository = Repository(blueprint, job)
    if not repository.sees_images:
        raise InputError(
            f'{repository.name} is a "{repository.config.model_type}" model, which cannot teach. A teacher is an image '
            "classifier, an image backbone or an image-text model."
        )
    if not repository.revision and not any(Path(repository.name).glob("*processor_config.json")):
        raise InputError(f"{repository.name} does not say how images are prepared. Save its image processor there too.")
    # Processors spell their settings in many ways, so they are read from what it does to plain colours.
    plain = [Image.new("RGB", (_PROBE_SIDE, _PROBE_SIDE), colour) for colour in ("black", "white", "red")]
    prepared = repository.load(AutoImageProcessor)(images=plain, return_tensors="pt")["pixel_values"].double().numpy()
    if prepared.ndim != 4 or prepared.shape[1] != 3:
        raise InputError(f"{repository.name} does not take whole colour images of one size, so it cannot teach.")
    height, width = prepared.shape[2:]
    black, white, red = prepared[:, :, height // 2, width // 2]
    return Description(
        size=[height, width],
        mean=_rounded(black / (black - white)),
        std=_rounded(1 / (white - black)),
        bgr=bool((red - black).argmax() == 2),
        labels=_labels(repository.config.id2label) if repository.is_classifier else None,
        reads_text=repository.reads_text,
        revision=repository.revision or "",
        licence=repository.licence(),
        watched=repository.watched,
    )


def _rounded(values: Array) -> list[float]:
    return [float(f"{value:.5g}") + 0.0 for value in values]


def _labels(by_number: dict[int, str]) -> list[str]:
    """ImageNet has two classes called "crane", so a repeated name gets its output's number."""
    names = [clean_label(str(by_number[number])) for number in sorted(by_number)]
    counts = Counter(names)
    return [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names)]


class _Wrapper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}


class Classifier(_Wrapper):
    def __init__(self, model: Any, classes: int) -> None:
        super().__init__(model)
        own = model.config.num_labels
        for name, layer in list(model.named_modules()) if classes != own else ():
            if isinstance(layer, nn.Linear) and layer.out_features == own and "classifier" in name:
                model.set_submodule(name, nn.Linear(layer.in_features, classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=images, **self.options).logits
        return logits


class Backbone(_Wrapper):
    """With a linear head, which kdpipe fits."""

    def __init__(self, model: Any, blueprint: Blueprint) -> None:
        super().__init__(model)
        with torch.no_grad():
            width = self.features(torch.zeros(1, 3, *blueprint.size)).shape[1]
        self.head = nn.Linear(width, blueprint.classes)

    def features(self, images: Tensor) -> Tensor:
        states = self.model(pixel_values=images, **self.options).last_hidden_state
        # The first token with the mean of the others, as in DINOv2's linear evaluation.
        features: Tensor = (
            states.mean((2, 3)) if states.ndim == 4 else torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
        )
        return features

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits


class ImageTower(Backbone):
    """Its features have length 1, and lie in the space of `TextTower`'s."""

    def __init__(self, model: Any, blueprint: Blueprint) -> None:
        model.text_model = None
        super().__init__(model, blueprint)

    def features(self, images: Tensor) -> Tensor:
        features = self.model.get_image_features(pixel_values=images, **self.options).pooler_output
        return nn.functional.normalize(features.float())


def build(blueprint: Blueprint, job: Job, pretrained: bool) -> nn.Module:
    repository = Repository(blueprint, job)
    if repository.is_classifier:
        return Classifier(repository.model(), blueprint.classes)
    return (ImageTower if repository.reads_text else Backbone)(repository.model(), blueprint)


class TextTower:
    def __init__(self, blueprint: Blueprint, job: Job) -> None:
        from transformers import AutoTokenizer

        repository = Repository(blueprint, job)
        self.model, self.tokenizer = repository.model(), repository.load(AutoTokenizer)
        self.length = repository.config.text_config.max_position_embeddings

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Array:
        """Features of length 1. SigLIP has only seen texts that are padded in full."""
        tokens = self.tokenizer(
            texts, padding="max_length", truncation=True, max_length=self.length, return_tensors="pt"
        )
        return np.asarray(nn.functional.normalize(self.model.get_text_features(**tokens).pooler_output))
