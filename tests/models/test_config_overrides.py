"""Overrides take effect whichever way a config spells a setting: for us, and for transformers."""

import copy

import pytest
import transformers

from polystage.models.config import Config
from polystage.models.config_overrides import overridden
from polystage.models.layers.rotary import read_rotary
from polystage.platforms.errors import PolystageError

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
