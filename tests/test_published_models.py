"""The real default models. test_one_line.py runs the same recipe on small ones, without the network."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import kdpipe


@pytest.mark.skipif(
    not os.environ.get("KDPIPE_PUBLISHED_MODELS"), reason="set KDPIPE_PUBLISHED_MODELS to download 190 MB"
)
def test_the_real_default_models_learn_ten_kinds_of_clothes_from_few_images(session, tmp_path):
    with np.load(Path(kdpipe.__file__).parent / "sample/fashion-mnist/clothes.npz") as sample:
        few = {name: sample[name][: 300 if "train" in name else 150] for name in sample}
    np.savez(tmp_path / "clothes.npz", **few)
    (tmp_path / "spec.json").write_text(json.dumps({"data": {"path": "clothes.npz"}}))
    shorter = {"effort": "fast", "distill.epochs": 5, "distill.views": 2, "baseline": False, "export.int8": False}
    result = session.run(tmp_path / "spec.json", overrides=shorter | {"data.augment": True})
    assert result.status == "ok", result.error
    assert result.accuracy["teacher"] > 0.7 and result.accuracy["onnx"] > 0.4, "chance is 0.1"
