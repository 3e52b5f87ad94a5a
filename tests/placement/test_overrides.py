"""Options that change a model's results reach its ranks, and tell its work from another's."""

import json

import pytest
import torch

from polystage.cluster.storage.provenance import fingerprint_of
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.placement.options import Options
from polystage.placement.update import version_of
from polystage.platforms.errors import PolystageError
from tests.support.engines import CPU, prompt
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.plans import LLAMA_8B, command, config_only, plan_on
from tests.support.thread_ranks import assert_near
from tests.support.tiny import edit_json

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 131_072}


def test_rope_scaling_lengthens_the_context(tmp_path):
    flags = [config_only(tmp_path, LLAMA_8B), "--fleet", "2xnvidia-h100", "--max-model-len", 300_000, "--json"]
    assert "the model has 131072 positions" in command(*flags)[1]
    code, output = command(*flags, "--rope-scaling", json.dumps(YARN))
    assert code == 0 and json.loads(output)["stages"][0]["max_model_len"] == 300_000


@pytest.mark.parametrize("name", ["llama", "phi3"], ids=["native", "transformers backend"])
def test_a_rank_runs_the_model_as_if_its_config_were_edited(tiny, editable, name):
    plan = plan_on(tiny(name), "1xcpu", hf_overrides='{"rms_norm_eps": 0.5}', max_model_len=32)
    stage = open_model(*plan.origin).main
    model, builder = stage.build(ModelContext(CPU, torch.float32))
    builder.load()
    edit_json((edited := editable(name)) / "config.json", rms_norm_eps=0.5)
    wanted = expected_logits(edited, [prompt(9)])
    assert_near(logits_in_steps((model, builder), [prompt(9)], [(9,)]), wanted)
    assert (wanted - expected_logits(tiny(name), [prompt(9)])).abs().max() > 0.01


def test_results_are_told_apart_by_what_was_asked_and_not_by_its_spelling(tiny):
    def identity(**options):
        plan = plan_on(tiny("llama"), "1xcpu", max_model_len=32, **options)
        model = open_model(*plan.origin)
        return fingerprint_of(model, plan.options), version_of(plan, model).keys["language"]

    linear = {"rope_type": "linear", "factor": 2.0}
    plain, scaled, coded = identity(), identity(rope_scaling=json.dumps(linear)), identity(kv_cache_dtype="int8")
    assert identity(hf_overrides=json.dumps({"rope_scaling": linear}, indent=2, sort_keys=True)) == scaled
    assert len({plain[0], scaled[0], coded[0]}) == 3
    # An answer can carry on over a cache of another precision, but not under another config.
    assert plain[1] == coded[1] != scaled[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hf_overrides": "{a: 1}"}, "--hf-overrides must be a JSON object"),
        ({"rope_scaling": '"yarn"'}, "--rope-scaling must be a JSON object"),
        ({"rope_scaling": json.dumps(YARN), "hf_overrides": '{"rope_scaling": null}'}, "Leave one out"),
    ],
)
def test_bad_overrides_are_refused(options, words):
    with pytest.raises(PolystageError, match=words):
        Options(**options)
