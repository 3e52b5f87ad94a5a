"""Both sets of kernels against float64 arithmetic and transformers, and the CPU's against themselves in any batch."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from polystage.platforms.reference import matrix as reference_matrix
from polystage.platforms.reference import paged_attention as reference_pages
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec
from polystage.platforms.reference.sampling import SamplingMetadata
from tests.support.attention import dirty, exact_attention, forget
from tests.support.engines import BACK_ENDS, CPU, kernels_of

BLOCK = 32


@pytest.fixture(params=BACK_ENDS)
def kernels(request):
    torch.manual_seed(0)
    return kernels_of(request.param)


def filled(kernels, weights, gated=False, step=13):
    groups, rows, columns = weights.shape
    spec = MatrixSpec(rows, columns, weights.dtype, groups, gated)
    made = kernels.matrix(spec, torch.float32, CPU)
    for group in range(groups):
        for half in range(0, rows, spec.outputs):
            for row in range(half, half + spec.outputs, step):
                made.write(group, row, weights[group, row : min(row + step, half + spec.outputs)])
    return made


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("count", "rows", "columns"), [(1, 2, 1), (3, 66, 7), (21, 200, 130), (150, 64, 2100)])
def test_products_and_lookups(kernels, stored, count, rows, columns):
    weights = (torch.randn(1, rows, columns) * columns**-0.5).to(stored)
    x, bias, ids = torch.randn(count, columns), torch.randn(rows), torch.randint(rows, (9,))
    exact = x.double() @ weights[0].double().T
    close(filled(kernels, weights)(x), exact)
    close(filled(kernels, weights)(x, bias), exact + bias)
    close(filled(kernels, weights, gated=True)(x, bias), swiglu(exact + bias))
    assert torch.equal(filled(kernels, weights).lookup(ids), weights[0, ids].float())


def test_the_gate_survives_extreme_values(kernels):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]])
    close(filled(kernels, torch.ones(1, 2, 1), gated=True)(x), F.silu(x.double()) * x)


@pytest.mark.parametrize(("count", "choices"), [(1, range(6)), (40, range(6)), (40, range(2)), (9, range(-3, 9))])
def test_experts(kernels, monkeypatch, count, choices):
    monkeypatch.setattr(reference_matrix, "GATHERED_WEIGHTS", 10_000)
    up, down = (torch.randn(6, 80, 50) / 7).bfloat16(), (torch.randn(6, 50, 40) / 6).bfloat16()
    x, weights = torch.randn(count, 50), torch.rand(count, 2)
    ids = torch.rand(count, len(choices)).argsort(1)[:, :2].contiguous() + choices.start
    exact = torch.zeros(count, 50, dtype=torch.float64)
    for row in range(count):
        for expert, weight in zip(ids[row].tolist(), weights[row], strict=True):
            if 0 <= expert < 6:
                exact[row] += weight * down[expert].double() @ swiglu(up[expert].double() @ x[row].double())
    close(filled(kernels, up, gated=True).experts(filled(kernels, down), x, ids, weights), exact)


def attend_in_steps(kernels, sequences, steps, spec, *scoring):
    """Feed each [positions, heads + 2 * kv_heads, size] sequence as ``steps`` says, into a scrambled, dirty cache."""
    kv_heads, blocks = spec.kv_heads, 10 * len(sequences)
    pages = dirty(kernels.pages(spec, blocks, BLOCK, torch.float32, CPU))
    tables = np.random.default_rng(len(steps)).permutation(blocks).reshape(len(sequences), -1)
    starts, results = np.zeros(len(sequences), np.int64), [[] for _ in sequences]
    for counts in map(np.array, steps):
        active = np.flatnonzero(counts)
        rows = torch.cat([sequences[i][starts[i] : starts[i] + counts[i]] for i in active])
        index = pages.index(
            forget(AttentionMetadata(starts[active], counts[active], tables[active]), pages), BLOCK, CPU
        )
        q, k, v = rows.split([rows.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        for i, part in zip(
            active, pages.attend(q, k, v, index, 0.3, *scoring).split(counts[active].tolist()), strict=True
        ):
            results[i].append(part)
        starts += counts
    return [torch.cat(parts) for parts in results]


@pytest.mark.parametrize(
    ("window", "stored", "softcap", "sunk"),
    [
        (0, "auto", 0, False),
        (1, "auto", 0, False),
        (45, "auto", 0, False),
        (0, "auto", 1.5, False),
        (45, "auto", 0, True),
        (0, "fp8", 0, False),
        (45, "int8", 30, True),
    ],
)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 8), (9, 3, 64), (11, 1, 80)])
def test_attention(kernels, monkeypatch, heads, kv_heads, size, window, stored, softcap, sunk):
    monkeypatch.setattr(reference_pages, "PAIRS_AT_ONCE", 5000)
    monkeypatch.setattr(reference_pages, "ROWS_AT_ONCE", 128)
    spec, sinks = KVCacheSpec(kv_heads, size, window, stored), 4 * torch.randn(heads) if sunk else None
    sequences = [torch.randn(length, heads + 2 * kv_heads, size) for length in (300, 33, 3)]
    steps = [(140, 32, 1), (1, 1, 0), (158, 0, 1), (1, 0, 1)]
    for sequence, result in zip(
        sequences, attend_in_steps(kernels, sequences, steps, spec, softcap, sinks), strict=True
    ):
        close(result, exact_attention(sequence, spec, 0.3, softcap, sinks))


@pytest.mark.parametrize("stored", ["fp8", "int8"])
def test_eight_bits_hold_values_of_any_size_and_keep_a_nan(kernels, stored):
    spec, sequence = KVCacheSpec(1, 128, window=1, dtype=stored), torch.randn(5, 3, 128)
    sequence[:, 2] *= torch.tensor([0, 1e-20, 1, 1e20, 1])[:, None] * torch.logspace(0, -6, 128)
    (result,) = attend_in_steps(kernels, [sequence], [(5,)], spec)
    torch.testing.assert_close(result.double(), exact_attention(sequence, spec, 0.3), rtol=1e-5, atol=0)
    sequence[4, 1, 7] = torch.nan
    assert attend_in_steps(kernels, [sequence], [(5,)], spec)[0][4].isnan().all()
    assert kernels.pages(spec, 2, BLOCK, torch.float32, CPU).nbytes == 2 * BLOCK * 2 * (128 + 4)


def test_a_window_bounds_the_references_work_whatever_the_context():
    def work(context):
        pages = reference_pages.PagedKVCache(KVCacheSpec(1, 8, window=50), 1, BLOCK, torch.float32, CPU)
        layout = AttentionMetadata(np.array([context]), np.array([4]), np.zeros((1, context // BLOCK + 1), np.int64))
        with FlopCounterMode(display=False) as counter:
            pages.attend(*torch.randn(4, 3, 8).split(1, 1), pages.index(layout, BLOCK, CPU), 0.3)
        return counter.get_total_flops()

    assert work(64) == work(64_000) > 0


def test_routing_with_a_bias_chooses_by_it_and_weighs_without_it(kernels):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    ids, weights = kernels.route(logits, 2, True, torch.tensor([0.0, 0.0, 0.0, 0.3]))
    assert ids.tolist() == [[0, 3]]
    close(weights, torch.tensor([[0.5 / 0.55, 0.05 / 0.55]], dtype=torch.float64))


def draws(uniform, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    def full(value, kind=np.float32):
        return np.full(len(uniform), value, kind)

    return SamplingMetadata(
        full(temperature), full(top_k, np.int64), full(top_p), full(min_p), np.asarray(uniform, np.float32)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 5000},
        {"top_p": 0.7},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"temperature": 1.6, "top_k": 40, "top_p": 0.9, "min_p": 0.03},
    ],
    ids=str,
)
def test_sampling_follows_the_distribution_that_transformers_defines(kernels, settings):
    logits = expected = torch.randn(1, 1003) * 2.5
    warpers = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper
    for name, warper in zip(("temperature", "top_k", "top_p", "min_p"), warpers, strict=True):
        expected = warper(settings[name])(None, expected) if name in settings else expected
    expected = expected.softmax(-1)[0]
    # Evenly spaced draws give each token its share of them to within one.
    count = 2000
    tokens = kernels.sample(logits.repeat(count, 1), draws((np.arange(count) + 0.5) / count, **settings))
    assert (tokens.bincount(minlength=1003) - expected * count).abs().max() < 1.01
    assert (expected[tokens] > 0).all()


def test_sampling_at_the_ends_of_the_range_never_gives_a_masked_token(kernels):
    logits = torch.full((3, 70), -torch.inf)
    logits[:, 10:50] = 0.0
    assert kernels.sample(logits, draws([0, 0.5 + 1e-4, 1 - 2**-24])).tolist() == [10, 30, 49]
    assert kernels.sample(logits, draws([0.9] * 3, temperature=0)).tolist() == [10] * 3


@pytest.mark.parametrize(
    ("threads", "stored", "scoring"), [(1, "auto", ()), (3, "auto", ()), (3, "fp8", (5, torch.ones(6)))]
)
def test_a_row_has_the_same_bits_in_any_batch_on_any_number_of_threads(threads, stored, scoring):
    kernels, before = kernels_of("cpu"), torch.get_num_threads()
    up, down = (
        filled(kernels, torch.randn(5, 140, 90).bfloat16(), True),
        filled(kernels, torch.randn(5, 90, 70).bfloat16()),
    )
    x, ids, weights = torch.randn(37, 90), torch.randint(5, (37, 3)), torch.rand(37, 3)
    sequence, other = torch.randn(150, 10, 64), torch.randn(40, 10, 64)
    cache = KVCacheSpec(2, 64, 50, stored), *scoring
    whole = up(x), up.experts(down, x, ids, weights), attend_in_steps(kernels, [sequence], [(150,)], *cache)[0]
    torch.set_num_threads(threads)
    try:
        parts = [slice(0, 1), slice(1, 4), slice(4, 11), slice(11, 37)]
        steps = [(1, 9), (30, 1), (3, 0), (1, 29), (114, 1), (1, 0)]
        assert torch.equal(torch.cat([up(x[part]) for part in parts]), whole[0])
        assert torch.equal(torch.cat([up.experts(down, x[part], ids[part], weights[part]) for part in parts]), whole[1])
        assert torch.equal(attend_in_steps(kernels, [sequence, other], steps, *cache)[0], whole[2])
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the narrower vectors are the native ones here")
def test_the_kernels_also_hold_with_narrower_vectors():
    script = """
import torch
from polystage.platforms.cpu import kernels, simd
from polystage.platforms.selfcheck import EVERY_FORM, CheckConfig, verified_kernels
bench = CheckConfig(torch.device("cpu"), torch.float32, torch.bfloat16, 32, EVERY_FORM)
print(simd.LANES, verified_kernels(kernels.KERNELS, bench)[1])
"""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | target, capture_output=True, text=True)
    assert result.stdout.strip() == "16 []", result.stderr
