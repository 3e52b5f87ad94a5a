"""Whatever is wrong with a model's files is refused in one short message that names it."""

import pytest
import torch

from polystage.models.registry import open_model
from polystage.models.text import Text
from polystage.platforms.errors import PolystageError
from tests.support.engines import load
from tests.support.tiny import edit_json, edit_tensors


def refusal(folder):
    with pytest.raises(PolystageError) as caught:
        load(folder)
    message = str(caught.value)
    assert "\n" not in message and len(message.replace(str(folder), "")) < 300
    return message


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantization"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"embedding_multiplier": 12}, "embedding_multiplier"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"rope_scaling": {"rope_type": "su"}}, "rope_scaling.rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 3}}, "rope_scaling.alpha"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "rope_scaling.mrope_section"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3."),
        ({"num_hidden_layers": 2}, "unexpected tensor model.layers.2."),
        ({"intermediate_size": 96}, "gate_proj.weight has shape [88, 64], but should have [96, 64]"),
    ],
    ids=str,
)
def test_config(editable, changes, named):
    folder = editable()
    edit_json(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_keys_that_change_nothing_are_accepted(editable):
    folder = editable()
    edit_json(folder / "config.json", rope_interleaved=False, sliding_window=None, unsloth_version="1", notes={"a": []})
    assert open_model(str(folder)).stages["language"].spec.hidden_size == 64


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.update({"model.norm.bias": torch.zeros(64)}), "unexpected tensor model.norm.bias"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.zeros(64, dtype=torch.int8)}), "torch.int8"),
    ],
)
def test_tensors(editable, change, named):
    folder = editable()
    edit_tensors(folder, change)
    assert named in refusal(folder)


@pytest.mark.parametrize("keep", [None, 0, 5, 100, -1], ids=["missing", "empty", "length", "header", "data"])
def test_a_damaged_shard(editable, keep):
    folder = editable(shard="100KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    message = refusal(folder)
    assert shard.name in message and ("missing" if keep is None else "truncated") in message


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("model.safetensors", None, "no weights"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        ("config.json", None, "no config.json"),
        ("config.json", '{"model_type": ', "cannot be read as JSON"),
        ("config.json", "[]", "not a JSON object"),
    ],
)
def test_files(editable, name, content, named):
    folder = editable()
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    assert named in refusal(folder)


def test_names_that_are_not_models(tiny):
    assert "no folder" in refusal("/no/such/folder")
    assert "is a file" in refusal(tiny("llama") / "config.json")


def test_a_missing_tokenizer(editable):
    folder = editable()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(PolystageError, match="no tokenizer"):
        Text(open_model(str(folder)).source)
