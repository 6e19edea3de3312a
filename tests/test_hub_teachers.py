"""Teachers from Hugging Face, made small and saved as folders or served by a hub on this machine."""

import http.server
import json
import threading

import numpy as np
import pytest
import torch
from helpers import CLASSES, built, command, facts_of, photos, picture, ran, write_spec
from small_hub import SMALL_TOWER
from transformers import AutoModel, BertConfig, BitImageProcessor, Dinov2Config, ViTConfig, ViTForImageClassification

from kdpipe.data.images import Images

NAMES = {0: "red", 1: "crane", 2: "sky, blue", 3: "green", 4: "crane"}
PREPARATION = {"image_mean": [0.1, 0.2, 0.7], "image_std": [0.5, 0.25, 0.125], "size": {"height": 24, "width": 24}}
SMALL = SMALL_TOWER | {"image_size": 24, "patch_size": 8}


def save_model(folder, model):
    model.save_pretrained(folder)
    (processor := BitImageProcessor(**PREPARATION, do_center_crop=False)).save_pretrained(folder)
    return model.eval(), processor


def test_a_classifier_teaches_with_its_own_classes_and_preprocessing(session, tmp_path):
    torch.manual_seed(0)
    model, processor = save_model(tmp_path / "vit", ViTForImageClassification(ViTConfig(**SMALL, id2label=NAMES)))
    photos(tmp_path / "photos", 10)
    spec = write_spec(tmp_path, {"model": "vit", "check": False}, distill={"views": 1})
    result = session.run(spec, until="teacher_test")
    assert "finetune" not in ran(result) and result.recipe["teacher"].startswith("vit, ")
    pixels = list(Images(built(tmp_path, result, "data"), "test").pixels())
    expected = model(**processor(images=pixels, return_tensors="pt")).logits[:, [2, 3, 0]].detach()
    assert np.allclose(np.load(built(tmp_path, result, "teacher_test") / "test-logits.npy"), expected, atol=1e-4)

    alone = session.plan(spec, overrides={"data": {"unlabeled": "photos"}})
    assert facts_of(tmp_path, alone, "data")["classes"] == ["red", "crane (1)", "sky, blue", "green", "crane (4)"]
    save_model(tmp_path / "vit", ViTForImageClassification(ViTConfig(**SMALL, id2label=NAMES)))
    assert "teacher" in ran(session.run(spec, until="teacher"))


@pytest.mark.parametrize(
    "make",
    [lambda: AutoModel.from_config(Dinov2Config(**SMALL)), lambda: ViTForImageClassification(ViTConfig(**SMALL))],
    ids=["backbone", "other classes"],
)
def test_a_model_without_the_classes_gets_a_new_head(session, tmp_path, make):
    torch.manual_seed(0)
    save_model(tmp_path / "model", make()), photos(tmp_path / "photos", 20)
    result = session.run(write_spec(tmp_path, {"model": "hf:model"}), until="targets")
    assert "finetune" in ran(result) and facts_of(tmp_path, result, "targets")["val"]["top1"] > 0.8


def test_text_models_and_remote_code_are_refused(session, tmp_path):
    photos(tmp_path / "photos", 5)
    BertConfig().save_pretrained(tmp_path / "bert")
    assert "cannot teach" in session.run(write_spec(tmp_path, {"model": "bert"})).error
    (tmp_path / "own").mkdir()
    (tmp_path / "own/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    (tmp_path / "own/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = session.run(write_spec(tmp_path, {"model": "own"}))
    assert result.status == "invalid" and "never runs" in result.error and not (tmp_path / "ran").exists()
    assert 'write "hf:google/vit"' in session.run(write_spec(tmp_path, {"model": "google/vit"})).error
    assert "cannot be trained" in session.run(write_spec(tmp_path, student={"model": "hf:google/vit"})).error


class Refusals(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(
    ("name", "offline", "words"),
    [
        ("some/gated", "0", "accept its terms"),
        ("some/typo", "0", "Check the name"),
        ("a/b", "1", "Check the connection"),
    ],
)
def test_a_model_that_cannot_be_had_gets_a_clear_error(tmp_path, name, offline, words):
    for label in CLASSES:
        picture(label, 0).save(tmp_path / f"{label}.png")
    (tmp_path / "spec.json").write_text(json.dumps({"data": {"unlabeled": "."}, "teacher": {"model": f"hf:{name}"}}))
    with http.server.HTTPServer(("127.0.0.1", 0), Refusals) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / ".hub")}
        result = command(
            "run",
            "spec.json",
            cwd=tmp_path,
            env=hub | {"HF_HUB_OFFLINE": offline, "HF_HUB_ETAG_TIMEOUT": "2000000000", "NO_PROXY": "127.0.0.1"},
        )
        server.shutdown()
    assert result.returncode and words in result.stderr
