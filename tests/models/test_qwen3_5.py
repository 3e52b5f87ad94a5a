"""Qwen3.5 beyond its logits: the published layout, its state in the engine, and its layers split among ranks."""

import pytest
import torch
import transformers

from polystage.engine.request import Request
from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from tests.support.engines import BACK_ENDS, answers, load, load_once, make_engine, prompt
from tests.support.logits import expected_logits
from tests.support.thread_ranks import PROMPTS, assert_near, engine_on_ranks, load_ranks, logits_of
from tests.support.tiny import edit_json, edit_tensors, greedy, reference
from tests.support.tiny_vision import vision_reference

pytestmark = pytest.mark.skipif("qwen3_5" not in transformers.CONFIG_MAPPING, reason="this transformers lacks Qwen3.5")
REQUESTS = [Request(str(n), prompt(length, n), 12) for n, length in enumerate((60, 28, 30))]


@pytest.fixture(scope="module")
def expected(tiny):
    model = reference(tiny("qwen3.5-moe"))
    return [greedy(model, each.prompt, each.max_tokens) for each in REQUESTS]


@torch.no_grad()
def test_the_published_layout_gives_the_logits_of_text_and_passes_over_mtp(tiny, editable):
    folder, model = editable("qwen3.5-vl-moe"), vision_reference(tiny("qwen3.5-vl-moe"))
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.layers.0.input_layernorm.weight": torch.ones(64)}))
    assert_near(logits_of([load(folder)]), torch.cat([model(torch.tensor([each])).logits[0] for each in PROMPTS]))


@pytest.mark.parametrize(("back_end", "ranks", "whole"), [("cpu", 2, True), ("reference", 2, False), ("cpu", 4, False)])
def test_ranks_split_each_layer_by_head_with_one_reduction(tiny, back_end, ranks, whole):
    loaded = load_ranks(tiny("qwen3.5-moe"), back_end, "expanded", ranks, whole)
    assert_near(logits_of(loaded), expected_logits(tiny("qwen3.5-moe"), PROMPTS))
    # In each of four steps: the embedding, and each layer's mixer and feed-forward.
    assert loaded[0][1].ctx.mesh.tensor.reductions == 4 * (1 + 2 * 3)
    assert loaded[0][1].states[-1].shape[0] == 4 // ranks


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_state_survives_preemption_async_scheduling_and_resume(tiny, expected, back_end):
    loaded = load_once(tiny("qwen3.5-moe"), back_end)
    engine = make_engine(loaded, lambda sequence: [1], blocks=4, max_num_batched_tokens=25, steps_in_flight=2)
    assert answers(engine, *REQUESTS) == expected and engine.scheduler.preemptions
    assert answers(engine, Request("again", REQUESTS[0].prompt, 12, answer=expected[0][:5])) == [expected[0][5:]]


def test_a_pipeline_whose_first_part_has_no_such_state_shares_no_prefixes(tiny, expected):
    stage = open_model(str(tiny("qwen3.5-moe"))).main
    with engine_on_ranks(stage, tensor=2, bounds=(0, 1, 3), max_num_batched_tokens=25) as engine:
        assert answers(engine, *REQUESTS) == expected
        assert answers(engine, REQUESTS[0]) == expected[:1]


@pytest.mark.parametrize(
    "setting", [{"attn_output_gate": False}, {"linear_num_value_heads": 3}, {"layer_types": ["mamba"] * 3}], ids=str
)
def test_other_mathematics_is_refused_by_name(editable, setting):
    folder = editable("qwen3.5-moe")
    edit_json(folder / "config.json", **setting)
    with pytest.raises(PolystageError, match=next(iter(setting))):
        open_model(str(folder))
