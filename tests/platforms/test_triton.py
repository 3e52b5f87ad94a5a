"""NVIDIA's kernels against the references: on a card if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Request
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.nvidia import latent_attention, launch, matrix, paged_attention
from polystage.platforms.nvidia.kernels import triton_kernels
from polystage.platforms.reference.activation import Activation
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec
from polystage.platforms.reference.quantization import QuantizedRows, QuantSpec
from polystage.platforms.reference.rowwise import Rotation
from polystage.platforms.selfcheck import CheckConfig, verified_kernels
from tests.support import nvidia
from tests.support.attention import dirty, exact_attention, forget
from tests.support.engines import CPU, answers, prompt, small_limits
from tests.support.latents import LatentCacheSpec, Sequences
from tests.support.nvidia import CARDS, FOUND, REFERENCE, TOLERANCE, both, close, kernels_of, matrices
from tests.support.tiny import write_model

ctx, device = nvidia.ctx, nvidia.device  # fixtures
# The interpreter computes on the lanes that a mask leaves out too, and on rows that nothing has written.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("width", [1, 80, 2100])
def test_norms(ctx, width):
    (x, wide), (update, wide_update), (weight, wide_weight) = (
        both(ctx, 3, 4, width),
        *(both(ctx, *shape) for shape in ((3, width), (width,))),
    )
    for mine in (weight, weight.float()):
        close(ctx.kernels.rms_norm(x[:, 1:3], mine, 0.1), REFERENCE.rms_norm(wide[:, 1:3], wide_weight, 0.1))
    expected = REFERENCE.add_rms_norm(wide[:, 2], wide_update, 0.6, wide_weight, 1e-6)
    close(ctx.kernels.add_rms_norm(x[:, 2], update, 0.6, weight, 1e-6), expected)
    close(x, wide)


def test_a_norm_of_values_whose_squares_overflow_float16(ctx):
    (x, wide), (weight, wide_weight) = both(ctx, 2, 64), both(ctx, 64)
    close(ctx.kernels.rms_norm(x * 4096, weight, 1e-6), REFERENCE.rms_norm(wide * 4096, wide_weight, 1e-6))


@pytest.mark.parametrize(("pairs", "interleaved"), [(20, False), (20, True), (3, False), (3, True)])
def test_rotation_turns_only_its_own_channels(ctx, pairs, interleaved):
    (x, wide), angles = both(ctx, 3, 15, 40), torch.randn(3, pairs)
    for kernels, each in ((ctx.kernels, x), (REFERENCE, wide)):
        rotation = Rotation(angles.cos().to(each.device), angles.sin().to(each.device), interleaved)
        kernels.rotate(each[:, :11], each[:, 11:13], rotation)
    close(x, wide)


PACKINGS = [
    QuantSpec("fp8", 16, 128, torch.float32),
    QuantSpec("int8", 1, 32, torch.float16),
    QuantSpec("int8", 1, 301, torch.bfloat16),
    QuantSpec("int4", 1, 24, torch.float16),
    QuantSpec("int4", 1, 7, torch.float32),
    QuantSpec("mxfp4", 1, 32, torch.uint8),
]


@pytest.mark.parametrize("stored", [torch.float16, *PACKINGS], ids=str)
def test_products(ctx, monkeypatch, stored):
    monkeypatch.setattr(matrix, "GATHERED_WEIGHTS", 1)
    (gated, wide_gated), (bias, wide_bias) = matrices(ctx, MatrixSpec(38, 301, stored, gated=True)), both(ctx, 38)
    for count in (1, 19):
        x, wide = both(ctx, count, 301)
        close(gated(x, bias), wide_gated(wide, wide_bias))
    plain, wide_plain = matrices(ctx, MatrixSpec(150, 45, stored))
    for count, rows in ((2, range(21, 60)), (65, range(5, 147))):
        x, wide = both(ctx, count, 45)
        close(plain.only(rows, x), wide_plain.only(rows, wide))


def test_every_fp8_code_has_the_value_that_torch_gives_it(ctx):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)[:, None]
    made = ctx.kernels.matrix(MatrixSpec(254, 1, QuantSpec("fp8", 1, 1, torch.float32)), ctx.dtype, ctx.device)
    made.write(0, 0, QuantizedRows("fp8", 1, codes, torch.ones(254, 1)))
    product = made(torch.ones(1, 1, dtype=ctx.dtype, device=ctx.device))
    assert torch.equal(product.cpu().float().T, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    ("stored", "count", "choices"),
    [
        (torch.float16, 1, range(3)),
        (torch.float16, 70, range(1, 3)),
        (PACKINGS[0], 20, range(2)),
        (PACKINGS[1], 9, range(-2, 6)),
        (PACKINGS[3], 5, range(3)),
    ],
    ids=str,
)
def test_experts(ctx, monkeypatch, stored, count, choices):
    monkeypatch.setattr(matrix, "_SCANNED_AT_ONCE", 32)
    up, wide_up = matrices(ctx, MatrixSpec(48, 40, stored, 3, gated=True, routed=True))
    down, wide_down = matrices(ctx, MatrixSpec(40, 24, stored, 3, routed=True))
    (x, wide), weights = both(ctx, count, 40), torch.rand(count, 2)
    ids = torch.rand(count, len(choices)).argsort(1)[:, :2] + choices.start
    mixed = up.experts(down, x, ids.to(ctx.device), weights.to(ctx.device))
    close(mixed, wide_up.experts(wide_down, wide, ids, weights))


def test_experts_with_biases_and_another_activation(ctx):
    clamped = Activation(1.702, limit=0.5, shift=1.0)
    up, wide_up = matrices(ctx, MatrixSpec(48, 40, torch.float16, 3, gated=True, routed=True, activation=clamped))
    down, wide_down = matrices(ctx, MatrixSpec(40, 24, torch.float16, 3, routed=True))
    (up.bias, wide_up.bias), (down.bias, wide_down.bias) = both(ctx, 3, 48), both(ctx, 3, 40)
    (x, wide), weights, ids = both(ctx, 3, 40), torch.rand(3, 2), torch.tensor([[2, 0], [-1, 1], [1, 3]])
    mixed = up.experts(down, x, ids.to(ctx.device), weights.to(ctx.device))
    close(mixed, wide_up.experts(wide_down, wide, ids, weights))


def caches(ctx, spec, blocks):
    pair = ctx.kernels.pages(spec, blocks, 16, ctx.dtype, ctx.device)
    pair = pair, REFERENCE.pages(spec, blocks, 16, torch.float32, CPU)
    for each in pair:
        dirty(each)
    return pair


def attend(ctx, pair, heads, layout, index=None, softcap=0.0, sinks=None):
    (mine, reference), kv_heads = pair, pair[0].spec.kv_heads
    rows = both(ctx, int(layout.counts.sum()), heads + 2 * kv_heads, mine.spec.head_size)
    given, wide = (each.split([heads, kv_heads, kv_heads], 1) for each in rows)
    expected = reference.attend(*wide, reference.index(layout, 16, CPU), 0.2, softcap, sinks)
    index = index or mine.index(forget(layout, mine), 16, ctx.device)
    close(mine.attend(*given, index, 0.2, softcap, None if sinks is None else sinks.to(ctx.device)), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"), [(2, 2, 8, 0), (3, 1, 24, 45), (19, 1, 20, 1), (1, 1, 300, 0)]
)
def test_attention_in_steps_over_a_scrambled_and_dirty_cache(ctx, monkeypatch, heads, kv_heads, size, window):
    monkeypatch.setattr(paged_attention, "_TILE_ROWS", 32)
    monkeypatch.setattr(paged_attention, "_LEAST_SPLIT", 32)
    pair, tables = (
        caches(ctx, KVCacheSpec(kv_heads, size, window), 18),
        np.random.default_rng(0).permutation(18).reshape(3, 6),
    )
    starts = np.zeros(3, np.int64)
    for counts in map(np.array, [(37, 16, 1), (1, 1, 0), (33, 0, 2), (3, 1, 1)]):
        active = np.flatnonzero(counts)
        attend(ctx, pair, heads, AttentionMetadata(starts[active], counts[active], tables[active]))
        starts += counts


@pytest.mark.parametrize("stored", ["fp8", "int8"])
def test_eight_bit_attention_with_a_cap_and_sinks(ctx, stored):
    spec, (rows, wide), sinks = KVCacheSpec(2, 24, dtype=stored), both(ctx, 20, 8, 24), torch.randn(4)
    mine, layout = caches(ctx, spec, 2)[0], AttentionMetadata(np.array([0]), np.array([20]), np.array([[1, 0]]))
    index = mine.index(layout, 16, ctx.device)
    result = mine.attend(*rows.split([4, 2, 2], 1), index, 0.3, 2.0, sinks.to(ctx.device))
    close(result, exact_attention(wide, spec, 0.3, 2.0, sinks).float())
    rows[0, 4, 3] = torch.nan
    assert mine.attend(*rows.split([4, 2, 2], 1), index, 0.3)[:, :48].isnan().all()


@pytest.mark.parametrize(("window", "softcap", "sinks"), [(0, 0, None), (300, 1.5, torch.tensor([5.0, 0, -9, 8]))])
def test_a_long_context_is_split_with_either_index(ctx, monkeypatch, window, softcap, sinks):
    pair, tables = caches(ctx, KVCacheSpec(1, 32, window), 88), np.random.default_rng(0).permutation(88).reshape(2, 44)
    for mine, reference in ((pair[0].keys, pair[1].keys), (pair[0].values, pair[1].values)):
        for each, values in zip((mine, reference), both(ctx, *mine.shape), strict=True):
            each.copy_(values)
    grids = {}
    monkeypatch.setattr(paged_attention, "launch", lambda *a, **k: (grids.update([a[:2]]), launch.launch(*a, **k)))
    fixed = pair[0].fixed_index(2, 50, 16, ctx.device)
    for starts, index in (([690, 2], None), ([700, 3], fixed), ([15, 16], fixed)):
        layout = AttentionMetadata(np.array(starts), np.array([1, 1]), tables[:, : max(starts) // 16 + 1])
        pair[0].refill(fixed, layout, 16)
        attend(ctx, pair, 4, layout, index, softcap, sinks)
        assert grids.pop("attention.attend")[2] > 1


@pytest.mark.parametrize("top_k", [0, 17])
def test_latent_attention_whole_and_split(ctx, monkeypatch, top_k):
    """Steps with few rows have their contexts split."""
    for name, value in (("_PROGRAMS", 12), ("_LEAST_SPLIT", 8), ("_SCORED_AT_ONCE", 16)):
        monkeypatch.setattr(latent_attention, name, value)
    sequences = Sequences(top_k, LatentCacheSpec(3, 40, 6, 12), 18, 16, np.array([(20, 1), (1, 1)]))
    kernels = replace(ctx.kernels, latents=latent_attention.TritonLatentCache) if not FOUND else ctx.kernels
    sequences.check(kernels, ctx.device, ctx.dtype, TOLERANCE[ctx.dtype], fixed=True)


@pytest.mark.drill
def test_the_start_up_check_passes_them_and_catches_each_that_fails(ctx, monkeypatch):
    bench = CheckConfig(ctx.device, ctx.dtype, torch.bfloat16, 16)
    assert verified_kernels(ctx.kernels, bench) == (ctx.kernels, [])

    def refuse(name):
        raise RuntimeError("cannot compile for this card")

    monkeypatch.setattr(launch, "program", refuse)
    kernels, notes = verified_kernels(ctx.kernels, bench)
    names = "read", "count", "dispatch", "latents", "delta"  # not compiled, or unused
    kept = {name: getattr(ctx.kernels, name) for name in names}
    assert kernels == replace(REFERENCE, **kept)
    assert len(notes) == 5 and all("cannot compile" in note for note in notes)


@pytest.mark.drill
@pytest.mark.parametrize(("name", "weights"), [("qwen3-moe", "expanded"), ("mistral", "int4"), ("qwen3.5", "expanded")])
def test_a_model_with_recorded_steps_gives_the_references_answers(device, tmp_path, name, weights):
    stage = open_model(str(write_model(tmp_path, name, num_hidden_layers=2 if FOUND else 1))).stages["language"]
    fast, limits, results = kernels_of(CARDS[0]), small_limits(max_num_seqs=4, block_size=16, steps_in_flight=2), []
    for place, kernels in ((device, fast), (CPU, REFERENCE)):
        model, builder = stage.build(ModelContext(place, torch.float32, kernels, weights=weights))
        builder.load()
        runner = ModelRunner(model, builder, limits)
        assert runner.record() == []
        requests = [Request(str(n), prompt(length, n), 40 if FOUND else 3) for n, length in enumerate((15, 2, 4))]
        results.append(answers(TokenEngine(runner, limits), *requests))
    assert results[0] == results[1]


@pytest.mark.skipif(not FOUND, reason="needs an NVIDIA card")
def test_the_card_is_usable_after_a_capture_fails(device):
    x, stream = torch.ones(4, device=device), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        triton_kernels(CARDS[0]).capture(lambda: x.sum().item())
    assert torch.cuda.current_stream() == stream and (x + x).sum().item() == 8
