"""ModelSlim's exports against transformers on the values they stand for, and what is refused."""

import functools
import json
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from polystage.models.checkpoint.fingerprint import weights_fingerprint
from polystage.models.registry import open_model
from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.errors import PolystageError
from tests.support.modelslim import dynamic, int8_as, mix, static, w4a8, write_export
from tests.support.thread_ranks import PROMPTS, assert_near, in_thread, load_ranks, logits_of, profile_ranks, results
from tests.support.tiny import edit_json

DESCRIPTION, WEIGHTS = "quant_model_description.json", "quant_model_weights.safetensors"
_DENSE = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
_DENSE |= {"head_dim": 16, "num_hidden_layers": 2}
SIZES = {"qwen2": _DENSE, "qwen3": _DENSE, "qwen3-moe": _DENSE | {"moe_intermediate_size": 96, "num_experts": 3}}
_MODULE = "model.layers.0.self_attn.o_proj"
# For each: its model, its encoders, and its other settings.
EXPORTS = {
    "mixed": ("qwen3-moe", {r"experts\.": dynamic, "[qkv]_proj": static, "o_proj": mix, "down_proj": dynamic}, {}),
    "w4a8": ("qwen3-moe", {r"experts\.": w4a8, "_proj": partial(static, as_bits=True)}, {}),
    "latent": ("deepseek-v3", {r"experts\.\d": dynamic, "(?<!kv_b)_proj": static}, {}),
    # Neither group is the description's, and three ranks cut inside both.
    "int8-groups": (
        "qwen3",
        {
            "[qkv]_proj": partial(int8_as, "W8A16"),
            "o_proj": partial(int8_as, "W8A16", group=48),
            "_proj": partial(int8_as, "W8A8_DYNAMIC", group=24),
        },
        {},
    ),
    "w4a8-groups": ("qwen3", {"_proj": partial(w4a8, grouped=True)}, {"smoothed": True}),
    "w4a8-bytes": ("qwen3", {"_proj": partial(w4a8, grouped=True, packed=False)}, {"old": True}),
    # Qwen2 has biases of its own, which must be added only once.
    "smoothed": ("qwen2", {"[^n]_proj": static, "down_proj": dynamic}, {"smoothed": True}),
    "smoothed-folded": (
        "qwen3",
        {"[^k]_proj": partial(static, as_bits=True)},
        {"smoothed": True, "stores_bias": False, "old": True},
    ),
}


@pytest.fixture(scope="module")
def exports(tiny, tmp_path_factory):
    """A function from an export to its folder and the logits that it should give."""

    @functools.cache
    @torch.no_grad()
    def make(export):
        (name, encoders, settings), folder = EXPORTS[export], tmp_path_factory.mktemp(export)
        model = write_export(tiny(name, **SIZES.get(name, {})), folder, encoders, **settings)
        return folder, torch.cat([model(torch.tensor([each])).logits[0] for each in PROMPTS])

    return make


@pytest.fixture
def copy_of(exports, tmp_path):
    return lambda export: shutil.copytree(exports(export)[0], tmp_path / export)


@pytest.mark.parametrize(
    ("weights", "ranks", "whole_experts"), [("expanded", 1, False), ("packed", 3, True), ("packed", 3, False)]
)
@pytest.mark.parametrize("export", EXPORTS)
def test_logits(exports, export, weights, ranks, whole_experts):
    folder, expected = exports(export)
    back_end = "cpu" if whole_experts and export in ("mixed", "smoothed") else "reference"
    assert_near(logits_of(load_ranks(folder, back_end, weights, ranks, whole_experts)), expected)


@pytest.mark.parametrize(("export", "packing"), [("mixed", "int8"), ("w4a8", "int4"), ("w4a8-bytes", "int4")])
def test_the_description_alone_gives_the_same_sizes(exports, copy_of, export, packing):
    bare = copy_of(export)
    next(bare.glob("*.safetensors")).unlink()
    assert open_model(str(bare)).main.packing == packing
    planned, actual = (profile_ranks(each, "packed", mesh=Mesh(Group(1, 3)))[1] for each in (bare, exports(export)[0]))
    assert (planned.nbytes, planned.forms) == (actual.nbytes, actual.forms)


def test_shards_spare_tensors_and_the_original_models_settings(exports, copy_of):
    folder = copy_of("mixed")
    tensors, attention = load_file(folder / WEIGHTS), "model.layers.0.self_attn"
    spare = ("rot.weight", f"{attention}.k_proj.kv_cache_offset", f"{attention}.fa_q.scale")
    tensors |= {name: torch.ones(3) for name in spare} | {"model.layers.0.mlp.experts.0.up_proj.bias": torch.zeros(96)}
    shards = {name: f"quant_model_weights-0000{1 + len(name) % 2}-of-00002.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / WEIGHTS).unlink()
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_near(logits_of(load_ranks(folder, "reference", "packed")), exports("mixed")[1])


def test_the_rotation_of_an_int8_indexer_is_passed_over(tiny, tmp_path):
    model = write_export(tiny("deepseek-v3.2"), tmp_path, {r"experts\.\d": dynamic, "o_proj": static})
    turn = torch.linalg.qr(torch.randn(model.config.index_head_dim, model.config.index_head_dim)).Q.contiguous()
    turns = {f"model.layers.0.self_attn.indexer.{each}_rot": turn.clone() for each in "qk"}
    save_file({name: each.clone() for name, each in load_file(tmp_path / WEIGHTS).items()} | turns, tmp_path / WEIGHTS)
    edit_json(tmp_path / DESCRIPTION, **dict.fromkeys(turns, "FLOAT"), indexer_quant_type="INT8_DYNAMIC")
    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([each])).logits[0] for each in PROMPTS])
    assert_near(logits_of(load_ranks(tmp_path, "reference", "packed")), expected)


