"""Overrides take effect whichever way a config spells a setting: for us, and for transformers."""

import copy
import json

import pytest
import transformers

from polystage.models.config import Config
from polystage.models.config_overrides import overridden
from polystage.models.layers.rotary import read_rotary
from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from tests.support.tiny import edit_json

LINEAR, YARN = {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}
SPELLINGS = [
    {"rope_theta": 777.0},
    {"rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_parameters": LINEAR | {"rope_theta": 777.0}},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}, "rope_scaling": LINEAR},
]


def rotary(values):
    return read_rotary(Config(values), 16, context=2048, theta=10_000)


@pytest.mark.parametrize("values", SPELLINGS)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_scaling_replaces_the_old_one_and_keeps_the_base(values, key):
    before = copy.deepcopy(values)
    merged = overridden(values, {key: YARN})
    assert rotary(merged) == rotary({"rope_theta": 777.0, "rope_scaling": YARN})
    assert transformers.LlamaConfig(**merged).rope_parameters.items() >= (YARN | {"rope_theta": 777.0}).items()
    assert rotary(overridden(values, {key: None})) == rotary({"rope_theta": 777.0})
    assert values == before


@pytest.mark.parametrize("values", SPELLINGS)
def test_a_base_keeps_the_scaling(values):
    scaling = None if values == SPELLINGS[0] else LINEAR
    assert rotary(overridden(values, {"rope_theta": 55})) == rotary({"rope_theta": 55, "rope_scaling": scaling})


def test_with_layer_types_a_scaling_is_for_full_attention():
    local = {"sliding_attention": {"rope_theta": 5}}
    values = {"rope_parameters": local | {"full_attention": LINEAR | {"rope_theta": 7}}}
    merged = overridden(values, {"rope_scaling": YARN})["rope_parameters"]
    assert merged == local | {"full_attention": YARN | {"rope_theta": 7}}
    merged = overridden(values, {"rope_parameters": {"sliding_attention": YARN}})["rope_parameters"]
    assert merged == values["rope_parameters"] | {"sliding_attention": YARN}


def test_a_nested_config_is_merged_and_gets_the_keys_of_the_text_model():
    axes = {"mrope_section": [2, 3, 3]}
    values = {"model_type": "vl", "tie_word_embeddings": True, "vision_config": {"depth": 2, "width": 3}}
    values["text_config"] = {"model_type": "text", "tie_word_embeddings": True, "rope_scaling": axes, "a": 1}
    overrides = {"model_type": "new", "tie_word_embeddings": False, "rope_scaling": YARN}
    assert overridden(values, overrides | {"vision_config": {"depth": 1}, "text_config": {"b": 2}}) == {
        "model_type": "new",
        "tie_word_embeddings": False,
        "vision_config": {"depth": 1, "width": 3},
        "text_config": {
            "model_type": "text",
            "tie_word_embeddings": False,
            "rope_scaling": axes | YARN,
            "a": 1,
            "b": 2,
        },
    }


def test_a_scaling_that_is_no_object_is_refused():
    with pytest.raises(PolystageError, match='--hf-overrides: rope_scaling is "yarn", but must be an object'):
        overridden({}, {"rope_scaling": "yarn"})


@pytest.mark.parametrize(
    ("name", "overrides", "nearest"),
    [
        ("llama", {"max_position_embedding": 64}, "max_position_embeddings"),
        ("llama", {"rope_scalling": None}, "rope_scaling"),
        ("phi3", {"rms_norm_epsilon": 0.5}, "rms_norm_eps"),
        ("qwen3.5-vl", {"rms_norm_epsilon": 0.5}, "rms_norm_eps"),
        ("qwen3.5-vl", {"vision_config": {"dept": 1}}, "depth"),
    ],
)
def test_a_misspelt_key_is_refused(tiny, name, overrides, nearest):
    with pytest.raises(PolystageError, match=rf"--hf-overrides sets .* nearest key is {nearest}\."):
        open_model(str(tiny(name)), overrides=json.dumps(overrides))


@pytest.mark.parametrize("name", ["llama", "cohere"], ids=["native", "transformers backend"])
def test_a_key_is_accepted_if_the_config_has_it_or_it_is_read(editable, name):
    path = editable(name) / "config.json"
    edit_json(path, note=1)
    values = json.loads(path.read_text())
    path.write_text(json.dumps({key: values[key] for key in values.keys() - {"max_position_embeddings"}}))
    overrides = {"max_position_embeddings": 77, "note": 2, "rope_scaling": LINEAR}
    assert open_model(str(path.parent), overrides=json.dumps(overrides)).language.context == 77
