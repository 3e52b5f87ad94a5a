"""The Ascend and Kunlun kernels on simulated cards: their values, which operators give them, and their graphs."""

from collections import Counter

import pytest
import torch

from polystage.platforms import registry
from polystage.platforms.kernels import Kernels
from polystage.platforms.selfcheck import EVERY_FORM, PROBES, CheckConfig, Inputs
from tests.support import fused
from tests.support.engines import prompt
from tests.support.families import check_on_card
from tests.support.fused import ASCEND, ATTENTION, EXPERTS, KUNLUN, QUANTISED, SCATTER, STORE, SWIGLU
from tests.support.logits import expected_logits
from tests.support.tiny import write_model

pytestmark = fused.can_simulate


@pytest.fixture(scope="module")
def on():
    with fused.ranks() as rank:
        yield rank


_XPU_ATTENTION = {"reshape_and_cache_flash": 3, "prefill_attention": 2, "speculative_attention": 1}
# A windowed cache first tries each operator once, to see how it counts.
_XPU_WINDOWED = {"reshape_and_cache_flash": 3, "prefill_attention": 3, "speculative_attention": 2}


@pytest.mark.parametrize(
    ("name", "dtype", "size", "block_size", "window", "shared", "calls"),
    [
        (ASCEND, "bfloat16", 128, 128, 0, False, {STORE: 3, ATTENTION: 3}),
        (ASCEND, "float16", 192, 128, 4096, False, {STORE: 3, ATTENTION: 7}),
        (ASCEND, "float16", 128, 128, 0, True, {STORE: 3, ATTENTION: 5}),
        (ASCEND, "float16", 128, 128, 128, False, {STORE: 3, ATTENTION: 3}),
        (ASCEND, "float16", 96, 128, 3, False, {STORE: 3, ATTENTION: 7}),
        (ASCEND, "float16", 64, 128, 0, False, {STORE: 3, ATTENTION: 3}),
        (ASCEND, "bfloat16", 256, 128, 0, True, {STORE: 3, ATTENTION: 6}),
        (ASCEND, "float16", 128, 32, 0, False, {STORE: 1, ATTENTION: 1}),
        (ASCEND, "float16", 40, 128, 0, False, {}),
        (ASCEND, "float32", 128, 128, 0, False, {}),
        (KUNLUN, "bfloat16", 128, 16, 0, False, _XPU_ATTENTION),
        (KUNLUN, "float16", 128, 64, 4096, True, _XPU_WINDOWED),
        (KUNLUN, "float16", 128, 16, 3, False, _XPU_WINDOWED),
        (KUNLUN, "float16", 64, 16, 0, False, _XPU_ATTENTION),
        (KUNLUN, "float16", 80, 16, 0, False, _XPU_ATTENTION),
        (KUNLUN, "bfloat16", 256, 128, 0, False, _XPU_ATTENTION),
        (KUNLUN, "float16", 40, 16, 0, False, {}),
        (KUNLUN, "float16", 128, 32, 0, False, {}),
        (KUNLUN, "float32", 128, 16, 0, False, {}),
    ],
)
def test_attention_is_fused_only_within_its_contract(on, name, dtype, size, block_size, window, shared, calls):
    assert on(name)(f"against_reference(attention, {dtype}, {size}, {block_size}, {window}, {shared})") == calls


@pytest.mark.parametrize(
    ("name", "size", "window", "calls"),
    [
        (ASCEND, 128, 0, {STORE: 3, ATTENTION: 3}),
        (ASCEND, 96, 3, {STORE: 3, ATTENTION: 7}),
        (KUNLUN, 64, 0, _XPU_ATTENTION),
        (KUNLUN, 64, 3, _XPU_WINDOWED),
    ],
)
def test_sinks_are_fused(on, name, size, window, calls):
    assert on(name)(f"against_reference(attention, float16, {size}, 128, {window}, False, 'auto', 0, True)") == calls


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, options) for name in (ASCEND, KUNLUN) for options in ("'auto', 1.5", "'fp8'")),
        (ASCEND, "'int8', 1.5"),
        (KUNLUN, "'int8'"),
    ],
)
def test_caps_and_eight_bit_caches_go_to_the_reference(on, name, options):
    assert on(name)(f"against_reference(attention, float16, 128, 128, 0, False, {options})") == {}


