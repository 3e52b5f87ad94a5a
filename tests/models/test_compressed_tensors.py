"""Checkpoints written by the compressed-tensors package, against that package's logits."""

import functools
import json
import shutil

import pytest
import torch
import transformers

pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed; it needs Python 3.11 or later")

from polystage.platforms.collectives import Group, Mesh
from tests.support.compressed import REAL, divergence, group, package_logits, real_logits, write_compressed
from tests.support.thread_ranks import PROMPTS, assert_near, load_ranks, logits_of, profile_ranks
from tests.support.tiny import GRANITE, SMOL, edit_json, edit_tensors

# Three ranks cut the heads at 32 and 64, which is inside a group of 48.
SIZES = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
SIZES |= {"head_dim": 16, "num_hidden_layers": 2, "tie_word_embeddings": False}
EXPERTS = SIZES | {"moe_intermediate_size": 96, "num_experts": 3}
_STATIC = {"strategy": "tensor", "dynamic": False, "symmetric": False}
# For each: its groups, the modules that it ignores, and the format that its experts are held in.
SCHEMES = {
    "w8a8": ([group("W8A8")], ["lm_head"], "int8"),
    "w8a8-static-head": ([group("W8A8", inputs=_STATIC, strategy="tensor")], [], "int8"),
    "w8a8-zeros": ([group("W8A8", symmetric=False)], ["lm_head"], "bfloat16"),
    "w8a16": ([group("W8A16", strategy="group", group_size=48)], ["lm_head"], "int8"),
    "w4a16": ([group("W4A16", group_size=48)], ["lm_head", "re:.*self_attn.*"], "int4"),
    "w4a16-zeros": ([group("W4A16_ASYM", group_size=48)], ["model.layers.1.self_attn.o_proj"], "int4"),
    "mixed": ([group("W8A8"), group("W4A8", [r"re:.*experts\..*_proj$"], group_size=32)], ["lm_head"], "int4"),
    "mxfp4": ([group("MXFP4A16")], ["lm_head"], "mxfp4"),
}


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    """A function from a scheme to its checkpoint and the package's logits."""

    @functools.cache
    def make(scheme):
        folder, (groups, ignore, _) = tmp_path_factory.mktemp(scheme), SCHEMES[scheme]
        model = write_compressed(tiny("qwen3-moe", **EXPERTS, mlp_only_layers=()), folder, groups, ignore)
        return folder, package_logits(model, PROMPTS)

    return make


@pytest.mark.parametrize(("ranks", "whole_experts"), [(1, False), (3, True), (3, False)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits(written, scheme, ranks, whole_experts):
    folder, expected = written(scheme)
    # The CPU's kernels are compiled anew for each kind of codes and scales.
    back_end = "cpu" if ranks > 1 and scheme in ("w8a8", "w4a16-zeros", "mxfp4") else "reference"
    assert_near(logits_of(load_ranks(folder, back_end, "packed", ranks, whole_experts)), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_configs_alone_give_the_same_sizes(written, tmp_path, scheme):
    folder = written(scheme)[0]
    shutil.copy(folder / "config.json", tmp_path)
    planned, actual = (profile_ranks(each, "packed", mesh=Mesh(Group(1, 3)))[1] for each in (tmp_path, folder))
    assert (planned.nbytes, planned.forms) == (actual.nbytes, actual.forms)
    assert profile_ranks(folder, "packed")[0].layers[0].mlp.experts.down_proj.format == SCHEMES[scheme][2]


@pytest.fixture
def dense(tiny, tmp_path):
    """A W4A16 model that transformers can load too, and the package's logits."""
    groups = [group("W4A16_ASYM", group_size=32)]
    model = write_compressed(tiny("llama", **SIZES), tmp_path, groups, dtype=torch.float32)
    return tmp_path, package_logits(model, PROMPTS)


def test_the_reference_is_what_transformers_makes_of_the_folder(dense):
    model = transformers.AutoModelForCausalLM.from_pretrained(dense[0])
    assert_near(torch.cat([model(torch.tensor([each])).logits[0] for each in PROMPTS]), dense[1])


def test_groups_in_activation_order(dense):
    """The package no longer writes g_idx. Reordering a feed-forward layer's width makes one and changes no logit."""
    (folder, expected), order = dense, torch.arange(192).view(6, 4, 8).transpose(0, 1).flatten()

    def reorder(tensors):
        for name in [name for name in tensors if name.endswith("weight_packed")]:
            groups = torch.arange(8 * tensors[name].shape[1]) // 32
            tensors[name.replace("packed", "g_idx")] = (groups[order] if "down_proj" in name else groups).int()
        for name, tensor in tensors.items():
            if name.endswith("down_proj.weight_packed"):
                tensors[name] = tensor[:, order[::8] // 8]
            elif name.endswith(("gate_proj.weight_zero_point", "up_proj.weight_zero_point")):
                tensors[name] = tensor[order[::8] // 8]
            elif ("gate_proj" in name or "up_proj" in name) and len(tensor) == 192:
                tensors[name] = tensor[order]

    edit_tensors(folder, reorder)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    edit_json(folder / "config.json", quantization_config=settings)
    assert_near(logits_of(load_ranks(folder, "reference", "packed", 3)), expected)


@pytest.mark.drill
@pytest.mark.parametrize("scheme", REAL)
@pytest.mark.parametrize(("name", "layers"), [(SMOL, 4), (GRANITE, 1)])
def test_the_first_layers_of_real_models(tmp_path, name, layers, scheme):
    ours, exact, rounded = real_logits(name, scheme, tmp_path, num_hidden_layers=layers)
    assert_near(ours, exact)
    assert divergence(ours, rounded) < 0.1
