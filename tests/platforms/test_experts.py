"""Grouped routing, and the activations and biases of experts, against float64 arithmetic."""

import pytest
import torch
import torch.nn.functional as F

from polystage.platforms.reference.activation import GELU_TANH, Activation
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.reference.rowwise import Scoring
from tests.support.engines import BACK_ENDS, CPU, kernels_of

CLAMPED = Activation(1.702, limit=1.5, shift=1.0)
EXACT = {
    GELU_TANH: lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    CLAMPED: lambda gate, up: (up.clamp(-1.5, 1.5) + 1) * F.silu(1.702 * gate.clamp(max=1.5)) / 1.702,
}


@pytest.fixture(params=BACK_ENDS)
def kernels(request):
    torch.manual_seed(0)
    return kernels_of(request.param)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (4, 2), (12, 3)])
def test_sigmoid_routing_chooses_within_the_best_groups(kernels, groups, top_groups, normalize):
    # Every merit is negative, so a group that is struck out must rank below zero.
    logits, bias, size = torch.randn(30, 24), torch.randn(24) / 3 - 3, 24 // groups
    ids, weights = kernels.route(logits, 5, normalize, bias, Scoring(True, groups, top_groups, 2.5))
    for scores, chosen, shares in zip(logits.double().sigmoid(), ids.tolist(), weights, strict=True):
        merits = (scores + bias).tolist()
        ranked = sorted(range(groups), key=lambda group: sum(sorted(merits[group * size :][:size])[-2:]))
        allowed = [expert for expert in range(24) if expert // size in ranked[-top_groups:]]
        assert sorted(chosen) == sorted(sorted(allowed, key=merits.__getitem__)[-5:])
        torch.testing.assert_close(shares, (2.5 * scores[chosen] / (scores[chosen].sum() if normalize else 1)).float())


def test_routing_gives_valid_ids_for_any_logits(kernels):
    logits = torch.tensor([-1e4, 1e4, torch.nan])[:, None].repeat(1, 8)
    ids, weights = kernels.route(logits, 2, True, torch.zeros(8), Scoring(True, 2, 1))
    assert ids.min() >= 0 and ids.max() < 8 and weights[:2].tolist() == [[0, 0], [0.5, 0.5]]


def filled(kernels, weights, **settings):
    groups, rows, columns = weights.shape
    made = kernels.matrix(spec := MatrixSpec(rows, columns, torch.bfloat16, groups, **settings), torch.float32, CPU)
    for group in range(groups):
        for row in range(0, rows, spec.outputs):
            made.write(group, row, weights[group, row : row + spec.outputs])
    return made


@pytest.mark.parametrize("activation", EXACT, ids=["gelu", "clamped"])
def test_an_activation_survives_extreme_values_and_keeps_nan(kernels, activation):
    x = torch.cartesian_prod(*[torch.tensor([-1e4, -90, -1.7, -0.3, 0, 0.8, 1.7, 90, 1e4])] * 2)
    matrix = filled(kernels, torch.eye(2)[None], gated=True, activation=activation)
    torch.testing.assert_close(matrix(x), EXACT[activation](*x.double().chunk(2, 1)).float(), rtol=1e-5, atol=1e-5)
    for bias in torch.tensor([[torch.nan, 0], [0, torch.nan]]):
        assert matrix(x, bias).isnan().all()


@pytest.mark.parametrize("activation", EXACT, ids=["gelu", "clamped"])
def test_each_expert_adds_its_own_biases(kernels, activation):
    inward, outward = (torch.randn(4, 80, 50) / 5).bfloat16(), (torch.randn(4, 50, 40) / 6).bfloat16()
    up, down = filled(kernels, inward, gated=True, activation=activation), filled(kernels, outward)
    up.bias, down.bias = torch.randn(4, 80), torch.randn(4, 50)
    x, weights, ids = torch.randn(20, 50), torch.rand(20, 2), torch.rand(20, 6).argsort(1)[:, :2] - 1
    exact = torch.zeros(20, 50, dtype=torch.float64)
    for expert in range(4):
        inner = EXACT[activation](*(x.double() @ inward[expert].double().T + up.bias[expert]).chunk(2, 1))
        exact += (weights * (ids == expert)).sum(1, True) * (inner @ outward[expert].double().T + down.bias[expert])
    torch.testing.assert_close(up.experts(down, x, ids, weights), exact.float(), rtol=2e-5, atol=2e-5)
