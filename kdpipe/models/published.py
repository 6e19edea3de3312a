"""Models from timm and torchvision, and their published weights."""

import contextlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kdpipe.errors import InputError, KdpipeError, did_you_mean, some
from kdpipe.facts.models import Blueprint
from kdpipe.files import file_digest
from kdpipe.job import Job
from kdpipe.models.downloads import fetching
from kdpipe.models.weights import is_training_only, load_all_but_head
from kdpipe.specs.catalog import HUB

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_INCEPTIONS = ("googlenet", "inception_v3")


@dataclass(frozen=True)
class Published:
    size: list[int]
    mean: list[float]
    std: list[float]
    licence: str | None
    """With the weight file's name. None if the model has no published weights."""
    transforms_input: bool = False
    """Whether its published weights expect torchvision's `transform_input`."""
    two_heads: bool = False


def describe(model: str, has_weights: bool) -> Published:
    library, _, name = model.partition(":")
    if library == "torchvision":
        weights = _torchvision_weights(name)
        preset = weights.transforms()
        mean, std = (list(preset.mean), list(preset.std)) if has_weights else (IMAGENET_MEAN, IMAGENET_STD)
        terms = weights.meta.get("license", "none stated; torchvision is BSD-3-Clause, and ImageNet's terms may apply")
        terms = f"CC BY-NC 4.0, for non-commercial use only: {terms}" if "/SWAG/" in terms else terms
        size = [preset.crop_size[0]] * 2
        return Published(size, mean, std, f"{terms} ({weights})", has_weights and name in _INCEPTIONS)
    config = _timm_config(name)
    source = config.hf_hub_id or config.url
    licence = f"{config.license or 'not stated'} ({source})" if config.has_weights else None
    two_heads = isinstance(config.classifier, tuple | list) and len(config.classifier) > 1
    return Published(list(config.input_size[1:]), list(config.mean), list(config.std), licence, two_heads=two_heads)


