"""Models from timm and torchvision, and their published weights."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from kdpipe.errors import InputError, KdpipeError, did_you_mean
from kdpipe.models.network import Blueprint
from kdpipe.models.weights import load_all_but_head

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Published:
    size: list[int]
    mean: list[float]
    std: list[float]
    licence: str | None
    """None if the model has no published weights."""


def describe(model: str) -> Published:
    library, _, name = model.partition(":")
    if library == "torchvision":
        size = _torchvision_weights(name).transforms().crop_size[0]
        return Published([size, size], IMAGENET_MEAN, IMAGENET_STD, "see torchvision's terms; trained on ImageNet")
    config = _timm_config(name)
    licence = (config.license or "not stated") if config.has_weights else None
    return Published(list(config.input_size[1:]), list(config.mean), list(config.std), licence)


def build(blueprint: Blueprint, pretrained: bool) -> nn.Module:
    library, _, name = blueprint.model.partition(":")
    builder = _build_timm if library == "timm" else _build_torchvision
    try:
        return builder(name, blueprint, pretrained)
    except (KdpipeError, MemoryError):
        raise
    except Exception as error:  # each HTTP client has errors of its own
        if not pretrained:
            raise
        raise KdpipeError(
            f"Could not download the pretrained weights of {blueprint.model}. Check the connection and run again, or "
            f"give teacher.weights and a student that is not pretrained. ({str(error).strip().splitlines()[0][:200]})"
        ) from error


def _timm_config(name: str) -> Any:
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # an unknown tag
        config = None
    if config is None:
        known = timm.list_models() + timm.list_pretrained()
        raise InputError(f'timm has no model "{name}".{did_you_mean(name, known)}')
    return config


def _build_timm(name: str, blueprint: Blueprint, pretrained: bool) -> nn.Module:
    import huggingface_hub
    import timm

    config = _timm_config(name)
    options: dict[str, Any] = {"img_size": tuple(blueprint.size)} if config.fixed_input_size else {}
    if pretrained and config.hf_hub_id:
        # With the file at hand, timm need not ask the hub whether it has changed.
        cached = huggingface_hub.try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        if isinstance(cached, str):
            options["pretrained_cfg_overlay"] = {"file": cached, "custom_load": False}
    return timm.create_model(
        name, pretrained, num_classes=blueprint.classes, in_chans=blueprint.channels, exportable=True, **options
    )


def _torchvision_weights(name: str) -> Any:
    from torchvision import models

    known = models.list_models(module=models)
    if name not in known:
        raise InputError(f'torchvision has no classifier "{name}".{did_you_mean(name, known)}')
    return models.get_model_weights(name).DEFAULT


def _build_torchvision(name: str, blueprint: Blueprint, pretrained: bool) -> nn.Module:
    from torchvision import models

    weights = _torchvision_weights(name)
    plain = {"aux_logits": False, "init_weights": True, "transform_input": pretrained}
    options = plain if name in ("googlenet", "inception_v3") else {}
    model: nn.Module = models.get_model(name, num_classes=blueprint.classes, **options)
    if pretrained:
        # Through the library's own loader, which renames the keys of older files.
        load_all_but_head(model, models.get_model(name, weights=weights, progress=False).state_dict())
    return model