@pytest.mark.parametrize(
    ("name", "dtype", "stored", "columns", "calls"),
    [
        (ASCEND, "float32", "bfloat16", 50, {SWIGLU: 1}),
        (ASCEND, "float16", "QuantSpec('int8', 1, 32, float16)", 90, {QUANTISED: 3, SWIGLU: 1}),
        (ASCEND, "bfloat16", "QuantSpec('int8', 1, 50, float16)", 50, {QUANTISED: 3, SWIGLU: 1}),
        (ASCEND, "float16", "QuantSpec('int4', 1, 32, float16)", 88, {QUANTISED: 3, SWIGLU: 1}),
        (ASCEND, "bfloat16", "QuantSpec('int4', 1, 128, float32)", 256, {QUANTISED: 3, SWIGLU: 1}),
        (ASCEND, "float16", "QuantSpec('int4', 1, 32, float16)", 90, {QUANTISED: 3, SWIGLU: 1}),
        (ASCEND, "float16", "QuantSpec('int8', 1, 16, float16)", 64, {SWIGLU: 1}),
        (ASCEND, "float32", "QuantSpec('int4', 1, 32, float16)", 64, {SWIGLU: 1}),
        (ASCEND, "float16", "QuantSpec('fp8', 1, 32, float32)", 64, {SWIGLU: 1}),
        (ASCEND, "bfloat16", "QuantSpec('mxfp4', 1, 32, torch.uint8)", 64, {SWIGLU: 1}),
        (KUNLUN, "bfloat16", "bfloat16", 50, {"swiglu": 1}),
        (KUNLUN, "float32", "bfloat16", 50, {}),
    ],
)
def test_products(on, name, dtype, stored, columns, calls):
    assert on(name)(f"against_reference(products, {dtype}, {stored}, {columns})") == calls


@pytest.mark.parametrize(
    ("name", "stored", "groups", "ids", "operators"),
    [
        (ASCEND, "float16", 4, [[3, 0], [0, 1], [3, 1]], EXPERTS),
        (ASCEND, "float16", 3, [[-2, 2], [7, 3], [1, -1]], EXPERTS),
        (ASCEND, "float16", 2, [[-2, 2], [7, 3], [4, -1]], EXPERTS),
        (ASCEND, "float16", 1, [[0, 1], [2, 0], [1, 2]], EXPERTS),
        (ASCEND, "QuantSpec('int4', 1, 32, float16)", 3, [[0, 1], [2, 0], [1, 3]], EXPERTS),
        (ASCEND, "QuantSpec('int4', 1, 32, float16)", 1, [[0, 1], [2, 0], [1, 3]], EXPERTS),
        (ASCEND, "QuantSpec('int4', 1, 64, float16)", 3, [[0, 1], [2, 0], [1, 3]], EXPERTS),
        (ASCEND, "QuantSpec('int8', 1, 32, float16)", 3, [[0, 1], [2, 0], [1, 3]], EXPERTS),
        (ASCEND, "QuantSpec('int8', 1, 64, float32)", 3, [[0, 1], [2, 0], [1, 3]], EXPERTS),
        (KUNLUN, "float16", 3, [[0, 1], [2, 0], [1, 3]], {"moe_pre_small", "moe_fc", "swiglu", "moe_post"}),
    ],
)
def test_experts_ignore_other_ranks_ids(on, name, stored, groups, ids, operators):
    assert set(on(name)(f"against_reference(experts, float16, {stored}, {groups}, {ids})")) == operators


