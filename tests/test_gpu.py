import pytest
import torch
from helpers import facts, photos, ran, stage_folder, write_spec

import kdpipe
from kdpipe.specs.methods import METHODS

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU"
)
RESNET = {"student": {"model": "cifar_resnet8"}, "baseline": False}


@pytest.fixture(scope="module")
def on_gpu():
    with pytest.MonkeyPatch.context() as patch, kdpipe.Session(progress=False) as opened:
        patch.delenv("KDPIPE_DEVICE")
        yield opened


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return photos(tmp_path_factory.mktemp("gpu") / "photos", side=96).parent


def log(folder, stage):
    return (folder / ".kdpipe/logs" / f"{stage_folder(folder, stage).name}.log").read_text()


@pytest.mark.parametrize(("views", "layers"), [(2, "all"), ("live", "last")])
def test_every_stage_runs_on_a_gpu(on_gpu, folder, views, layers):
    changes = {"finetune": {"epochs": 1, "layers": layers}, "init": {"method": "fsp"}}
    distill = {"views": views, "features": 1, "epochs": 12, "optimizer": "sgd" if views == 2 else "muon"}
    result = on_gpu.run(write_spec(folder, **changes, distill=distill, student=RESNET["student"]))
    assert "distill" in ran(result)
    assert facts(folder, "hardware")["device"] != "cpu"
    assert min(result.accuracy.values()) > 0.8


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_on_a_gpu_without_waiting_for_it(on_gpu, folder, method):
    spec, teacher = {"distill": {"method": method, "epochs": 12, "views": None}}, None
    if METHODS[method].needs == "no data":
        ran(on_gpu.run(write_spec(folder), until="teacher"))
        trained = next(
            p for p in folder.glob(".kdpipe/stages/teacher-*") if "history" in (p / "facts.json").read_text()
        )
        teacher, spec["distill"]["epochs"] = (
            {"model": "cifar_resnet8", "weights": str(trained / "model.safetensors")},
            3,
        )
    result = on_gpu.run(write_spec(folder, teacher, **spec, **RESNET))
    assert "distill" in ran(result)
    assert "no CUDA graph" not in log(folder, "distill")
    assert result.accuracy["onnx"] > 0.6
