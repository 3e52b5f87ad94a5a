import json
from dataclasses import replace

import pytest

from polystage.actors.protocol import wire
from polystage.cluster.cli.vllm_flags import translate
from polystage.models.registry import open_model
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.placement.options import Options
from polystage.platforms.eplb_config import EplbConfig
from polystage.platforms.errors import PolystageError
from tests.support.plans import plan_on


def plan(folder, redundant=None, **flags):
    eplb = {} if redundant is None else {"enable_eplb": True, "eplb_config": {"num_redundant_experts": redundant}}
    return plan_on(folder, "8xnvidia-a100", enable_expert_parallel=True, **eplb | flags)


def test_vllms_spellings_carry_over():
    given = '--enable-eplb --eplb-config {"window_size":8,"use_async":true} --eplb-config.num_redundant_experts 2'
    (switch, flag, value), dropped = translate(given.split(), {"--enable-eplb", "--eplb-config"})
    assert (switch, flag, dropped) == ("--enable-eplb", "--eplb-config", [])
    assert Options(enable_eplb=True, eplb_config=value).eplb == EplbConfig(8, 3000, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "must be a JSON object"),
        ({"window": 5}, "has no key window"),
        ({"window_size": 0}, "window_size in --eplb-config must be a whole number from 1"),
        ({"step_interval": True}, "step_interval in --eplb-config must be a whole number"),
        ({"num_redundant_experts": -1}, "must be a whole number from 0"),
        ({"log_balancedness": 1}, "must be true or false"),
        ({"policy": "other"}, "has no policy other"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(PolystageError, match=message):
        Options(eplb_config=json.dumps(config))


def test_a_deployment_file_may_ask_for_redundant_experts_if_it_enables_eplb(tiny, tmp_path):
    item = {"model": str(tiny("qwen3-moe")), "eplb_config": {"num_redundant_experts": 2}}
    (path := tmp_path / "file.yaml").write_text(json.dumps({"version": 2, "models": [item]}))
    assert "needs --enable-eplb" in plan(path, tensor_parallel_size=2).problems[0]
    path.write_text(json.dumps({"version": 2, "models": [item | {"enable_eplb": True}]}))
    assert plan(path, tensor_parallel_size=2).main.parallel.redundant_experts == 2


def test_redundant_slots_are_counted_on_the_ranks_that_hold_them(tiny):
    none, three = (plan(tiny("qwen3-moe"), each, tensor_parallel_size=2).main for each in (0, 3))
    expert = 2 * 3 * 40 * 64 * 2  # in both of its layers, of bfloat16
    assert [more.weights - less.weights for less, more in zip(none.ranks, three.ranks, strict=True)] == [
        expert,
        2 * expert,
    ]
    assert wire.decode(wire.encode(three)).parallel.eplb == EplbConfig(num_redundant_experts=3)


def test_each_attention_groups_ranks_are_planned_for_their_own_slots(tiny):
    stage = plan(tiny("qwen3-moe"), 2, tensor_parallel_size=2, data_parallel_size=3).main
    estimate = MemoryEstimate(open_model(str(tiny("qwen3-moe"))).main, stage.ranks[0].card, stage.dtype, stage.weights)
    built = (replace(estimate, parallel=stage.parallel).build(rank, (0, 1, 2), ends=True)[1] for rank in range(6))
    assert [rank.weights for rank in stage.ranks] == [each.nbytes for each in built]


def test_the_slots_must_cover_the_ranks_with_no_expert_twice_on_one(tiny):
    folder = tiny("qwen3-moe")
    assert "--eplb-config.num_redundant_experts 1" in plan(folder, data_parallel_size=8).problems[0]
    assert plan(folder, 1, data_parallel_size=8).fits
    assert "with 7 each of the 2 ranks holds all 7" in plan(folder, 8, tensor_parallel_size=2).problems[0]


def test_the_plan_says_when_there_is_nothing_to_balance(tiny):
    assert "--enable-eplb has no effect without expert parallelism." in plan(tiny("llama"), 2, replicas=1).notes
