"""DeepSeek V4. Its logits from transformers' own files are compared in test_decoder.py."""

import re
import shutil

import pytest
import torch

from polystage.engine.request import Request
from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference import compressed_attention
from tests.support.engines import answers, drain, load, load_once, make_engine, prompt, small_windows
from tests.support.families import check_logits, check_ranks, check_recovery
from tests.support.plans import config_only, plan_on
from tests.support.tiny import STRETCHED, edit_json, edit_tensors, greedy, reference

NAME = "deepseek-v4"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.mark.parametrize(("ranks", "whole_experts"), [(2, True), (3, False)])
def test_ranks(tiny, ranks, whole_experts):
    check_ranks(tiny(NAME), ranks, whole_experts)


def test_recovery(tiny):
    check_recovery(tiny(NAME))


def test_a_few_values_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr(compressed_attention, "VALUES_AT_ONCE", 4000)
    check_logits(tiny(NAME), "reference")


def test_a_prefix_that_ends_inside_a_run_serves_another_request(tiny):
    """Each window has a pool of its own, and is given only the blocks that it reaches."""
    engine = make_engine(load_once(tiny(NAME), "cpu"), **small_windows(7, 8, 40, rows=25, spare=4))
    tokens = prompt(90)
    answers(engine, Request("a", tokens[:66] + prompt(9, 1), 1))
    outputs = drain(engine, Request("b", tokens, 8))["b"]
    assert outputs[0].cached == 64
    assert [token for each in outputs for token in each.tokens] == greedy(reference(tiny(NAME)), tokens, 8)


def encode(name, weight):
    """The codes, the exponents of their scales and the values: FP4 for a routed expert, and otherwise FP8."""
    height, width = (1, 32) if ".experts." in name else (128, 128)
    exponents = torch.randint(-1, 2, (-(-len(weight) // height), -(-weight.shape[1] // width))) - 3
    scales = exponents.exp2().repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    if height > 1:
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return codes, exponents, codes.float() * scales
    sizes = ((weight / scales).abs()[..., None] - E2M1).abs().argmin(-1)
    nibbles = (sizes + 8 * (weight < 0)).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8), exponents, E2M1[sizes].copysign(weight) * scales


def test_deepseeks_own_names_spellings_and_formats(tiny, tmp_path):
    published, exact = (shutil.copytree(tiny(NAME), tmp_path / name) for name in ("published", "exact"))
    renames = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}
    values = {}

    def publish(tensors):
        for saved in list(tensors):
            name, tensor = saved, tensors.pop(saved)
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            if re.search(r"\.(w[123]|w[qo]_[ab]|attn\.wkv)\.weight", name):
                tensor, exponents, values[saved] = encode(name, tensor.float())
                tensors[name.replace(".weight", ".scale")] = (exponents + 127).byte().view(torch.float8_e8m0fnu)
            tensors[name] = tensor
        tensors["mtp.0.e_proj.weight"] = torch.ones(4, 4)

    torch.manual_seed(0)
    edit_tensors(published, publish)
    edit_tensors(exact, lambda tensors: tensors.update({name: each.bfloat16() for name, each in values.items()}))
    edit_json(
        published / "config.json",
        ["layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"],
        compress_ratios=[0, 4, 128, 0],
        num_hash_layers=2,
        rope_scaling={"type": "yarn", **STRETCHED},
        expert_dtype="fp4",
        quantization_config={"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    )
    check_ranks(published, 2, back_end="reference", weights="packed", reference=exact)


def test_a_token_routed_to_no_expert_is_refused(editable):
    folder = editable(NAME)
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.ffn.gate.tid2eid"][5].fill_(6))
    with pytest.raises(PolystageError, match="tid2eid holds numbers outside 0 to 5"):
        load(folder, "reference")


@pytest.mark.parametrize(
    ("key", "value", "why"),
    [("o_groups", 4, "must divide the 6 heads"), ("layer_types", ["sliding_attention"], "for each of 3 layers")],
)
def test_refusals(editable, key, value, why):
    folder = editable(NAME)
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(PolystageError, match=f"{key} is .*{why}"):
        open_model(str(folder))


@pytest.mark.drill
def test_flash_fits_four_cards_at_its_published_size(tmp_path):
    """That is 284 billion parameters, of which the routed experts' 277 take 17 bytes for every 32."""
    sizes = {"vocab_size": 129_280, "hidden_size": 4096, "num_hidden_layers": 43, "num_attention_heads": 64}
    sizes |= {"moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 6}
    formats = {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    layers = {"model_type": "deepseek_v4", "dtype": "bfloat16", "compress_ratios": [0, 0, *[4, 128] * 20, 4]}
    plan = plan_on(config_only(tmp_path, sizes | formats | layers), "4xascend-910b")
    weights = sum(rank.weights for rank in plan.stages[0].ranks)
    assert plan.fits and 1 < weights / (277e9 * 17 / 32 + 7e9) < 1.1  # each rank has the indexers and the compressors
