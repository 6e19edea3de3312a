"""SigLIP's image tower (Zhai et al., 2023, arXiv 2303.15343), through transformers, with a linear head."""

import json
from pathlib import Path

import safetensors
from torch import Tensor, nn

from kdpipe.facts.models import Blueprint

_PREFIX = "vision_model."


class Tower(nn.Module):
    def __init__(self, repository: str, classes: int) -> None:
        from transformers import SiglipVisionConfig, SiglipVisionModel
        from transformers.initialization import no_init_weights

        super().__init__()
        config = SiglipVisionConfig(**json.loads(Path(_file(repository, "config.json")).read_bytes())["vision_config"])
        with no_init_weights():  # it always gets published or stored weights
            self.tower = SiglipVisionModel(config)
        for parameter in self.tower.parameters():
            nn.init.zeros_(parameter)
        self.head = nn.Linear(config.hidden_size, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.tower(images, interpolate_pos_encoding=True).pooler_output)
        return logits


def build(repository: str, blueprint: Blueprint, pretrained: bool) -> nn.Module:
    model = Tower(repository, blueprint.classes)
    if pretrained:
        with safetensors.safe_open(_file(repository, "model.safetensors"), "pt") as file:
            model.tower.load_state_dict({key: file.get_tensor(_PREFIX + key) for key in model.tower.state_dict()})
    return model


def _file(repository: str, name: str) -> str:
    """With the file at hand, the hub need not be asked whether it has changed."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return cached if isinstance(cached, str) else hf_hub_download(repository, name)
