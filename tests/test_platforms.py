"""What is done for MPS and Windows, as far as a CPU under Linux can show it."""

import copy
import errno
import os
import threading
from pathlib import Path

import pytest
import torch
from helpers import network
from torch import nn
from torch.nn import functional as F

from kdpipe.driver.outputs import Outputs
from kdpipe.errors import KdpipeError
from kdpipe.files import file_digest
from kdpipe.methods.review import level_loss
from kdpipe.pipeline import digests, host
from kdpipe.pipeline.request import Request
from kdpipe.training import mps


def test_batch_norm_never_sees_channels_last_on_mps():
    plain, layouts = network("cifar_resnet8").use_channels_last(), []
    adapted = copy.deepcopy(plain)
    mps.adapt(adapted)
    for module in adapted.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_hook(lambda _, inputs, __: layouts.append(inputs[0].is_contiguous()))
    images = plain.example(4).contiguous(memory_format=torch.channels_last)
    found, expected = (torch.autograd.grad(n(images).square().sum(), list(n.parameters())) for n in (adapted, plain))
    assert layouts and all(layouts)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_uneven_pooling_leaves_mps(monkeypatch):
    class OnMps(torch.Tensor):
        is_mps = True

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def pool_as_mps_does(maps, size, pool=F.adaptive_avg_pool2d):
        assert not (maps.is_mps and any(side % wanted for side, wanted in zip(maps.shape[2:], size, strict=True)))
        return pool(maps, size)

    student, teacher, layer = torch.rand(2, 3, 7, 7), torch.rand(2, 3, 10, 10), nn.AdaptiveAvgPool2d((3, None))
    expected = level_loss(student, teacher), layer(student)
    monkeypatch.setattr(F, "adaptive_avg_pool2d", pool_as_mps_does)
    mps.adapt(layer)
    student, teacher = student.as_subclass(OnMps), teacher.as_subclass(OnMps)
    torch.testing.assert_close((level_loss(student, teacher).cpu(), layer(student)), expected)


def test_without_a_change_time_an_edit_that_restores_the_times_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_HAS_CHANGE_TIME", False)
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(digests, "signature", lambda status: "as before")
    known, path = digests.Digests(tmp_path / "digests.json"), tmp_path / "weights"
    for content in (b"old", b"new"):
        path.write_bytes(content)
        assert known.of(path) == file_digest(path)


def test_a_dead_workers_pipe_may_raise_einval(monkeypatch):
    class Pipe:
        def write(self, *_):
            raise OSError(errno.EINVAL, "Invalid argument")

        close = write

    process = host._start()
    process.kill()
    with process.stdin:
        process.stdin = Pipe()
    monkeypatch.setattr(host, "_start", lambda: process)
    with pytest.raises(KdpipeError, match="was killed"):
        host.Host().run(Request("", "", {}, ("", {}), ("", {}), {}, alone=False), print, threading.Event())


def test_a_file_that_a_spreadsheet_holds_is_named_and_nothing_changes(tmp_path, monkeypatch):
    outputs, names = Outputs(tmp_path), ("bundle/student.onnx", "results.json", "predictions.csv")
    outputs.write(dict.fromkeys(names, b"old"))

    def replace(source, target):
        if target.name == "predictions.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        os.replace(source, target)  # noqa: PTH105

    with monkeypatch.context() as patch, pytest.raises(KdpipeError, match=r"predictions\.csv.* has it open"):
        patch.setattr(Path, "replace", replace)
        outputs.write(dict.fromkeys(names, b"new"))
    assert {(tmp_path / name).read_bytes() for name in names} == {b"old"}
    outputs.write(dict.fromkeys(names, b"new"))
    assert [(tmp_path / name).read_bytes() for name in (*names, "previous/student.onnx")] == [b"new"] * 3 + [b"old"]
