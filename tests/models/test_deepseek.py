"""DeepSeek V3 and V3.2, Kimi K2 and GLM-5. Their plain logits are compared in test_decoder.py."""

import pytest
import torch

from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Request
from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from tests.support.engines import BACK_ENDS, answers, drain, load_once, make_engine, prompt, small_limits
from tests.support.families import PROMPTS, check_logits, check_ranks, check_recovery, planned_weights
from tests.support.logits import expected_logits
from tests.support.plans import plan_on
from tests.support.quantized import write_twins
from tests.support.tiny import edit_json, edit_tensors, greedy, reference

NAMES = ["deepseek-v3", "deepseek-v3.2", "glm-5"]


@pytest.mark.parametrize(
    ("name", "ranks", "whole_experts"), [("deepseek-v3", 3, False), ("deepseek-v3.2", 2, True), ("glm-5", 4, True)]
)
def test_ranks(tiny, name, ranks, whole_experts):
    check_ranks(tiny(name), ranks, whole_experts)


@pytest.mark.parametrize("name", NAMES)
def test_recovery(tiny, name):
    check_recovery(tiny(name))


def test_the_indexers_choices_change_the_logits(tiny):
    sparse, dense = (expected_logits(each, PROMPTS[:1]) for each in (tiny("glm-5"), tiny("glm-5", index_topk=256)))
    assert (sparse - dense)[:13].abs().max() < 1e-4 and (sparse - dense)[13:].abs().amax(1).median() > 0.1


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_queries_in_one_step_and_rotary_halves(tiny, back_end):
    check_logits(tiny("deepseek-v3", q_lora_rank=None, rope_interleave=False), back_end)


def test_kimi_k2_needs_none_of_its_own_code_and_a_drafting_layer_is_passed_over(tiny, editable):
    folder = editable("deepseek-v3")
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "missing.DeepseekV3Config"})
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.3.eh_proj.weight": torch.ones(64, 128)}))
    check_logits(folder, "cpu", reference=tiny("deepseek-v3"))
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(PolystageError, match=r"unexpected tensor model\.layers\.3\.eh_proj"):
        open_model(str(folder)).language.check()


@pytest.mark.parametrize(
    "spelling", [{"index_topk_pattern": "FFS"}, {"index_topk_freq": 4, "index_skip_topk_offset": 2}]
)
def test_glm_spells_its_shared_indexers_in_three_ways(tiny, editable, spelling):
    folder = editable("glm-5")
    edit_json(folder / "config.json", ["indexer_types"], **spelling)
    check_logits(folder, "cpu", reference=tiny("glm-5"))


@pytest.mark.parametrize(
    ("key", "value", "why"),
    [
        ("indexer_types", ["shared", "full", "full"], "first layer needs an indexer"),
        ("indexer_types", ["full"], "for each of 3 layers"),
        ("q_lora_rank", None, "the indexer needs it"),
        ("index_head_dim", 6, "at least 8"),
        ("qk_rope_head_dim", 7, "even number"),
        ("num_key_value_heads", 2, "implements only 4"),
        ("attention_bias", True, "will not ignore"),
    ],
)
def test_refusals(editable, key, value, why):
    folder = editable("glm-5")
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(PolystageError, match=f"{key} is .*{why}"):
        open_model(str(folder))


@pytest.mark.parametrize(("scheme", "back_end"), [("fp8-blocks", "cpu"), ("gptq-one-group", "reference")])
def test_quantised_projections_on_two_ranks(tiny, tmp_path, scheme, back_end):
    """A head's rows of ``q_b_proj`` and ``kv_b_proj`` begin inside a block of scales, and some cross into the next."""
    sizes = {"qk_nope_head_dim": 72, "v_head_dim": 40, "kv_lora_rank": 136, "index_n_heads": 16, "index_head_dim": 16}
    quantized, exact = write_twins(tiny("deepseek-v3.2", **sizes), tmp_path, scheme)
    check_ranks(quantized, 2, back_end=back_end, weights="packed", reference=exact)


def test_no_pipeline_stage_begins_with_a_layer_that_has_no_indexer(tiny):
    folder = tiny("glm-5", num_hidden_layers=4, indexer_types=("full", "shared", "shared", "full"))
    plan = plan_on(folder, "2xkunlun-p800", pipeline_parallel_size=2)
    assert [tuple(rank.layers) for rank in plan.stages[0].ranks] == [(0, 3), (3, 4)]


def test_the_cache_holds_each_latent_once_and_only_the_keys_of_indexers_that_run(tiny):
    runner = ModelRunner(*load_once(tiny("glm-5"), "cpu"), small_limits(blocks=4))
    assert runner.cache.nbytes == 4 * 32 * 4 * (3 * (40 + 8) + 2 * 14)


@pytest.mark.parametrize("name", ["deepseek-v3", "glm-5"])
def test_a_cached_prefix_serves_another_request(tiny, name):
    engine, tokens = make_engine(load_once(tiny(name), "cpu")), prompt(70)
    answers(engine, Request("a", tokens[:66] + prompt(9, 1), 1))
    outputs = drain(engine, Request("b", tokens, 6))["b"]
    assert outputs[0].cached == 64
    assert [token for each in outputs for token in each.tokens] == greedy(reference(tiny(name)), tokens, 6)


def test_the_cpu_replays_decode_steps(tiny):
    loaded = load_once(tiny("deepseek-v3"), "cpu")
    assert answers(make_engine(loaded), Request("a", prompt(30), 8)) == [
        greedy(reference(tiny("deepseek-v3")), prompt(30), 8)
    ]
    assert any(loaded[0]._replay._recordings.values())


@pytest.mark.parametrize(
    ("name", "fleet", "parameters"),
    [
        ("DeepSeek-V3", "16xascend-910b", 671e9),
        pytest.param("Kimi-K2-Instruct", "16xkunlun-p800", 1026e9, marks=pytest.mark.drill),
    ],
)
def test_a_published_model_fits_in_a_byte_for_each_parameter(name, fleet, parameters):
    assert planned_weights(name, fleet) == pytest.approx(parameters, rel=0.03)
