import dataclasses
import json
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.models.layers.attention import Attention
from polystage.models.registry import open_model
from polystage.placement.fleet import read_fleet
from polystage.placement.options import Options
from polystage.placement.planner import make_plan
from polystage.placement.precision import choose_dtype
from polystage.platforms.cards import GIB
from polystage.platforms.registry import catalogue
from tests.support.plans import LLAMA_8B, LLAMA_70B, command, config_only, hosts, plan_on, with_flags


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("8b"), LLAMA_8B)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("70b"), LLAMA_70B)


def degrees(plan):
    assert plan.fits, plan.problems
    stage = plan.stages[0]
    return stage.parallel.tensor, stage.parallel.pipeline, stage.replicas


def test_sizes_are_those_of_the_published_model(small):
    code, output = command(small, "--fleet", "1xnvidia-h100", "--max-model-len", 8192, "--max-num-seqs", 4, "--json")
    plan = json.loads(output)
    (stage,) = plan["stages"]
    (rank,) = stage["ranks"]
    assert (code, plan["fits"], plan["problems"], plan["fixes"]) == (0, True, [], [])
    assert (stage["kind"], stage["dtype"], stage["weight_format"]) == ("token", "bfloat16", "bfloat16")
    assert rank["weights"] == rank["load_peak"] == 2 * 8_030_261_248
    assert rank["cache"] == 4 * 8192 * 32 * 2 * 8 * 128 * 2
    # At the least, the gate and up outputs for a full step.
    assert 2048 * 2 * 14_336 * 2 < rank["activations"] < GIB


def test_the_table_shows_cards_sizes_and_reasons(small):
    code, output = command(small, "--fleet", "2xnvidia-t4", "--dtype", "bfloat16")
    assert code == 0
    for words in (
        "Load peak",
        "Headroom",
        "7.5 GiB",
        "tensor parallel 2",
        "nvidia-t4 does not compute in bfloat16",
        "no more fits",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("card", "asked", "survives", "expected"),
    [
        ("nvidia-a100", "auto", None, "bfloat16"),
        ("nvidia-a100", "float32", None, "float32"),
        ("nvidia-t4", "bfloat16", None, "float16"),
        ("nvidia-v100", "auto", None, "float16"),
        ("ascend-310p", "auto", None, "float16"),
        ("nvidia-t4", "bfloat16", ("bfloat16", "float32"), "float32"),
        ("ascend-910b", "float16", ("bfloat16", "float32"), "bfloat16"),
    ],
)
def test_the_dtype_suits_both_card_and_family(small, card, asked, survives, expected):
    stage = open_model(str(small)).stages["language"]
    dtype, why = choose_dtype(dataclasses.replace(stage, dtypes=survives or stage.dtypes), catalogue()[card], asked)
    assert dtype == expected
    assert ("fails in float16" in why) == bool(survives)


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [
        ("3xnvidia-h100", (3, 1, 1)),
        ("6xnvidia-h100", (3, 1, 2)),
        ("7xnvidia-a100-40g", (7, 1, 1)),
        ("8xascend-910b", (4, 1, 2)),
        ("16xnvidia-t4", (4, 4, 1)),
        ("6xkunlun-p800", (2, 1, 3)),
        ("4xascend-910b+2xnvidia-t4", (4, 1, 1)),
    ],
)
def test_chosen_degrees(large, fleet, expected):
    plan = plan_on(large, fleet, max_model_len=32_768)
    assert degrees(plan) == expected
    ranks = plan.stages[0].ranks
    assert len({rank.card.name for rank in ranks}) == 1
    assert all(rank.node == ranks[at - at % expected[0]].node for at, rank in enumerate(ranks))


def test_a_tensor_group_crosses_nodes_only_when_it_must(large):
    plan = plan_on(large, "16xascend-910b", tensor_parallel_size=16)
    assert Counter(rank.node for rank in plan.stages[0].ranks) == {"node-0": 8, "node-1": 8}
    assert any("crosses nodes" in note for note in plan.notes)


def test_groups_keep_to_the_vendors_sets_of_cards(large):
    (node,) = read_fleet("8xkunlun-p800")
    plan = plan_on(large, [dataclasses.replace(node, cards=node.cards[1:])], tensor_parallel_size=4)
    assert [rank.device for rank in plan.stages[0].ranks] == ["4", "5", "6", "7"]


def test_a_card_that_something_else_has_filled_is_passed_over(small):
    (node,) = read_fleet("3xascend-910b")
    full = dataclasses.replace(node.cards[0], capacity=20 * GIB)
    plan = plan_on(small, [dataclasses.replace(node, cards=(full, *node.cards[1:]))], tensor_parallel_size=2)
    assert [rank.device for rank in plan.stages[0].ranks] == ["1", "2"]


def test_a_pipeline_gives_fewer_layers_to_the_part_that_holds_the_ends(large):
    ranks = plan_on(large, "3xnvidia-h100", pipeline_parallel_size=3).stages[0].ranks
    assert [rank.layers for rank in ranks] == [(0, 26), (26, 53), (53, 80)]
    assert sum(rank.weights for rank in ranks) == 2 * 70_553_706_496


