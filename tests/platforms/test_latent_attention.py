"""The latent cache's kernels against float64 arithmetic."""

import numpy as np
import pytest
import torch

from polystage.platforms.reference import latent_attention
from polystage.platforms.reference.paged_attention import AttentionMetadata
from tests.support.engines import BACK_ENDS, CPU, kernels_of
from tests.support.latents import SMALL, STEPS, Sequences


@pytest.mark.parametrize("top_k", [0, 11])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_attention(back_end, top_k):
    Sequences(top_k).check(kernels_of(back_end), CPU, torch.float32, 1e-5)


@pytest.mark.parametrize("top_k", [0, 11])
def test_the_reference_a_few_values_at_a_time_and_with_a_fixed_index(monkeypatch, top_k):
    monkeypatch.setattr(latent_attention, "VALUES_AT_ONCE", 3000)
    Sequences(top_k).check(kernels_of("reference"), CPU, torch.float32, 1e-5, fixed=True)


@pytest.mark.parametrize("top_k", [0, 11])
def test_the_cpu_gives_a_row_the_same_bits_in_any_batch(top_k):
    sequences, kernels = Sequences(top_k), kernels_of("cpu")
    alone = [(STEPS.sum(0)[0], 0, 0), *[(0, 1, 0)] * STEPS.sum(0)[1], (0, 0, STEPS.sum(0)[2])]
    assert sequences.run(kernels, CPU, torch.float32).equal(sequences.run(kernels, CPU, torch.float32, np.array(alone)))


def test_the_cpu_keeps_the_first_of_equal_scores():
    cache = kernels_of("cpu").latents(SMALL, 1, 32, torch.float32, CPU)
    index = cache.index(AttentionMetadata(np.array([0]), np.array([7]), np.array([[0]])), 32, CPU)
    keys = torch.tensor([-1.0, 2, -3, 1, 0, 2, -2])[:, None].repeat(1, SMALL.index_size)
    queries, weights = torch.ones(7, 1, SMALL.index_size), torch.ones(7, 1)
    assert cache.select(queries, weights, keys, index, 4)[[2, 6]].tolist() == [[0, 1, 2, -1], [0, 1, 3, 5]]
    assert cache.select(queries, -weights, keys, index, 5)[6].tolist() == [0, 2, 3, 4, 6]


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_each_head_has_its_own_matrix(back_end):
    x, weights = torch.randn(7, 11, 20)[2:].transpose(0, 1), torch.randn(5, 20, 37)
    expected = torch.einsum("rhi,hio->rho", x.double(), weights.double())
    torch.testing.assert_close(kernels_of(back_end).per_head(x, weights), expected.float())