def test_the_description_is_part_of_the_fingerprint(copy_of):
    stage = open_model(str(copy_of("w4a8-groups"))).main
    before = weights_fingerprint(stage.source, stage.files)
    edit_json(stage.source.folder / DESCRIPTION, group_size=48)
    assert weights_fingerprint(stage.source, stage.files) != before


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{_MODULE}.weight": "W4A4_FLATQUANT_DYNAMIC"}, f"{DESCRIPTION}.*W4A4_FLATQUANT_DYNAMIC.*W8A8"),
        ({"metadata": {"quarot": {"heads_rotation": {}}}}, "offline QuaRot"),
        ({f"{_MODULE}.div.mul_scale": "FLOAT"}, "fused into the norms"),
        ({f"{_MODULE}.weight": "FLOAT"}, "o_proj.weight is stored as torch.int8"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_descriptions_are_refused_by_name(copy_of, changes, named):
    edit_json((folder := copy_of("mixed")) / DESCRIPTION, **changes)
    with pytest.raises(PolystageError, match=named):
        load_ranks(folder, "reference", "packed")


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        (f"{_MODULE}.weight_offset", torch.ones(96, 1), "weight_offset is not zero"),
        (f"{_MODULE}.weight_scale", torch.full((96, 1), torch.nan), "weight_scale holds a scale that is not finite"),
        ("model.layers.0.self_attn.q_proj.input_scale", torch.zeros(1), "deq_scale holds a scale that is not finite"),
        ("model.layers.0.mlp.experts.0.up_proj.bias", torch.ones(96), "unexpected tensor .*up_proj.bias"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_wrong_tensors_are_refused_by_name(exports, copy_of, name, value, named):
    folder = copy_of("mixed")
    save_file(load_file(exports("mixed")[0] / WEIGHTS) | {name: value}, folder / WEIGHTS)
    with pytest.raises(PolystageError, match=named):
        load_ranks(folder, "reference", "packed")


def test_two_exports_in_one_folder_are_refused(copy_of):
    folder = copy_of("w4a8-bytes")
    (folder / "quant_model_description_w8a16.json").write_text("{}")
    with pytest.raises(PolystageError, match="Keep one export"):
        open_model(str(folder))


def test_a_bias_folded_into_kv_b_proj_is_refused_by_name_unless_it_is_zero(tiny, tmp_path):
    def unbiased(weight, bias):
        return static(weight, torch.zeros_like(bias))

    for encoder in (static, unbiased):
        folder = tmp_path / encoder.__name__
        write_export(tiny("deepseek-v3"), folder, {"kv_b_proj": encoder}, smoothed=True, stores_bias=False)
    load_ranks(tmp_path / "unbiased", "reference", "packed")
    with pytest.raises(PolystageError, match=r"kv_b_proj\.quant_bias holds a bias"):
        load_ranks(tmp_path / "static", "reference", "packed")


@pytest.mark.parametrize(("ranks", "whole_experts"), [(1, False), (3, False), (3, True)])
def test_routed_experts_add_the_biases_that_are_folded_into_theirs(tiny, tmp_path, ranks, whole_experts):
    layers = []

    def recorded(weight, bias):
        kind, tensors, values = static(weight, bias)
        layers.append((tensors["quant_bias"], values, bias))
        return kind, tensors, values

    def linear(expert, name, x):
        stored = tensors[f"model.layers.0.mlp.experts.{expert}.{name}_proj.quant_bias"]
        return next(x.double() @ values.double().T + bias for key, values, bias in layers if key.equal(stored))

    write_export(tiny("qwen3-moe", **SIZES["qwen3-moe"]), tmp_path, {r"experts\.": recorded}, True, stores_bias=False)
    tensors, x = load_file(tmp_path / WEIGHTS), torch.randn(3, 96, generator=torch.Generator().manual_seed(0))
    expected = [linear(n, "down", F.silu(linear(n, "gate", x[n])) * linear(n, "up", x[n])) for n in range(3)]
    sums = [
        in_thread(model.layers[0].mlp.experts, x, torch.arange(3)[:, None], torch.ones(3, 1))
        for model, _ in load_ranks(tmp_path, "reference", "packed", ranks, whole_experts)
    ]
    assert_near(results(sums)[0], torch.stack(expected).float())
