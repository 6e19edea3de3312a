import copy

import pytest
import torch
from helpers import bare_job
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kdpipe.facts.models import Blueprint
from kdpipe.models import layers
from kdpipe.models.build import build
from kdpipe.training.depthwise import DepthwiseConv
from kdpipe.training.machine import Machine
from kdpipe.training.optimizer import Muon


@given(st.sampled_from([(3, 2), (5, 1), (5, 2), (7, 1)]), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_the_faster_depthwise_gradients_are_torchs(kind, height, width, bias):
    torch.manual_seed(0)
    plain = nn.Conv2d(4, 4, *kind, padding=kind[0] // 2, groups=4, bias=bias)
    fast = Machine(torch.device("cpu"), False).place(copy.deepcopy(plain))
    x = torch.randn(2, 4, height, width, requires_grad=True)
    assert isinstance(fast, DepthwiseConv)
    expected, found = (torch.autograd.grad(conv(x).square().sum(), [x, *conv.parameters()]) for conv in (plain, fast))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (512, 256, 1, 1)])
def test_muons_steps_are_about_the_size_of_adams_whatever_the_gradients(shape):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(shape))
    weight.grad = 1000 * torch.randn(shape)
    Muon({"params": [weight], "lr": 1.0, "weight_decay": 0.0}, torch.float32).step()
    assert 0.14 < weight.square().mean().sqrt() < 0.24
    assert (weight * weight.grad).sum() < 0


@pytest.mark.parametrize(
    ("model", "ends"),
    [
        ("cifar_resnet20", ["relu", "layer1", "layer2", "layer3"]),
        ("timm:resnet26", ["act1", "layer1", "layer2", "layer3", "layer4"]),
        ("timm:mobilenetv4_conv_small", ["bn1", "blocks.0", "blocks.1", "blocks.2", "blocks"]),
    ],
)
def test_stages_end_where_the_resolution_changes(tmp_path, model, ends):
    network = build(Blueprint(model, 3, 3, [64, 64], [0.5], [0.5]), bare_job(tmp_path))
    assert [layer.name for layer in layers.stage_ends(network)] == ends
