"""Gemma 2 and 3 on several ranks and on cards, and in the forms that they are published in."""

import json
import re

import pytest
from safetensors import safe_open

from polystage.models.registry import open_model
from tests.support import families
from tests.support.plans import config_only, plan_on
from tests.support.tiny import MODELS, edit_json, edit_tensors

# The sizes of google/gemma-3-4b-it. Its config leaves out whatever has transformers' default.
TEXT_4B = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024}
TEXT_4B |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_ranks_pipelines_and_recovery(tiny, name):
    families.check_ranks(tiny(name), 4)
    families.check_recovery(tiny(name))


def test_the_older_keys_of_gemma_3(tiny, editable):
    folder = editable("gemma3")
    assert "full_attention" in json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", ["rope_parameters", "layer_types"], **MODELS["gemma3"][1])
    families.check_logits(folder, "cpu", reference=tiny("gemma3"))


@pytest.mark.parametrize("tied", [True, False])
def test_the_text_model_beside_a_tower_under_either_set_of_names(tiny, editable, tied):
    original, folder = tiny("gemma3-nested", tied=tied), editable("gemma3-nested", tied=tied)
    assert "language_model.model.norm.weight" in safe_open(original / "model.safetensors", "pt").keys()  # noqa: SIM118
    families.check_logits(original, "cpu")

    def rename(tensors):
        for name in list(tensors):
            newer = "model." + name.replace("language_model.model.", "language_model.")
            tensors[re.sub(r".*(?=lm_head)", "", newer)] = tensors.pop(name)

    edit_tensors(folder, rename)
    families.check_logits(folder, "cpu", reference=original)


def test_a_sparse_config_has_the_sizes_of_transformers_and_is_never_float16(tmp_path):
    folder = config_only(tmp_path, {"model_type": "gemma3", "text_config": TEXT_4B, "torch_dtype": "bfloat16"})
    spec = open_model(str(folder)).language.spec
    assert [n for n, layer in enumerate(spec.layers) if not layer.mixer.window] == [5, 11, 17, 23, 29]
    (stage,) = plan_on(folder, "1xnvidia-h100").stages
    assert stage.ranks[0].weights == pytest.approx(2 * 3.88e9, rel=0.005)
    assert plan_on(folder, "1xnvidia-v100-32g").stages[0].dtype == "float32"


def test_the_text_config_may_untie_the_head(tmp_path):
    folder = config_only(tmp_path, {"model_type": "gemma3", "text_config": TEXT_4B | {"tie_word_embeddings": False}})
    assert not open_model(str(folder)).language.spec.tied