@pytest.mark.parametrize(
    ("dtype", "size", "pairs", "interleaved", "calls"),
    [
        ("bfloat16", 64, 32, False, 2),
        ("float32", 64, 8, False, 2),
        ("float16", 64, 9, True, 2),
        ("float16", 896, 448, False, 0),
    ],
)
def test_rotary_with_a_gain(on, dtype, size, pairs, interleaved, calls):
    found = on(ASCEND)(f"against_reference(rotary, {dtype}, {size}, {pairs}, {interleaved})")
    assert Counter(found) == Counter(npu_rotary_mul=calls)


@pytest.mark.parametrize(
    ("name", "wide", "calls"),
    [
        (ASCEND, False, {"npu_add_rms_norm": 1, "npu_rms_norm": 1}),
        (ASCEND, True, {"npu_rms_norm": 2}),
        (KUNLUN, False, {"add_rmsnorm": 1, "rmsnorm": 1}),
        (KUNLUN, True, {"gemma_add_rmsnorm": 1, "gemma_rmsnorm": 1}),
    ],
)
def test_norms_with_narrow_and_wide_weights(on, name, wide, calls):
    assert on(name)(f"against_reference(norms, float16, {wide})") == calls


def test_the_310p_has_the_references():
    assert registry.get_platform("ascend").kernels(registry.catalogue()["ascend-310p"]) == Kernels()


@pytest.mark.parametrize("name", [ASCEND, KUNLUN])
def test_kernels_give_the_references_shapes_on_the_meta_device_without_the_vendor(name):
    card = registry.catalogue()[name]
    fast = registry.get_platform(card.platform).kernels(card)

    def shapes(probe, kernels, device):
        bench = CheckConfig(torch.device(device), torch.float16, torch.float16, card.block_size, EVERY_FORM)
        return [each.shape for each in PROBES[probe](kernels, Inputs(bench))]

    for probe in PROBES:
        if getattr(fast, probe) is not getattr(Kernels(), probe):
            assert shapes(probe, fast, "meta") == shapes(probe, Kernels(), "cpu")


_NPU_SPARSE = {"npu_lightning_indexer": 4, "npu_sparse_flash_attention": 4}
_XPU_SPARSE = {"concat_and_cache_mla": 4, "sparse_prefill_fwd_opt": 3, "fwd_kvcache_mla": 1}
_XPU_INDEXER = {"quant2d": 8, "I8_paged_mqa_logits": 4}


@pytest.mark.parametrize(
    ("name", "dtype", "sizes", "top_k", "calls"),
    [
        (ASCEND, "bfloat16", (3, 512, 64, 128), 0, {STORE: 3, SCATTER: 2, ATTENTION: 4}),
        (ASCEND, "float16", (2, 512, 64, 128), 11, {STORE: 3, SCATTER: 6, **_NPU_SPARSE}),
        (ASCEND, "float16", (2, 512, 64, 64), 11, {STORE: 3, SCATTER: 2, "npu_sparse_flash_attention": 4}),
        (ASCEND, "float16", (2, 256, 64, 128), 11, {}),
        (KUNLUN, "bfloat16", (3, 512, 64, 128), 0, {"concat_and_cache_mla": 4, "paged_attention": 4}),
        (KUNLUN, "float16", (2, 512, 64, 128), 11, _XPU_SPARSE | _XPU_INDEXER),
        (KUNLUN, "float16", (2, 512, 64, 64), 11, _XPU_SPARSE),
        (KUNLUN, "float16", (2, 256, 64, 128), 11, _XPU_INDEXER),
        (KUNLUN, "float32", (2, 512, 64, 128), 0, {}),
    ],
)
def test_latent_attention_is_fused_only_within_its_contract(on, name, dtype, sizes, top_k, calls):
    assert calls == on(name)(f"""
        from tests.support.latents import LatentCacheSpec, Sequences
        node.fused_calls.clear()
        sequences = Sequences({top_k}, LatentCacheSpec{sizes}, block_size=64)
        sequences.check(fast, device, {dtype}, 2e-2 if {dtype} == bfloat16 else 3e-3, fixed=bool(fast.capture))
        node.fused_calls
    """)


