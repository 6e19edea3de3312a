import pytest
import torch
from helpers import facts, photos, ran, write_spec

import kdpipe


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU")
@pytest.mark.parametrize("views", [2, "live"])
def test_every_stage_runs_on_a_gpu(tmp_path, monkeypatch, views):
    monkeypatch.delenv("KDPIPE_DEVICE")
    photos(tmp_path / "photos", side=96)
    changes = {"finetune": {"epochs": 1}, "init": {"method": "fsp"}, "distill": {"views": views, "features": 1}}
    result = kdpipe.run(write_spec(tmp_path, **changes, student={"model": "cifar_resnet8"}), progress=False)
    assert "distill" in ran(result)
    assert facts(tmp_path, "hardware")["device"] != "cpu"
    assert min(result.accuracy.values()) > 0.8
