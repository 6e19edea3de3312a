"""The default recipe's published models, made small and put in a Hugging Face cache that needs no network."""

import os

import numpy as np
from safetensors.numpy import save_file

TEACHER, STUDENT = "convnext_tiny.fb_in22k", "mobilenetv4_conv_small.e2400_r224_in1k"
SECOND_TEACHER = "google/siglip-base-patch16-224"
SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ("?", "red", "green", "blue", "zebra")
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


def _snapshot(folder, name):
    snapshot = weights_file(folder, name).parent
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    return snapshot


def _save_seeded(state, folder):
    save_file(seeded_weights({key: tuple(value.shape) for key, value in state.items()}), folder / "model.safetensors")


def save_colour_reader(folder):
    """A SigLIP whose weights are set by hand: it matches an image's tint with the colour that a text names."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, SiglipConfig, SiglipImageProcessor, SiglipModel

    text = SMALL_TOWER | {"vocab_size": len(WORDS), "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 0}
    config = SiglipConfig(text_config=text | {"pad_token_id": 0}, vision_config=SMALL_TOWER)
    state = {key: np.zeros(value.shape, np.float32) for key, value in SiglipModel(config).state_dict().items()}
    width = SMALL_TOWER["hidden_size"]
    same, tints = np.eye(width), np.eye(width, 3) - np.pad(np.full((3, 3), 1 / 3), ((0, width - 3), (0, 0)))
    for key in state:
        state[key] += "norm" in key and key.endswith("weight")
    # Attention without queries takes the mean of the tokens.
    patches = state["vision_model.embeddings.patch_embedding.weight"]
    patches += tints[..., None, None] / 256 + seeded_weights({"noise": patches.shape})["noise"] / 100
    state["vision_model.head.attention.in_proj_weight"][2 * width :] = same
    state["text_model.embeddings.token_embedding.weight"][1:5] = [*tints.T, same[8] - same[9]]
    for key in ("v_proj", "out_proj"):
        state[f"text_model.encoder.layers.0.self_attn.{key}.weight"] += same
    for key in ("vision_model.head.attention.out_proj.weight", "text_model.head.weight"):
        state[key] += same
    state["text_model.head.bias"][12] = 35  # real texts have a cosine of about 0.1 with their images
    config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    SiglipImageProcessor().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", unk_token="?").save_pretrained(folder)


def small_hub(folder):
    """Fills `folder`, and gives the environment in which a run uses it."""
    import timm

    for name, small in STAND_INS.items():
        state = timm.create_model(small, num_classes=timm.get_pretrained_cfg(name).num_classes).state_dict()
        _save_seeded(state, _snapshot(folder, name))
    save_colour_reader(_snapshot(folder, SECOND_TEACHER))
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"HF_HUB_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
