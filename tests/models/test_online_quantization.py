"""Conversion to int8 and int4 at load, and the kernels that run the result."""

import dataclasses
import threading

import pytest
import torch

from polystage.models.checkpoint.online_quantization import quantize
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.matrix import Matrix, MatrixSpec
from polystage.platforms.reference.quantization import QuantizedRows, QuantSpec
from polystage.platforms.selfcheck import CheckConfig, verified_kernels
from tests.support.engines import BACK_ENDS, CPU, kernels_of
from tests.support.logits import expected_logits
from tests.support.thread_ranks import PROMPTS, assert_near, load_ranks, logits_of, profile_ranks

PACKINGS = [
    QuantSpec("fp8", 32, 48, torch.float32),
    QuantSpec("fp8", 1, 133, torch.float32),
    QuantSpec("int8", 1, 32, torch.float16),
    QuantSpec("int4", 1, 5, torch.float16),
]


def error(rounded, weights):
    return float((rounded.view_as(weights) - weights).square().mean() / weights.square().mean())


@pytest.mark.parametrize("size", [1e-4, 0.02, 50])
def test_errors_are_below_those_of_the_simple_schemes(size):
    torch.manual_seed(0)
    weights = torch.distributions.StudentT(5).sample((512, 512)) * size
    groups = weights.view(-1, 32)
    step = groups.abs().amax(1, keepdim=True) / 127
    q8_0 = (groups / step).round() * step.half()
    assert error(quantize("int8", weights).decode(), weights) < 1.002 * error(q8_0, weights)
    low = groups.amin(1, keepdim=True)
    step = (groups.amax(1, keepdim=True) - low) / 15
    q4_1 = ((groups - low) / step).round() * step + low
    assert error(quantize("int4", weights).decode(), weights) < 0.93 * error(q4_1, weights)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_groups_with_no_spread_or_of_one_sign(name):
    weights = torch.stack(
        [torch.zeros(64), torch.full((64,), 3.0), torch.full((64,), -3.0), torch.linspace(2.8, 3, 64)]
    )
    decoded = quantize(name, weights).decode()
    assert not decoded[0].any()
    torch.testing.assert_close(decoded, weights, rtol=0.04, atol=0)


def filled(back_end, packing, groups, rows, columns, gated=False):
    """A matrix of random codes, and its values worked out from the definition of each format."""
    made = kernels_of(back_end).matrix(MatrixSpec(rows, columns, packing, groups, gated), torch.float32, CPU)
    codes = torch.randint(16 if packing.format == "int4" else 256, (groups, rows, columns), dtype=torch.uint8)
    codes[codes % 128 == 127] = 0  # NaN in e4m3
    shape, across = (groups, rows, -(-columns // packing.width)), torch.arange(columns) // packing.width
    scales = (torch.randn(shape) / 500).to(packing.scales)[:, torch.arange(rows) // packing.height]
    zeros = torch.randint(256, shape, dtype=torch.uint8) if packing.format == "int4" else None
    for group in range(groups):
        whole = QuantizedRows(
            packing.format, packing.width, codes[group], scales[group], None if zeros is None else zeros[group]
        )
        for half in range(0, rows, made.spec.outputs):
            for row in range(half, half + made.spec.outputs, 13):
                made.write(group, row, whole[row : min(row + 13, half + made.spec.outputs)])
    if zeros is None:
        values = codes.view(torch.float8_e4m3fn if packing.format == "fp8" else torch.int8).double()
    else:
        values = codes - zeros[..., across].double() / 16
    return made, values * scales[..., across].double()


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_products_and_lookups(back_end, packing):
    torch.manual_seed(0)
    made, (values,) = filled(back_end, packing, 1, 75, 133)
    assert torch.equal(made.lookup(torch.arange(75)), values.float())
    for count in (1, 2, 3, 21):
        x, bias = torch.randn(count, 133), torch.randn(75)
        assert_near(made(x, bias).double(), x.double() @ values.T + bias, 2e-6)


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_a_row_has_the_same_bits_in_any_batch(packing):
    torch.manual_seed(0)
    (up, _), (down, _) = filled("cpu", packing, 5, 192, 133, gated=True), filled("cpu", packing, 5, 133, 96)
    x, ids, weights = torch.randn(37, 133), torch.randint(5, (37, 3)), torch.rand(37, 3)
    parts = [slice(0, 1), slice(1, 3), slice(3, 6), slice(6, 13), slice(13, 37)]
    assert torch.equal(torch.cat([up(x[part]) for part in parts]), up(x))
    apart = [up.experts(down, x[part], ids[part], weights[part]) for part in parts]
    assert torch.equal(torch.cat(apart), up.experts(down, x, ids, weights))


@pytest.mark.parametrize(("weights", "tolerance"), [("int8", 0.04), ("int4", 0.5)])
def test_a_converted_model_is_the_same_on_any_kernels_and_any_split(tiny, weights, tolerance):
    folder = tiny("mistral", head_dim=20, num_attention_heads=6, num_key_value_heads=3)  # ranks cut through groups
    whole, exact = logits_of(load_ranks(folder, "cpu", weights)), expected_logits(folder, PROMPTS)
    assert 1e-3 < (whole - exact).norm() / exact.norm() < tolerance
    for back_end in BACK_ENDS:
        assert_near(logits_of(load_ranks(folder, back_end, weights, ranks=3)), whole)


def test_int4_spares_the_vocabulary_and_the_routers(tiny):
    model, builder = profile_ranks(tiny("qwen3-moe"), "int4")
    router, experts = model.layers[0].mlp.gate, model.layers[0].mlp.experts
    held = [model.embed_tokens.weight, model.lm_head.weight, router, experts.down_proj]
    assert [each.format for each in held] == ["int8", "int8", "bfloat16", "int4"]
    assert experts.gate_up_proj.nbytes == 7 * 80 * 64 * 4.75 / 8
    assert builder.weight_format == "int4"


def test_the_self_check_tries_the_formats_that_will_run(tiny):
    fast = kernels_of("cpu")

    class WrongInt4Experts(fast.matrix):
        def experts(self, *arguments):
            return super().experts(*arguments) * (1.01 if self.format == "int4" else 1)

    def notes(kernels, weights):
        forms = profile_ranks(tiny("qwen3-moe"), weights, "cpu")[1].forms
        return verified_kernels(kernels, CheckConfig(CPU, torch.float32, torch.bfloat16, 32, forms))[1]

    faulty = dataclasses.replace(fast, matrix=WrongInt4Experts)
    assert notes(fast, "int4") == notes(faulty, "int8") == []
    assert "matrix kernel differs" in notes(faulty, "int4")[0]


def test_a_card_is_loaded_from_the_calling_thread(tiny):
    threads = set()

    class Watched(Matrix):
        def write(self, *arguments):
            threads.add(threading.current_thread())
            super().write(*arguments)

    ctx = ModelContext(torch.device("meta"), torch.float16, Kernels(matrix=Watched), weights="int8")
    open_model(str(tiny("llama"))).stages["language"].build(ctx)[1].load()
    assert threads == {threading.current_thread()}
