"""Mixtral, GLM-4.5, MiniMax M2, Qwen3-Next and gpt-oss: published layouts, ranks, recovery, cards and real sizes."""

import shutil

import pytest
import torch
import transformers
from safetensors import safe_open

from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from tests.support import fused
from tests.support.engines import BACK_ENDS
from tests.support.families import check_logits, check_on_card, check_ranks, check_recovery, planned_weights
from tests.support.fused import ASCEND, EXPERTS, KUNLUN
from tests.support.plans import plan_on
from tests.support.quantized import SCHEMES, write_twins
from tests.support.tiny import edit_json, edit_tensors

# Each with a tensor whose name or shape is peculiar to the published checkpoints.
PUBLISHED = {
    "mixtral": ("block_sparse_moe.experts.4.w3.weight", [88, 64]),
    "glm4-moe": ("mlp.experts.11.gate_proj.weight", [40, 64]),
    "minimax-m2": ("block_sparse_moe.e_score_correction_bias", [6]),
    "qwen3-next": ("linear_attn.in_proj_qkvz.weight", [176, 64]),
    "gpt-oss": ("mlp.experts.gate_up_proj", [5, 64, 192]),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_tiny_checkpoints_have_the_published_layout(tiny, name):
    tensor, shape = PUBLISHED[name]
    with safe_open(tiny(name) / "model.safetensors", "pt") as file:
        assert file.get_slice(f"model.layers.2.{tensor}").get_shape() == shape


@pytest.mark.parametrize(("ranks", "whole_experts"), [(2, False), (4, True)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_tensor_and_expert_parallel(tiny, name, ranks, whole_experts):
    check_ranks(tiny(name), ranks, whole_experts)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_pipeline_takes_an_answer_over_unchanged(tiny, name):
    check_recovery(tiny(name))


@pytest.fixture(scope="module")
def on():
    with fused.ranks() as rank:
        yield rank


@pytest.mark.drill
@fused.can_simulate
@pytest.mark.parametrize("card", [ASCEND, KUNLUN])
@pytest.mark.parametrize("name", PUBLISHED)
def test_simulated_cards(on, tiny, name, card):
    calls = check_on_card(on(card), tiny(name))
    if card == ASCEND:
        assert calls.keys() >= EXPERTS - {fused.SWIGLU}
        assert ("npu_moe_gating_top_k" in calls) == (name in ("glm4-moe", "minimax-m2"))
    else:
        assert ("moe_sigmoid_group_topk_norm" in calls) == (name in ("glm4-moe", "minimax-m2"))


def test_glm_air_has_no_qk_norm_and_its_drafting_layer_is_passed_over(tiny, editable):
    air = {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "norm_topk_prob": False, "first_k_dense_replace": 2}
    folder = editable("glm4-moe", **air)
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.3.eh_proj.weight": torch.ones(64, 128)}))
    check_logits(folder, "cpu", reference=tiny("glm4-moe", **air))
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.4.eh_proj.weight": torch.ones(64, 128)}))
    with pytest.raises(PolystageError, match=r"unexpected tensor model\.layers\.4\."):
        open_model(str(folder)).main.check()


def test_minimax_s_published_config_gives_only_rotary_dim(tiny, editable):
    folder = editable("minimax-m2")
    edit_json(folder / "config.json", ["rope_parameters", "partial_rotary_factor"], rotary_dim=8, rope_theta=5_000_000)
    check_logits(folder, "cpu", reference=tiny("minimax-m2"))


def test_qwen3_coder_s_published_config_spells_out_what_every_qwen3_does(tiny, editable):
    folder = editable("qwen3-moe")
    edit_json(folder / "config.json", use_qk_norm=True, qkv_bias=False, shared_expert_intermediate_size=0)
    assert open_model(str(folder)).main.spec == open_model(str(tiny("qwen3-moe"))).main.spec
    edit_json(folder / "config.json", use_qk_norm=False)
    with pytest.raises(PolystageError, match="use_qk_norm is false"):
        open_model(str(folder))


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "deepseek-v3.2"])
def test_models_that_overflow_float16_are_not_planned_in_it(tiny, name):
    assert plan_on(tiny(name), "1xascend-910b", dtype="float16").stages[0].dtype == "bfloat16"


def test_gpt_oss_windows_every_other_layer_by_default(tiny, editable):
    folder = editable("gpt-oss")
    edit_json(folder / "config.json", ["layer_types", "attention_bias"])
    check_logits(folder, "cpu", reference=tiny("gpt-oss"))


@pytest.mark.parametrize("name", ["minimax-m2", "qwen3-next"])
def test_the_publishers_fp8(tiny, tmp_path, monkeypatch, name):
    config, encode, _ = SCHEMES["fp8-blocks"]
    monkeypatch.setitem(SCHEMES, "published", (config, encode, r"(_proj|_qkvz|\.w[123])\."))
    quantized, exact = write_twins(tiny(name), tmp_path, "published")
    check_ranks(quantized, 2, back_end="reference", weights="packed", reference=exact)


@pytest.fixture(scope="module")
def mxfp4(tiny, tmp_path_factory):
    """gpt-oss with random codes for experts, and with the weights that transformers decodes from them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, plain = (shutil.copytree(tiny("gpt-oss"), tmp_path_factory.mktemp("mxfp4") / each) for each in "ab")
    generator, decoded = torch.Generator().manual_seed(0), {}

    def pack(tensors):
        for name in [each for each in tensors if ".experts." in each and each.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales)

    edit_tensors(packed, pack)
    edit_tensors(plain, lambda tensors: tensors.update(decoded))
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return packed, plain


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(
    ("weights", "ranks", "whole"), [("packed", 2, False), ("packed", 2, True), ("expanded", 1, False)]
)
def test_gpt_oss_in_mxfp4(mxfp4, back_end, weights, ranks, whole):
    check_ranks(mxfp4[0], ranks, whole, back_end, weights, reference=mxfp4[1])


def test_gpt_oss_has_the_same_logits_with_its_mxfp4_held_in_int8(mxfp4):
    check_ranks(mxfp4[0], 2, back_end="reference", weights="w8a16", reference=mxfp4[1])


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("glm4-moe", {"n_group": 5}),
        ("glm4-moe", {"topk_group": 5}),
        ("glm4-moe", {"topk_group": 1, "n_group": 6}),
        ("glm4-moe", {"scoring_func": "softmax"}),
        ("glm4-moe", {"topk_method": "group_limited_greedy"}),
        ("minimax-m2", {"attn_type_list": [1, 0, 1]}),
        ("minimax-m2", {"qk_norm_type": "per_head"}),
        ("minimax-m2", {"rotary_dim": 34}),
        ("minimax-m2", {"shared_intermediate_size": 8}),
        ("gpt-oss", {"experts_per_token": 3}),
    ],
    ids=str,
)
def test_other_mathematics_is_refused_by_name(editable, name, setting):
    folder = editable(name)
    edit_json(folder / "config.json", **setting)
    with pytest.raises(PolystageError, match=f"{next(iter(setting))} is "):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("name", "fleet", "published"),
    [
        ("gpt-oss-120b", "1xnvidia-h100", 65.2e9),
        ("MiniMax-M2", "4xkunlun-p800", 230e9),
        ("MiniMax-M2", "8xkunlun-p800", 2 * 230e9),  # there is room to expand FP8, for which this card has no kernel
    ],
)
def test_the_published_config_alone_gives_the_published_size(name, fleet, published):
    assert planned_weights(name, fleet) == pytest.approx(published, rel=0.03)


def test_weights_stay_packed_on_request_where_there_is_no_kernel():
    weights = planned_weights("MiniMax-M2", "8xkunlun-p800", quantization="packed", tensor_parallel_size=8)
    assert weights == pytest.approx(230e9, rel=0.03)


@pytest.mark.drill
@pytest.mark.parametrize(
    ("kind", "settings", "fleet"),
    [
        ("mixtral", {}, "2xnvidia-h100"),
        ("glm4_moe", {"head_dim": 128}, "8xascend-910b"),
        ("qwen3_next", {}, "4xascend-910b"),
    ],
)
def test_transformers_default_sizes_are_planned_as_it_counts_them(tmp_path, kind, settings, fleet):
    """They are those of Mixtral 8x7B, GLM-4.5-Air and Qwen3-Next-80B."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {kind}")
    config = transformers.AutoConfig.for_model(kind, **settings)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    plan = plan_on(tmp_path, fleet, enable_expert_parallel=False)  # so one attention group
    assert plan.fits and sum(rank.weights for rank in plan.main.ranks) == pytest.approx(2 * count, rel=0.03)