_USERS = {
    ASCEND: {
        "matrix": [*sorted(EXPERTS), QUANTISED],
        "pages": [ATTENTION, STORE],
        "latents": [ATTENTION, STORE, SCATTER, *_NPU_SPARSE],
        "per_head": ["npu_transpose_batchmatmul"],
        "rms_norm": ["npu_rms_norm"],
        "add_rms_norm": ["npu_add_rms_norm"],
        "rotate": ["npu_rotary_mul"],
        "route": ["npu_moe_gating_top_k_softmax", "npu_moe_gating_top_k"],
        "delta": ["npu_chunk_gated_delta_rule"],
    },
    KUNLUN: {
        "matrix": ["swiglu", "moe_pre_small", "moe_fc", "moe_post"],
        "pages": list(_XPU_ATTENTION),
        "latents": ["paged_attention", *_XPU_SPARSE, *_XPU_INDEXER],
        "rms_norm": ["rmsnorm"],
        "add_rms_norm": ["add_rmsnorm"],
        "rotate": ["rotary_embedding"],
        "route": ["moe_softmax_topk_norm", "moe_sigmoid_group_topk_norm"],
    },
}
# Those that only other weight formats, activations and sizes of the gated delta rule need.
_FOR_OTHER_FORMS = {
    ASCEND: {"npu_dynamic_quant", "npu_quant_matmul", "npu_format_cast", "npu_clipped_swiglu", "npu_geglu"}
    | {"npu_recurrent_gated_delta_rule"},
    KUNLUN: {"quant2d", "matmul", "moe_fc_v3", "swiglu_bias", "causal_conv1d_fn", "causal_conv1d_update", "l2norm"}
    | {"fused_gdn_gating", "chunk_local_cumsum", "chunk_scaled_dot_kkt_fwd", "solve_tril_ns", "recompute_w_u_fwd"}
    | {"chunk_gated_delta_rule_fwd_h", "chunk_fwd_o", "fused_recurrent_gated_delta_rule_fwdv2", "rms_norm_gated"},
}


@pytest.mark.parametrize("name", [ASCEND, KUNLUN])
def test_the_start_up_check_keeps_sound_kernels_and_drops_each_whose_operator_is_missing(on, name):
    notes, called = on(name)("""
        node.fused_calls.clear()
        config = CheckConfig(device, bfloat16, bfloat16, card.block_size, EVERY_FORM)
        verified_kernels(fast, config)[1], node.fused_calls
    """)
    assert not notes and set(called) == _FOR_OTHER_FORMS[name].union(*_USERS[name].values())
    for kernel, operators in _USERS[name].items():
        for operator in operators:
            dropped, (note,) = on(name)(f"""
                from polystage.platforms.kernels import OPTIONAL
                from polystage.platforms.reference.matrix import MatrixVariant
                int8 = QuantSpec("int8", 1, 32, float16)
                forms = frozenset([MatrixVariant(int8, False), MatrixVariant(bfloat16, True), *OPTIONAL])
                with mock.patch.dict(vars(ops)), mock.patch.dict(vars(torch.ops.xspeedgate_ops)):
                    del (ops if "{operator}" in vars(ops) else torch.ops.xspeedgate_ops).{operator}
                    alone = Kernels({kernel}=fast.{kernel})
                    config = CheckConfig(device, bfloat16, bfloat16, card.block_size, forms)
                    kernels, notes = verified_kernels(alone, config)
                kernels.{kernel} is not fast.{kernel}, notes
            """)
            assert dropped and f"fast {kernel} kernel failed" in note and operator in note


def test_the_start_up_check_catches_an_offset_that_is_subtracted(on):
    (note,) = on(ASCEND)(f"""
        def subtracting(*args, antiquant_offset, sound=ops.{QUANTISED}, **kwargs):
            return sound(*args, antiquant_offset=None if antiquant_offset is None else -antiquant_offset, **kwargs)
        with mock.patch.object(ops, "{QUANTISED}", subtracting):
            config = CheckConfig(device, float16, float16, 128, EVERY_FORM)
            _, notes = verified_kernels(Kernels(matrix=fast.matrix), config)
        notes
    """)
    assert "matrix kernel differs" in note


