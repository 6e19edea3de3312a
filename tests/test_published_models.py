"""The real default models. test_one_line.py runs the same recipe on small ones, without the network."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import facts_of, save
from PIL import Image

import kdpipe

pytestmark = pytest.mark.skipif(
    not os.environ.get("KDPIPE_PUBLISHED_MODELS"), reason="set KDPIPE_PUBLISHED_MODELS to download 1 GB"
)
SAMPLE = Path(kdpipe.__file__).parent / "sample/fashion-mnist/clothes.npz"


def test_the_real_default_models_learn_ten_kinds_of_clothes_from_few_images(session, tmp_path):
    with np.load(SAMPLE) as sample:
        few = {name: sample[name][: 300 if "train" in name else 150] for name in sample}
    np.savez(tmp_path / "clothes.npz", **few)
    (tmp_path / "spec.json").write_text(json.dumps({"data": {"path": "clothes.npz"}}))
    shorter = {"effort": "fast", "distill.epochs": 5, "distill.views": 2, "baseline": False, "export.int8": False}
    result = session.run(tmp_path / "spec.json", overrides=shorter | {"data.augment": True})
    assert result.status == "ok", result.error
    assert result.accuracy["teacher"] > 0.7 and result.accuracy["onnx"] > 0.4, "chance is 0.1"


def test_the_real_siglip_sorts_clothes_by_their_names(session, tmp_path):
    with np.load(SAMPLE) as sample:
        images, labels = sample["x_train"], sample["y_train"]
    one, other = (images[labels == label] for label in np.unique(labels) if str(label).lower() in ("trouser", "bag"))
    for number, pixels in enumerate([*one[:24], *other[:24]]):
        save(Image.fromarray(pixels), tmp_path / f"heap/{number}.png")
    spec = {"data": {"unlabeled": "heap", "classes": ["trousers", "a handbag", "a giraffe"]}, "effort": "fast"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    result = session.run(tmp_path / "spec.json", until="guesses")
    assert result.status == "ok", result.error
    found = facts_of(tmp_path, result, "guesses")
    assert min(found["counts"][:2]) > 12 and found["counts"][2] == 0 and "giraffe" in found["notes"][0]
