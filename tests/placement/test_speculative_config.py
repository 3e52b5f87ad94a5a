"""``--speculative-config``: what it takes, and what the planner sets aside for it."""

import json

import pytest
import torch

from polystage.actors.protocol.messages import Load, RankStatus
from polystage.actors.protocol.state import load_totals, total_load
from polystage.engine.model_runner import ModelRunner
from polystage.models.speculative_config import SpeculativeConfig
from polystage.models.weight_builder import ModelContext
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from polystage.platforms.registry import get_platform
from tests.support.plans import LLAMA_8B, config_only, plan_on
from tests.support.speculation import open_drafted

THREE = {"num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"method": "deepseek_mtp", "enforce_eager": True} | THREE, SpeculativeConfig("mtp", 3, enforce_eager=True)),
        ({"method": "qwen3_5_mtp", "disable_padded_drafter_batch": False}, SpeculativeConfig("mtp", 1)),
        ({"model": "ernie_mtp", "revision": None}, SpeculativeConfig("mtp", 1)),
        (
            {"method": "eagle3", "model": "a/b", "revision": "c", "draft_tensor_parallel_size": 1} | THREE,
            SpeculativeConfig("eagle3", 3, "a/b", "c"),
        ),
        ({"model": "a/b", "adaptive": False} | THREE, SpeculativeConfig("auto", 3, "a/b", adaptive=False)),
        ({"model": "[ngram]", "prompt_lookup_max": 4} | THREE, SpeculativeConfig("ngram", 3)),
    ],
)
def test_it_is_read_from_text_a_mapping_or_a_file(tmp_path, given, wanted):
    file = tmp_path / "deployment.yaml"
    file.write_text(json.dumps({"version": 2, "models": [{"model": "m", "speculative_config": given}]}))
    options = [Options(speculative_config=each) for each in (given, json.dumps(given))]
    assert [each.speculative for each in (*options, resolve(str(file), Options())[0].options)] == [wanted] * 3


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "needs a method or a model"),
        ("[3]", "must be a JSON object"),
        ({"method": "medusa", "model": "a/b"} | THREE, "medusa is not supported. Use mtp"),
        ({"method": "eagle3"} | THREE, "needs a model"),
        ({"method": "draft_model", "model": 5} | THREE, "needs a name for model"),
        ({"model": "a/b"}, "needs num_speculative_tokens"),
        ({"method": "mtp", "num_speculative_tokens": True}, "needs num_speculative_tokens"),
        ({"method": "mtp", "num_speculative_tokens": 16}, "at most 15"),
        ({"method": "mtp", "disable_by_batch_size": 0}, "needs disable_by_batch_size"),
        ({"method": "mtp", "adaptive": "no"}, "true or false for adaptive"),
        ({"method": "mtp", "speculative_token_tree": "[(0,)]"}, "speculative_token_tree is not supported. Leave"),
    ],
)
def test_anything_else_is_refused_with_a_remedy(given, words):
    with pytest.raises(PolystageError, match=words):
        Options(speculative_config=given)


def test_a_files_drafter_may_lie_beside_it_and_either_flag_beats_it(tmp_path):
    (tmp_path / "head").mkdir()
    file = tmp_path / "deployment.yaml"
    file.write_text(
        json.dumps({"version": 2, "models": [{"model": "m", "speculative_config": {"model": "head"} | THREE}]})
    )
    assert resolve(str(file), Options())[0].options.drafter == ("auto", str(tmp_path / "head"), None)
    assert resolve(str(file), Options().with_flags(max_draft_tokens=0))[0].options.drafter is None


def test_the_plan_has_room_for_the_drafter_and_for_every_draft_tokens_logits(tmp_path):
    small = LLAMA_8B | {"model_type": "mistral", "sliding_window": 512, "num_hidden_layers": 2}
    for name, config in {"target": LLAMA_8B, "draft": small}.items():
        (tmp_path / name).mkdir()
        config_only(tmp_path / name, config)
    asked = {"model": str(tmp_path / "draft"), "adaptive": False, "disable_by_batch_size": 40} | THREE
    sizes = {"max_num_seqs": 64, "max_num_batched_tokens": 256, "max_model_len": 2048}
    plain, stage = (
        plan_on(tmp_path / "target", "1xascend-910b", speculative_config=each, **sizes).main for each in (None, asked)
    )
    limits, (rank,) = stage.limits, stage.ranks
    assert (limits.max_draft_tokens, limits.adaptive_drafts, limits.max_drafting_seqs) == (3, False, 40)
    assert limits.spare_rows == 256
    assert rank.activations - plain.ranks[0].activations > 64 * 3 * LLAMA_8B["vocab_size"] * 4
    ctx = ModelContext(torch.device("meta"), torch.bfloat16, get_platform("ascend").kernels(rank.card))
    model, builder = open_drafted(tmp_path / "target", "auto", tmp_path / "draft").build(ctx)
    assert (builder.nbytes, ModelRunner(model, builder, limits).cache.nbytes) == (rank.weights, rank.cache)


def test_acceptance_is_summed_by_position_over_engines():
    loads = Load(drafts=5, accepted_per_position=[4, 1]), Load(), Load(drafts=2, accepted_per_position=[2, 2])
    totals = load_totals(total_load(RankStatus(load=each) for each in loads))
    assert +totals == {"drafts": 7, "accepted_at_0": 6, "accepted_at_1": 3}