def test_the_start_up_check_catches_an_indexer_that_ignores_its_weights(on):
    (note,) = on(ASCEND)("""
        def unweighted(query, key, weights, sound=ops.npu_lightning_indexer, **kwargs):
            return sound(query, key, torch.ones_like(weights), **kwargs)
        with mock.patch.object(ops, "npu_lightning_indexer", unweighted):
            config = CheckConfig(device, float16, float16, 128, EVERY_FORM)
            _, notes = verified_kernels(Kernels(latents=fast.latents), config)
        notes
    """)
    assert "latents kernel differs" in note


_ENGINE = """
from polystage.engine.request import EngineConfig, Request, WindowPool
from polystage.engine.model_runner import ModelRunner
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Mesh
from tests.support.engines import answers

model, builder = open_model({folder!r}).stages["language"].build(ModelContext(device, {dtype}, fast, {mesh}))
for parameter in builder.parameters:
    parameter.load()
blocks = 1024 // card.block_size
windows = tuple(WindowPool(each.window, blocks) for each in set(builder.states) if each.window)
limits = EngineConfig(256, 4, 96, card.block_size, blocks, steps_in_flight=2, windows=windows)
runner = ModelRunner(model, builder, limits)
notes = runner.record()
node.fused_calls.clear()
"""
_PROMPTS, _COUNT = [prompt(125), prompt(5, 1), prompt(9, 2)], 8


def serve(rank, folder, dtype="float16"):
    """The notes and the operators launched, once the tokens are seen to be transformers' best, but for rounding."""
    start = _ENGINE.format(folder=str(folder), dtype=dtype, mesh="Mesh()")
    requests = f"(Request(str(n), each, {_COUNT}) for n, each in enumerate({_PROMPTS}))"
    tokens, notes, calls = rank(f"{start}answers(TokenEngine(runner, limits), *{requests}), notes, node.fused_calls")
    sequences = [given + made[:-1] for given, made in zip(_PROMPTS, tokens, strict=True)]
    for logits, made in zip(expected_logits(folder, sequences).split(list(map(len, sequences))), tokens, strict=True):
        behind = logits[-_COUNT:].amax(1) - logits[-_COUNT:][range(_COUNT), made]
        assert behind.max() < 0.02
    return notes, calls


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = {"head_dim": 128, "num_hidden_layers": 2}
    changes = {"qwen3": {}, "qwen3-moe": {}, "qwen2": {"sliding_window": 3}}
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    # Rounding could change a narrower choice, and then the tokens.
    indexer = {"index_head_dim": 128, "index_topk": 128, "indexer_types": ["full", "shared"]}
    changes |= {"deepseek-v3": latent, "glm-5": latent | indexer}
    return {name: write_model(tmp_path_factory.mktemp(name), name, **sizes | each) for name, each in changes.items()}


@pytest.mark.parametrize("model", ["qwen3", "qwen3-moe"])
def test_ascend_decodes_from_graphs_as_transformers_does(on, folders, model):
    notes, calls = serve(on(ASCEND), folders[model])
    # Two layers in the two steps that have prompts. Every later one is a replay, which launches nothing.
    assert not notes and calls[ATTENTION] == calls[STORE] == 4
    assert (calls.keys() >= EXPERTS) == (model == "qwen3-moe")


def test_ascend_captures_a_model_with_quantised_experts(on, folders):
    start = _ENGINE.format(folder=str(folders["qwen3-moe"]), dtype="float16", mesh="Mesh(), weights='int8'")
    assert on(ASCEND)(f"{start}notes, builder.weight_format") == [[], "int8"]


def test_graphs_give_windowed_and_full_layers_their_own_lengths(on, folders):
    notes, calls = serve(on(ASCEND), folders["qwen2"])
    assert not notes and calls[ATTENTION] == 4 and calls["npu_rotary_mul"] == 4 * 2


