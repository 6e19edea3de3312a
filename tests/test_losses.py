"""Each loss against values from public implementations, and against what its formula implies."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from kdpipe.labels.single import KIND
from kdpipe.methods.adversarial import judgement
from kdpipe.methods.attention import attention_loss
from kdpipe.methods.dist import correlation_losses
from kdpipe.methods.dkd import decoupled_losses
from kdpipe.methods.features import without_outliers
from kdpipe.methods.fsp import fsp_loss, fsp_matrix
from kdpipe.methods.generative import imbalance, statistics_gaps
from kdpipe.methods.hint import hint_loss
from kdpipe.methods.kd import standardised
from kdpipe.methods.logits import logit_loss
from kdpipe.methods.mutual import mimicry_loss
from kdpipe.methods.noisy import perturbed
from kdpipe.methods.nst import selectivity_loss
from kdpipe.methods.review import level_loss

GIVEN = json.loads(Path(__file__).with_name("reference_inputs.json").read_bytes())
Y = torch.tensor(GIVEN.pop("labels"))
GIVEN = {name: torch.tensor(values, dtype=float) for name, values in GIVEN.items()}
S, T, MAP, WIDE = (GIVEN[name] for name in ("student_logits", "teacher_logits", "student_first", "teacher_wide"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gradient(loss):
    student = S.clone().requires_grad_()
    return torch.autograd.grad(loss(student), student)[0]


def test_the_reference_values():
    target, others = decoupled_losses(S, T, Y, 4)
    found = [
        KIND.soft_target_losses(S, T, 4).mean(),
        logit_loss(S, T),
        (target + 8 * others).mean(),
        16 * sum(correlation_losses(S, T, 4)),
        KIND.soft_target_losses(standardised(S), standardised(T), 2).mean(),
        attention_loss(MAP, WIDE),
        selectivity_loss(MAP, WIDE, "polynomial"),
        fsp_loss(*([GIVEN[f"{role}_{end}"] for end in ("first", "last")] for role in ("student", "teacher"))),
    ]
    expected = [8.1464385156, 57.78475, 62.0720569756, 37.8903215824, 0.964334254, 0.1498334727, 0.5318995952]
    assert [value.item() for value in found] == pytest.approx([*expected, 8.5690383344], rel=1e-6)


def test_soft_targets_gradient_and_limit():
    expected = 4 * ((S / 4).softmax(1) - (T / 4).softmax(1)) / len(S)
    assert torch.allclose(gradient(lambda s: KIND.soft_target_losses(s, T, 4).mean()), expected)
    centred = (S - T) - (S - T).mean(1, keepdim=True)
    assert torch.allclose(KIND.soft_target_losses(S, T, 1e4), centred.square().sum(1) / 10, rtol=1e-3)


def test_logit_regression_sees_a_shift_that_soft_targets_ignore():
    assert torch.allclose(gradient(lambda s: logit_loss(s, T)), (S - T) / len(S))
    assert logit_loss(T + 3, T).item() == pytest.approx(5 * 9 / 2)
    assert KIND.soft_target_losses(T + 3, T, 4).abs().max() < 1e-12


def test_noise_is_multiplicative_and_chosen_by_image():
    assert torch.equal(perturbed(T, 0, 0.5), T) and torch.equal(perturbed(T, 0.5, 0), T)
    many = T.repeat(20_000, 1)
    noisy = perturbed(many, 0.3, 0.8)
    expected = logit_loss(S, T) + 0.3 * 0.8**2 * T.square().sum(1).mean() / 2
    assert logit_loss(S.repeat(20_000, 1), noisy).item() == pytest.approx(expected.item(), rel=0.01)
    assert set((noisy != many).sum(1).tolist()) == {0, 5}


def test_an_undecided_discriminator():
    origins, classes = judgement(lambda logits: torch.zeros(len(logits), 7), S, T, Y)
    assert (origins.item(), classes.item()) == pytest.approx((-2 * math.log(2), -2 * math.log(5)))


def test_attention_ignores_the_order_and_scale_of_channels():
    assert torch.allclose(attention_loss(-3 * MAP[:, [2, 0, 1]], WIDE.flip(1) / 7), attention_loss(MAP, WIDE))
    assert attention_loss(0 * MAP, WIDE).isfinite()


@pytest.mark.parametrize("side", [2, 5])
@pytest.mark.parametrize("kernel", ["linear", "polynomial", "gaussian"])
def test_selectivity_is_the_mmd_of_unit_channels(kernel, side):
    own, its = torch.randn(1, 3, side, side, dtype=float), torch.randn(1, 6, side, side, dtype=float)
    f, g = (nn.functional.normalize(m[0].flatten(1)) for m in (own, its))
    variance = torch.cdist(f, g).square().mean()
    k = {
        "linear": lambda a, b: a @ b.T,
        "polynomial": lambda a, b: (a @ b.T) ** 2,
        "gaussian": lambda a, b: (-torch.cdist(a, b).square() / (2 * variance)).exp(),
    }[kernel]
    found = selectivity_loss(own.flip(1), its, kernel)
    assert torch.allclose(found, k(f, f).mean() + k(g, g).mean() - 2 * k(f, g).mean())
    assert kernel != "polynomial" or torch.allclose(found, (f.T @ f / 3 - g.T @ g / 6).square().sum())


def test_fsp_of_constant_maps_and_of_unequal_sizes():
    a, b = torch.tensor([2.0, -1]), torch.tensor([3.0, 5, 7])
    for side in (1, 6):
        maps = [values.view(1, -1, 1, 1).expand(-1, -1, side, side) for values in (a, b)]
        assert torch.allclose(fsp_matrix(*maps)[0], a.outer(b))
    first, last = torch.zeros(1, 1, 4, 4), torch.full((1, 2, 2, 2), 3.0)
    first[..., ::2, ::2] = 2
    assert fsp_matrix(first, last).tolist() == [[[6.0, 6.0]]]


def test_only_an_outlying_map_is_scaled_down():
    sizes = torch.tensor([0.0, 1, 1, 1.9, 500]).view(5, 1, 1, 1)
    assert without_outliers(sizes.expand(5, 3, 2, 2))[:, 0, 0, 0].tolist() == pytest.approx([0, 1, 1, 1.9, 3])
    assert not without_outliers(torch.zeros(2, 3, 2, 2)).any()


def test_a_hint_is_half_the_squared_distance():
    assert hint_loss(torch.zeros(2, 3, 4, 4), torch.full((2, 3, 2, 2), 2.0)).item() == 24


def test_a_peer_teaches_without_learning():
    own, other = S.clone().requires_grad_(), T.clone().requires_grad_()
    mimicry_loss(own, [other, other]).backward()
    assert other.grad is None and torch.allclose(own.grad, (S.softmax(1) - T.softmax(1)) / len(S))
    assert mimicry_loss(S, [S, S]).item() == 0


def test_decoupling_splits_the_ordinary_kl():
    target, others = decoupled_losses(S, T, Y, 4)
    rest = 1 - (T / 4).softmax(1)[torch.arange(4), Y]
    assert torch.allclose(target + rest * others, KIND.soft_target_losses(S, T, 4))
    assert all(part.isfinite().all() for part in decoupled_losses(1e3 * S[:, :2], 1e3 * T[:, :2], Y % 2, 1))


def test_correlation_losses_lie_between_0_and_2():
    assert all(0 < loss < 2 for loss in (*correlation_losses(S, T, 4), *correlation_losses(-T, T, 4)))
    assert max(correlation_losses(T, T, 4)) < 1e-5


def test_standardising_removes_scale_and_shift():
    assert torch.allclose(standardised(3 * S + 2), standardised(S))


@pytest.mark.parametrize("side", [1, 3, 8])
def test_a_constant_gap_costs_its_square_at_every_review_level(side):
    target = torch.randn(2, 3, side, side)
    assert level_loss(target + 1.5, target).item() == pytest.approx(2.25)


def test_the_balance_loss_runs_from_uniform_to_collapse():
    assert imbalance(torch.full((10,), 0.1)).item() == pytest.approx(-1)
    assert imbalance(torch.eye(10)[0]).item() == pytest.approx(0)


@pytest.mark.parametrize(("kind", "sides"), [(nn.BatchNorm2d, (5, 5)), (nn.BatchNorm1d, ())])
def test_the_statistics_gap_and_its_gradient(kind, sides):
    norm, x = kind(3, eps=1e-12).eval(), (2 * torch.randn(4, 3, *sides) + 1).requires_grad_()
    variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)
    expected = 100 * (mean.square().mean().sqrt() + variance.sqrt().log().square().mean().sqrt())
    with statistics_gaps(norm) as gaps:
        norm(x)
        torch.testing.assert_close(*((value, *torch.autograd.grad(value, x)) for value in (gaps[0], expected)))
        assert not norm.running_mean.any()
        norm.running_mean, norm.running_var = mean.detach(), variance.detach()
        norm(x)
    assert gaps[1] < 1e-3


def test_the_statistics_gap_ignores_a_layers_scale_and_width():
    x = 2 * torch.randn(8, 3) + 1
    usual, other = nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(6).eval()
    other.running_var *= 30**2
    with statistics_gaps(nn.ModuleList([usual, other])) as gaps:
        usual(x)
        other(30 * x.repeat(1, 2))
    assert gaps[0].item() == pytest.approx(gaps[1].item(), rel=1e-3)