def test_hosts_form_a_pipeline_only_if_one_is_too_small(small):
    assert degrees(plan_on(small, hosts(8, 8, memory=64 * GIB), max_model_len=4096)) == (1, 1, 1)
    assert degrees(plan_on(small, hosts(8, 8, memory=12 * GIB), max_model_len=4096)) == (1, 2, 1)


@pytest.mark.parametrize(
    ("flags", "problem", "first_fix"),
    [
        ("1xnvidia-h100 --max-model-len 200000", "the model has 131072 positions", "--max-model-len 131072"),
        (
            "12xnvidia-h100 -tp 12",
            "valid sizes are 1, 2, 3, 4, 5, 6, 7, 8, 16, 32.",
            "--tensor-parallel-size 1 --replicas 12",
        ),
        (
            "2xascend-910b -tp 4",
            "needs 4 cards of one kind; available: 2 ascend-910b",
            "--tensor-parallel-size 1 --replicas 2",
        ),
        (
            "2xnvidia-t4 -dp 2 --max-model-len 4096",
            "15.0 GiB of weights",
            "--tensor-parallel-size 2 --data-parallel-size 1",
        ),
        ("1xnvidia-t4 --max-model-len 4096", "15.0 GiB of weights", "--quantization int8"),
        ("1xnvidia-h100 --gpu-memory-utilization 0.1", "It may use 7.9 GiB", "--gpu-memory-utilization 1.0"),
        ("1xnvidia-h100 --device ascend", "the fleet has only cpu, nvidia-h100", "--device auto"),
    ],
)
def test_refusals_name_the_cause_and_every_fix_works(small, flags, problem, first_fix):
    arguments = [small, "--json", "--fleet", *flags.split()]
    code, output = command(*arguments)
    plan = json.loads(output)
    assert code == 1 and not plan["fits"] and problem in plan["problems"][0]
    assert " ".join(plan["fixes"][0]["args"]) == first_fix
    assert [command(*arguments, *fix["args"])[0] for fix in plan["fixes"]] == [0] * len(plan["fixes"])


def test_a_damaged_model_is_a_problem_in_the_plan(tmp_path):
    code, output = command(config_only(tmp_path, LLAMA_8B | {"hidden_act": "relu"}), "--json")
    assert code == 1 and "hidden_act" in json.loads(output)["problems"][0]


def test_the_profile_run_finds_a_shape_error_that_only_a_large_step_has(small, monkeypatch):
    attend = Attention.__call__
    monkeypatch.setattr(
        Attention, "__call__", lambda self, x, *rest: attend(self, x, *rest) + torch.empty_like(x[:1000])
    )
    assert plan_on(small, "1xnvidia-h100", max_num_batched_tokens=1000).fits
    (problem,) = plan_on(small, "1xnvidia-h100").problems
    assert "fails on a request of 131072 tokens" in problem and "1000" in problem


MIXTURE = {"model_type": "qwen3_moe", "vocab_size": 50_000, "hidden_size": 2048, "num_hidden_layers": 13}
MIXTURE |= {"num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 128, "max_position_embeddings": 4096}
MIXTURE |= {
    "num_experts": 10,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 4000,
    "mlp_only_layers": [0],
    "dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return open_model(str(config_only(tmp_path_factory.mktemp("moe"), MIXTURE)))


@st.composite
def fleets(draw):
    kinds = st.tuples(st.integers(1, 4), st.sampled_from(["ascend-910b", "kunlun-p800"]))
    fleet = read_fleet("+".join(f"{count}x{card}" for count, card in draw(st.lists(kinds, min_size=1, max_size=2))))
    spare = st.sampled_from([0.5, 2, 3, 5, 9])
    return [
        dataclasses.replace(
            node,
            cards=tuple(dataclasses.replace(c, capacity=c.card.reserve + int(draw(spare) * GIB)) for c in node.cards),
        )
        for node in fleet
    ]


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "tensor_parallel_size": st.integers(1, 5),
        "pipeline_parallel_size": st.integers(1, 3),
        "data_parallel_size": st.just(2),
        "enable_expert_parallel": st.booleans(),
        "max_model_len": st.sampled_from([4096, 5000]),
    },
)


@settings(max_examples=40)
@given(fleets(), OPTIONS)
def test_no_accepted_plan_overfills_a_card_and_every_fix_fits(mixture, fleet, options):
    first = make_plan("m", mixture, fleet, Options(**options))
    assert first.fits != bool(first.problems) and not (first.fits and first.fixes)
    fixed = [make_plan("m", mixture, fleet, Options(**with_flags(options, fix.args))) for fix in first.fixes]
    free = {(node.name, each.id): each.capacity - each.card.reserve for node in fleet for each in node.cards}
    for plan in fixed + [first] * first.fits:
        assert plan.fits
        stage = plan.stages[0]
        slots = [(rank.node, rank.device) for rank in stage.ranks]
        assert len(set(slots)) == len(slots) and len({rank.card.platform for rank in stage.ranks}) == 1
        for rank, slot in zip(stage.ranks, slots, strict=True):
            assert max(rank.load_peak, rank.weights + rank.cache + rank.activations) <= free[slot]
        assert (
            stage.limits.max_model_len <= stage.cache_tokens <= stage.limits.max_model_len * stage.limits.max_num_seqs
        )
        parts = stage.ranks[: stage.parallel.world_size : stage.parallel.layer_size]
        assert [layer for rank in parts for layer in range(*rank.layers)] == list(range(13))