@pytest.mark.parametrize("model", ["qwen2", "deepseek-v3"])
def test_the_oldest_cann_decodes_from_graphs_as_transformers_does(on, folders, model):
    with fused.on_cann(on(ASCEND), (8, 3)) as rank:
        notes, calls = serve(rank, folders[model])
    assert not notes and calls[SCATTER] == 2 * 4 and STORE not in calls


def test_float32_is_not_recorded_and_says_so(on, folders):
    (note,), calls = serve(on(ASCEND), folders["qwen3-moe"], "float32")
    assert "does not take this type" in note and ATTENTION not in calls and calls.keys() >= EXPERTS


@pytest.mark.parametrize("model", ["qwen3", "qwen3-moe"])
def test_kunlun_decodes_as_transformers_does(on, folders, model):
    notes, calls = serve(on(KUNLUN), folders[model])
    experts = {"moe_softmax_topk", "moe_pre_small", "moe_fc", "moe_post"} if model == "qwen3-moe" else set()
    dense = {*_XPU_ATTENTION, "rmsnorm", "add_rmsnorm", "rotary_embedding", "swiglu"}
    assert not notes and set(calls) == dense | experts
    # Two layers, in two steps with prompts and seven replays. A replay launches only attention.
    assert calls["rotary_embedding"] == calls["prefill_attention"] == 4 and calls["speculative_attention"] == 14


@pytest.mark.parametrize(
    ("name", "model", "launched"),
    [
        (ASCEND, "deepseek-v3", {ATTENTION: 4}),
        (ASCEND, "glm-5", {"npu_lightning_indexer": 2, "npu_sparse_flash_attention": 4}),
        (KUNLUN, "deepseek-v3", {"paged_attention": 18}),
        (KUNLUN, "glm-5", {"I8_paged_mqa_logits": 9, "sparse_prefill_fwd_opt": 4, "fwd_kvcache_mla": 14}),
    ],
)
def test_latent_models_decode_as_transformers_does(on, folders, name, model, launched):
    """On Ascend only the two steps with prompts launch anything, since the others are replays."""
    notes, calls = serve(on(name), folders[model])
    assert not notes and calls.items() >= launched.items()


@pytest.mark.parametrize("name", [ASCEND, KUNLUN])
def test_deepseek_v4_runs_with_the_vendors_other_operators(on, tiny, name):
    assert check_on_card(on(name), tiny("deepseek-v4"))


def on_two_ranks(on, name, folder, source):
    """Each rank's value of a snippet, to which ``mesh`` makes them two attention groups."""
    ranks = [on(name), on(name, "1")]
    for number, rank in enumerate(ranks):
        join = "from tests.support.dispatch import Layer, join, on_a_card\n"
        rank.send(f"{join}mesh = join(platform, {str(folder / 'store')!r}, {number}, 2)\n{source}")
    return [rank.receive() for rank in ranks]


@pytest.mark.parametrize("name", [ASCEND, KUNLUN])
@pytest.mark.parametrize(
    ("model", "mesh"), [("qwen3-moe", "Mesh(mesh.experts, experts=mesh.experts)"), ("deepseek-v3", "mesh")]
)
def test_two_ranks_replay_their_collectives(on, folders, tmp_path, name, model, mesh):
    """Recording compares each graph's replay with an eager step."""
    source = _ENGINE.format(folder=str(folders[model]), dtype="float16", mesh=mesh) + "notes"
    assert on_two_ranks(on, name, tmp_path, source) == [[], []]


@pytest.mark.parametrize(("name", "reads"), [(ASCEND, [0, 0]), (KUNLUN, [0, 2])])
def test_two_attention_groups_share_experts(on, tmp_path, name, reads):
    """Only all-to-all reads from the card, and the 910B has none."""
    steps = "[on_a_card(Layer(dtype=float16), fast, mesh, node, device, [1, rows]) for rows in (256, 257)]"
    for small, large in on_two_ranks(on, name, tmp_path, steps):
        assert small[0] < 4e-3 and large[0] < 4e-3 and [small[1], large[1]] == reads
