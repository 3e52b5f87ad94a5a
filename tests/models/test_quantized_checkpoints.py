"""Each quantised format against transformers on the values it stands for, and what is refused."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from polystage.models.checkpoint import conversion, tensors
from polystage.models.registry import open_model
from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference import matrix
from tests.support.engines import BACK_ENDS
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.quantized import AWQ, BLOCKS, GPTQ, SCHEMES, SPELLINGS, compressed, fp8, write_twins
from tests.support.thread_ranks import PROMPTS, STEPS, assert_near, load_ranks, logits_of, profile_ranks
from tests.support.tiny import edit_json, edit_tensors

# Three ranks cut the heads at 48 and 96, which is inside groups, and the widths inside blocks.
SIZES = {"vocab_size": 264, "hidden_size": 160, "intermediate_size": 328, "moe_intermediate_size": 200}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 24, "num_experts": 3, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def twins(tiny, tmp_path_factory):
    """A function from a scheme to its checkpoint and the logits that it should give."""

    @functools.cache
    def make(scheme):
        quantized, exact = write_twins(tiny("qwen3-moe", **SIZES), tmp_path_factory.mktemp(scheme), scheme)
        return quantized, expected_logits(exact, PROMPTS)

    return make


@pytest.fixture
def copy_of(twins, tmp_path):
    return lambda scheme: shutil.copytree(twins(scheme)[0], tmp_path / scheme)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("back_end", "weights"), [("cpu", "packed"), ("reference", "packed"), ("cpu", "expanded")])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits(twins, scheme, back_end, weights, ranks):
    folder, expected = twins(scheme)
    assert_near(logits_of(load_ranks(folder, back_end, weights, ranks)), expected)


@pytest.mark.parametrize("scheme", SPELLINGS)
def test_other_writers_configs(twins, scheme):
    folder, expected = twins(scheme)
    assert_near(logits_of(load_ranks(folder, "reference", "packed")), expected)


@pytest.mark.parametrize(
    ("scheme", "name", "settings"),
    [
        ("fp8-blocks", "FineGrainedFP8Config", {}),
        ("gptq", "GPTQConfig", {"bits": 4, "group_size": 64}),
        ("awq", "AwqConfig", {"group_size": 64}),
    ],
)
def test_the_configs_that_transformers_writes(twins, copy_of, scheme, name, settings):
    folder = copy_of(scheme)
    edit_json(folder / "config.json", quantization_config=getattr(transformers, name)(**settings).to_dict())
    assert_near(logits_of(load_ranks(folder, "reference", "packed")), twins(scheme)[1])


@pytest.mark.parametrize(
    ("block", "transposed", "back_end", "whole_experts"),
    [((128, 128), False, "cpu", False), ((128, 128), True, "reference", True), ((None, None), False, "cpu", True)],
)
def test_stacked_fp8_experts(editable, block, transposed, back_end, whole_experts):
    """A block of 128 rows straddles the gate and the up projection."""
    exact, experts, values = editable("qwen3-moe", **SIZES), "model.layers.0.mlp.experts", {}
    folder = shutil.copytree(exact, exact.with_name("stacked"))

    def stack(tensors):
        for name, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            encoded = []
            for expert in range(3):
                keys = [f"{experts}.{expert}.{part}.weight" for part in parts]
                stored, decoded = fp8(torch.cat([tensors.pop(key) for key in keys]).float(), block)
                values.update(zip(keys, map(torch.clone, decoded.chunk(len(keys))), strict=True))
                encoded.append(stored)
            for key in encoded[0]:
                whole = torch.stack([each[key] for each in encoded])
                tensors[f"{experts}.{name}{key.removeprefix('weight')}"] = whole.mT if transposed else whole

    edit_tensors(folder, stack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **(BLOCKS if block[0] else {})})
    edit_tensors(exact, lambda tensors: tensors.update({key: each.float() for key, each in tensors.items()} | values))
    edit_json(exact / "config.json", dtype="float32")
    loaded = load_ranks(folder, back_end, "packed", 3, whole_experts)
    assert loaded[0][0].layers[0].mlp.experts.down_proj.format == "fp8"
    assert_near(logits_of(loaded), expected_logits(exact, PROMPTS))


def test_the_settings_may_be_in_the_text_config(editable):
    folder = editable("idefics")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"quantization_config": AWQ})
    (folder / "model.safetensors").unlink()
    assert open_model(str(folder)).main.packing == "int4"


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("scheme", ["fp8-blocks", "fp8-odd-blocks", "gptq", "awq"])
def test_reading_and_decoding_in_small_pieces(twins, monkeypatch, scheme, back_end):
    monkeypatch.setattr(conversion, "BLOCK_WEIGHTS", 3000)
    monkeypatch.setattr(conversion, "TRANSPOSED_BYTES", 5000)
    monkeypatch.setattr(tensors, "MAPPED_BYTES", 5000)
    monkeypatch.setattr(matrix, "GATHERED_WEIGHTS", 9000)
    folder, expected = twins(scheme)
    assert_near(logits_of(load_ranks(folder, back_end, "packed")), expected)


@pytest.mark.parametrize("scheme", ["fp8-blocks", "awq"])
def test_packed_weights_lose_nothing_in_sixteen_bits(twins, scheme):
    packed, expanded = (
        logits_of(load_ranks(twins(scheme)[0], "reference", weights, dtype=torch.float16))
        for weights in ("packed", "expanded")
    )
    assert_near(packed, expanded, 2e-3)


@pytest.mark.parametrize("scheme", SCHEMES | SPELLINGS)
def test_the_configs_alone_give_the_same_sizes(twins, copy_of, scheme):
    bare = copy_of(scheme)
    (bare / "model.safetensors").unlink()
    assert open_model(str(bare)).stages["language"].packing == ("fp8" if "fp8" in scheme else "int4")
    for weights in ("packed", "int4"):
        planned, actual = (profile_ranks(each, weights, mesh=Mesh(Group(1, 3)))[1] for each in (bare, twins(scheme)[0]))
        assert (planned.nbytes, planned.weight_format) == (actual.nbytes, actual.weight_format)


@pytest.mark.parametrize(
    ("scheme", "weights", "held"),
    [
        ("fp8-blocks", "expanded", "bfloat16"),
        ("fp8-blocks", "packed", "fp8"),
        ("fp8-blocks", "int8", "fp8"),
        ("fp8-blocks", "int4", "int4"),
        ("awq", "int8", "int4"),
        ("gptq-act-order", "packed", "bfloat16"),
    ],
)
def test_the_format_that_is_held(twins, scheme, weights, held):
    assert profile_ranks(twins(scheme)[0], weights)[1].weight_format == held


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("weights", ["packed", "int4"])
def test_a_step_runs_on_the_meta_device(twins, back_end, weights):
    model, builder = profile_ranks(twins("fp8-blocks")[0], weights, back_end)
    rows = model.embed_tokens.embed(torch.zeros(5, dtype=torch.int64, device="meta"))
    for layer in model.layers:
        rows = layer.mlp(rows)
    assert (model.logits(rows).shape, rows.dtype) == ((5, 264), builder.ctx.dtype)


def test_tensors_that_change_nothing_are_accepted(twins, copy_of):
    folder, attention = copy_of("gptq"), "model.layers.0.self_attn"
    spare = {f"{attention}.{name}": torch.tensor(3.0) for name in ("k_scale", "v_scale", "q_proj.input_scale")}
    edit_tensors(folder, lambda tensors: tensors.update(spare | {f"{attention}.o_proj.bias": torch.zeros(160)}))
    assert_near(logits_in_steps(load_ranks(folder, "cpu", "packed")[0], PROMPTS, STEPS), twins("gptq")[1])


def test_tensors_decide_over_the_config(editable):
    folder = editable()
    edit_json(folder / "config.json", quantization_config=AWQ)
    assert open_model(str(folder)).stages["language"].packing is None
    assert profile_ranks(folder, "packed")[1].weight_format == "bfloat16"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"bits": 4}, "quant_method"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "ignore"),
        ({"quantization": "mix_quant", "moe_quant_type": "w4a8"}, "w4a8"),
        (GPTQ | {"bits": 8}, "bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"checkpoint_format": "gemv_fast"}, "gemv_fast"),
        (AWQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (AWQ | {"dynamic": {"lm_head": {"group_size": 32}}}, "dynamic.lm_head.group_size"),
        (GPTQ | {"desc_act": True, "dynamic": {"lm_head": {"desc_act": False}}}, "dynamic.lm_head.desc_act"),
        (GPTQ | {"method": "qqq"}, "qqq"),
        ({"quant_method": "fp8", "format": "float8_e4m3fnuz"}, "fnuz"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "fp6"),
        ({"quant_method": "fp8", "weight_scale_semantics": "log"}, "weight_scale_semantics"),
        (compressed(type="codebook"), "weights.type"),
        (compressed(type="int", num_bits=3), "num_bits"),
        (compressed(num_bits=4, strategy="tensor_group", group_size=16), "tensor_group"),
        (compressed(symmetric=False), "symmetric"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_schemes_are_refused_by_name(editable, config, named):
    folder = editable()
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(PolystageError, match=named):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("scheme", "name", "value", "named"),
    [
        ("fp8-blocks", "weight_scale_inv", None, "lacks the tensor .*o_proj.weight_scale"),
        ("fp8-blocks", "weight_scale_inv", torch.ones(160, 1), "weight_scale_inv has shape"),
        ("fp8-blocks", "weight", torch.ones(160, 144).to(torch.float8_e5m2), "float8_e5m2"),
        ("fp8-blocks", "weight", torch.ones(160, 144), "unexpected tensor .*weight_scale_inv"),
        ("gptq", "bias", torch.ones(160), "unexpected tensor .*o_proj.bias"),
        ("gptq", "g_idx", torch.arange(144).flip(0).int() // 64, "desc_act"),
        ("gptq-act-order", "g_idx", torch.arange(144).int(), "groups that do not exist"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_wrong_tensors_are_refused_by_name(copy_of, scheme, name, value, named):
    folder, key = copy_of(scheme), f"model.layers.0.self_attn.o_proj.{name}"
    edit_tensors(folder, lambda tensors: tensors.pop(key) if value is None else tensors.update({key: value}))
    with pytest.raises(PolystageError, match=named):
        load_ranks(folder, "reference", "packed")


@pytest.mark.parametrize("weights", ["packed", "expanded", "int4"])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("scheme", ["fp8-blocks", "fp8-odd-blocks", "fp8-fish"])  # one for each type in a header
def test_a_nan_code_is_refused_by_name(copy_of, scheme, code, weights):
    folder, key = copy_of(scheme), "model.layers.0.mlp.experts.2.down_proj.weight"
    edit_tensors(folder, lambda tensors: tensors[key].view(torch.uint8)[-1, -1].fill_(code))
    assert load_file(folder / "model.safetensors")[key].view(torch.float8_e4m3fn).float().isnan().sum() == 1
    with pytest.raises(PolystageError, match=f"{key} holds NaN"):
        load_ranks(folder, "reference", weights)


def test_every_other_code_is_read_as_torch_reads_it(copy_of):
    folder, module = copy_of("fp8-tensor"), "model.layers.0.self_attn.o_proj"
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    codes = codes.view(torch.uint8)[~codes.float().isnan()].repeat(91)[: 160 * 144].view(160, 144).view(codes.dtype)
    changes = {f"{module}.weight": codes, f"{module}.weight_scale": torch.tensor(1.0)}
    edit_tensors(folder, lambda tensors: tensors.update(changes))
    assert torch.equal(profile_ranks(folder, "packed")[1].linear(module, 160, 144).read(), codes.float())


@pytest.mark.parametrize(
    ("scheme", "name", "value"),
    [
        ("fp8-blocks", "weight_scale_inv", torch.nan),
        ("fp8-gptqmodel", "weight_scale_inv", 0),
        ("awq", "scales", torch.inf),
    ],
)
def test_a_scale_that_is_not_finite_is_refused_by_name(copy_of, scheme, name, value):
    folder, key = copy_of(scheme), f"model.layers.0.self_attn.o_proj.{name}"
    edit_tensors(folder, lambda tensors: tensors[key][-1].fill_(value))
    with pytest.raises(PolystageError, match=f"{key} holds a scale that is not finite"):
        load_ranks(folder, "reference", "packed")
