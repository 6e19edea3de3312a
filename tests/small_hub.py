"""The default recipe's published models, made small and put in a Hugging Face cache that needs no network."""

import json
import os

import numpy as np
from safetensors.numpy import save_file

TEACHER, STUDENT = "convnext_tiny.fb_in22k", "mobilenetv4_conv_small.e2400_r224_in1k"
SECOND_TEACHER = "google/siglip-base-patch16-224"
SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
STAND_INS = {TEACHER: "test_convnext", STUDENT: "test_efficientnet"}
# Every Python process of a run imports this first. A default model keeps its name, its description and its place on
# the hub, and gets the layers of one of timm's test models. kdpipe's own code is left as it is.
SITECUSTOMIZE = f"""
import timm

create_model = timm.create_model


def create_small_model(name, *arguments, **options):
    if small := {STAND_INS!r}.get(name):
        return create_model(small, *arguments, pretrained_cfg=timm.get_pretrained_cfg(name).to_dict(), **options)
    return create_model(name, *arguments, **options)


timm.create_model = create_small_model
"""


def seeded_weights(shapes):
    """Usable weights for a state dict's shapes, with the same bytes on every machine."""
    random, state = np.random.RandomState(0), {}
    for name, shape in sorted(shapes.items()):
        noise = random.randint(-1000, 1001, shape) / 1000
        if name.endswith("num_batches_tracked"):
            state[name] = np.zeros(shape, np.int64)
        elif len(shape) > 1:
            state[name] = (noise * np.sqrt(3 / np.prod(shape[1:]))).astype(np.float32)
        else:
            state[name] = (name.endswith(("weight", "running_var", "gamma")) + noise / 10).astype(np.float32)
    return state


def weights_file(folder, name):
    repository = name.replace("/", "--") if "/" in name else f"timm--{name}"
    return folder / f"cache/models--{repository}/snapshots/{'0' * 40}/model.safetensors"


def small_hub(folder):
    """Fills `folder`, and gives the environment in which a run uses it."""
    import timm
    from transformers import SiglipVisionConfig, SiglipVisionModel

    states = {
        name: timm.create_model(small, num_classes=timm.get_pretrained_cfg(name).num_classes).state_dict()
        for name, small in STAND_INS.items()
    }
    states[SECOND_TEACHER] = SiglipVisionModel(SiglipVisionConfig(**SMALL_TOWER)).state_dict(prefix="vision_model.")
    for name, state in states.items():
        path = weights_file(folder, name)
        path.parent.mkdir(parents=True)
        save_file(seeded_weights({key: tuple(value.shape) for key, value in state.items()}), path)
        (path.parents[2] / "refs").mkdir()
        (path.parents[2] / "refs/main").write_text(path.parent.name)
    weights_file(folder, SECOND_TEACHER).with_name("config.json").write_text(json.dumps({"vision_config": SMALL_TOWER}))
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"HF_HUB_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