def with_transform_input(mean: list[float], std: list[float]) -> tuple[list[float], list[float]]:
    """One normalisation for this one followed by `transform_input`, a switch that no state dict records."""
    mean, std = (values * (3 // len(values)) for values in (mean, std))
    std = [given * 0.5 / usual for given, usual in zip(std, IMAGENET_STD, strict=True)]
    mean = [given - (2 * usual - 1) * scale for given, usual, scale in zip(mean, IMAGENET_MEAN, std, strict=True)]
    return [round(value, 8) for value in mean], [round(value, 8) for value in std]


def build(blueprint: Blueprint, job: Job, pretrained: bool) -> nn.Module:
    library, _, name = blueprint.model.partition(":")
    builder = {"timm": _build_timm, "torchvision": _build_torchvision}[library]
    with fetching(f"the pretrained weights of {blueprint.model}") if pretrained else contextlib.nullcontext():
        model = builder(name, blueprint, pretrained)
    if pretrained and blueprint.published not in ("", *map(file_digest, _cached(blueprint.model)[:1])):
        raise KdpipeError(f"The published weights of {blueprint.model} have changed. To use them, add --force resolve.")
    return model


def weight_files(blueprint: Blueprint, job: Job, last_seen: dict[str, str]) -> dict[str, str]:
    """Digests by path: of its weights, which are downloaded if need be, and of what says that they are the latest."""
    if not _cached(blueprint.model):
        if last_seen:
            return last_seen
        build(blueprint, job, pretrained=True)
    return {str(path): file_digest(path) for path in _cached(blueprint.model)}


def _cached(model: str) -> list[Path]:
    library, _, name = model.partition(":")
    config = _timm_config(name) if library == "timm" else _torchvision_weights(name)
    if library == "timm" and config.hf_hub_id:
        others = "open_clip_model.safetensors", config.hf_hub_filename or "pytorch_model.bin"
        if found := _cached_from_hub(config.hf_hub_id, *others):
            return found
    return list(filter(Path.is_file, [Path(torch.hub.get_dir(), "checkpoints", Path(config.url or "").name)]))


def _cached_from_hub(name: str, *other_files: str) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    for file in ("model.safetensors", *other_files):
        if isinstance(path := try_to_load_from_cache(repository, file, revision=revision or None), str):
            return list(filter(Path.is_file, [Path(path), Path(path).parents[2] / "refs" / (revision or "main")]))
    return []


@cache
def _timm_config(name: str) -> Any:
    import timm
    from huggingface_hub import hf_hub_download, metadata_load

    if name.startswith(HUB):
        with fetching(f"the description of {name}"):
            try:
                fields, architecture, _ = timm.models.load_model_config_from_hf(name.removeprefix(HUB))
            except KeyError:
                raise InputError(f"{name} is not a timm model: its config.json names no architecture.") from None
        if not timm.is_model(architecture):
            raise InputError(f'{name} is a "{architecture}", which this version of timm does not have.')
        repository, _, revision = name.removeprefix(HUB).partition("@")
        with contextlib.suppress(Exception):  # the model card is optional, and so is its licence
            card = Path(hf_hub_download(repository, "README.md", revision=revision or None))
            fields["license"] = (metadata_load(card) or {}).get("license") or fields.get("license")
        known = timm.models.PretrainedCfg.__dataclass_fields__
        return timm.models.PretrainedCfg(**{key: value for key, value in fields.items() if key in known})
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except (RuntimeError, ValueError):  # an unknown tag or source
        config = None
    if config is None:
        names = timm.list_models() + timm.list_pretrained()
        raise InputError(f'timm has no model "{name}".{did_you_mean(name, names)}')
    return config


def _build_timm(name: str, blueprint: Blueprint, pretrained: bool) -> nn.Module:
    import huggingface_hub
    import timm

    config = _timm_config(name)
    options: dict[str, Any] = {"img_size": tuple(blueprint.size)} if config.fixed_input_size else {}
    if pretrained and config.hf_hub_id and not name.startswith(HUB):
        # With the file at hand, timm need not ask the hub whether it has changed.
        cached = huggingface_hub.try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        if isinstance(cached, str):
            options["pretrained_cfg_overlay"] = {"file": cached, "custom_load": False}
    classes = 0 if blueprint.single_head else blueprint.classes
    model = timm.create_model(
        name, pretrained, num_classes=classes, in_chans=blueprint.channels, exportable=True, **options
    )
    if blueprint.single_head:
        with torch.no_grad():
            width = model.eval()(torch.zeros(1, blueprint.channels, *blueprint.size)).shape[1]
        model.single_head = nn.Linear(width, blueprint.classes)
        model.train().register_forward_hook(_apply_single_head)  # not a wrapper, which would rename every layer
    return model


def _apply_single_head(model: nn.Module, inputs: object, features: Tensor) -> Tensor:
    logits: Tensor = model.get_submodule("single_head")(features)
    return logits


def _torchvision_weights(name: str) -> Any:
    from torchvision import models

    known = models.list_models(module=models)
    if name not in known:
        raise InputError(f'torchvision has no classifier "{name}".{did_you_mean(name, known)}')
    return models.get_model_weights(name).DEFAULT


def _build_torchvision(name: str, blueprint: Blueprint, pretrained: bool) -> nn.Module:
    from torchvision import models

    weights, is_vit = _torchvision_weights(name), name.startswith("vit_")
    options: dict[str, Any] = {"aux_logits": False, "init_weights": True} if name in _INCEPTIONS else {}
    options |= {"image_size": blueprint.size[0]} if is_vit else {}
    model: nn.Module = models.get_model(name, num_classes=blueprint.classes, **options)
    if pretrained:
        # Through the library's own loader, which renames the keys of older files.
        state = models.get_model(name, weights=weights, progress=False).state_dict()
        if is_vit:
            state = models.vision_transformer.interpolate_embeddings(blueprint.size[0], model.patch_size, state)
        if lost := [key for key in load_all_but_head(model, state, blueprint.classes) if not is_training_only(key)]:
            raise InputError(f"The pretrained weights of {blueprint.model} do not fit it: {some(lost, 5)}.")
    return model
