"""Placing several stages, by the planner and by a deployment file."""

import dataclasses
import functools
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.models.registry import open_model
from polystage.placement.fleet import read_fleet
from polystage.placement.options import Options
from polystage.placement.planner import make_plan
from polystage.placement.replan import Occupancy, replan
from polystage.platforms.cards import GIB
from tests.support.plans import command, config_only, hosts, plan_on, with_flags

TEXT = {"vocab_size": 50_000, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12}
TEXT |= {"num_attention_heads": 16, "max_position_embeddings": 4096, "model_type": "llama"}
TOWER = {"hidden_size": 2048, "intermediate_size": 30_000, "num_hidden_layers": 2, "image_size": 512, "patch_size": 16}
opened = functools.cache(open_model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """1.9 GiB of decoder and 0.6 of tower."""
    config = {"model_type": "idefics3", "dtype": "bfloat16", "text_config": TEXT, "vision_config": TOWER}
    return config_only(tmp_path_factory.mktemp("seeing"), config)


def places(plan):
    assert plan.fits, plan.problems
    return {stage.name: [f"{rank.node} {rank.device_name}" for rank in stage.ranks] for stage in plan.stages}


def with_room(description, *rooms):
    rooms = iter(rooms)

    def shrunk(device):
        return dataclasses.replace(device, capacity=device.card.reserve + int(next(rooms) * GIB))

    return [dataclasses.replace(node, cards=tuple(map(shrunk, node.cards))) for node in read_fleet(description)]


@pytest.mark.parametrize(
    ("fleet", "flags", "tower"),
    [
        ("2xascend-910b", {"tensor_parallel_size": 2}, ["node-0 ascend:1"]),
        ("3xascend-910b", {"tensor_parallel_size": 2}, ["node-0 ascend:2"]),
        ("2xascend-910b", {}, ["node-0 ascend:0", "node-0 ascend:1"]),
        ("1xascend-910b+1xnvidia-t4", {}, ["node-1 nvidia:0"]),
        ("1xascend-910b+1xnvidia-t4", {"device": "ascend"}, ["node-0 ascend:0"]),
        (with_room("1xascend-910b", 3), {}, ["node-0 cpu"]),
    ],
)
def test_the_tower_takes_an_idle_card_or_shares_one_or_goes_to_the_cpu(folder, fleet, flags, tower):
    assert places(plan_on(folder, fleet, **flags))["vision"] == tower


def test_stages_on_one_cpu_take_turns_unless_there_are_replicas(folder):
    tower, decoder = plan_on(folder, hosts(4)).stages
    assert tower.turns == decoder.turns is not None and tower.ranks[0].threads == decoder.ranks[0].threads == 4
    stages = plan_on(folder, hosts(4), data_parallel_size=2).stages
    assert [(stage.turns, rank.threads) for stage in stages for rank in stage.ranks] == [
        (None, 2),
        (None, 1),
        (None, 1),
    ]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0.5, 1.5, 3, 6, 9]), min_size=1, max_size=3), st.integers(0, 3), st.booleans())
def test_no_card_is_overfilled_by_the_stages_together_and_every_fix_fits(folder, rooms, tensor, on_cards):
    fleet, model = with_room(f"{len(rooms)}xascend-910b", *rooms), opened(str(folder))
    options = {"tensor_parallel_size": tensor or None, "device": "ascend" if on_cards else "auto"}
    first = make_plan("m", model, fleet, Options(**options))
    fixed = [make_plan("m", model, fleet, Options(**with_flags(options, fix.args))) for fix in first.fixes]
    for plan in fixed + [first] * first.fits:
        used = Counter()
        for rank in (rank for stage in plan.stages for rank in stage.ranks if not rank.card.host):
            used[int(rank.device)] += rank.weights + rank.cache + rank.activations + rank.card.reserve
        assert plan.fits and len(plan.stages) == 2
        assert all(size <= fleet[0].cards[card].capacity for card, size in used.items())


@pytest.mark.parametrize("first", [0, 1])
def test_stages_that_lose_their_card_both_find_room_on_the_next(folder, first):
    fleet = with_room("1xascend-910b+1xascend-910b", 9, 9)
    plan = plan_on(folder, fleet[:1])
    one = replan(plan, plan.stages[first], fleet[1:], Occupancy(displaced={"vision"}))
    other = replan(plan, plan.stages[1 - first], fleet[1:], Occupancy((one,)))
    assert one.cards == other.cards == {("node-1", "0")}
    assert one.ranks[0].claim + other.ranks[0].claim <= fleet[1].cards[0].capacity


def written(folder, tmp_path, stages="", flags=""):
    text = f"version: 1\nmodels:\n  - model: {folder}\n    {flags}\n    stages:\n" if stages else flags
    (tmp_path / "deployment.yaml").write_text(text + "".join(f"      {line}\n" for line in stages.splitlines()))
    return tmp_path / "deployment.yaml"


def test_a_file_pins_each_stage_and_a_flag_beats_it(folder, tmp_path):
    stages = "language: {cards: [1, 2], node: node-0, tensor_parallel_size: 2, dtype: float32}\n"
    stages += "vision: {cards: {node-0: [1, 3]}, dtype: float16, quantization: int8}"
    path, fleet = written(folder, tmp_path, stages, "max_model_len: 1000"), "4xascend-910b+2xnvidia-t4"
    plan = plan_on(path, fleet)
    assert places(plan) == {
        "vision": ["node-0 ascend:3", "node-0 ascend:1"],
        "language": ["node-0 ascend:1", "node-0 ascend:2"],
    }
    assert [(stage.dtype, stage.weight_format) for stage in plan.stages] == [("float16", "int8"), ("float32",) * 2]
    assert plan.main.limits.max_model_len == 1000 and [rank.shares_with for rank in plan.main.ranks] == [["vision"], []]
    plan = json.loads(command(path, "--fleet", fleet, "--json", "-tp", 4, "--dtype", "auto", "--max-model-len", 99)[1])
    assert [(each["dtype"], len(each["ranks"])) for each in plan["stages"]] == [("bfloat16", 2), ("bfloat16", 4)]
    assert plan["stages"][1]["max_model_len"] == 99


def test_a_stages_own_share_of_a_card_is_not_charged_for_its_neighbours(folder, tmp_path):
    plan = plan_on(written(folder, tmp_path, "language: {gpu_memory_utilization: 0.05}"), "1xascend-910b")
    (tower,), (decoder,) = (stage.ranks for stage in plan.stages)
    assert (
        plan.fits and tower.place == decoder.place and decoder.peak == pytest.approx(0.05 * decoder.capacity, rel=0.01)
    )


@pytest.mark.parametrize("fleet", ["3xascend-910b -tp 2", "10xascend-910b -pp 5", "1xkunlun-p800+1xnvidia-t4", "2xcpu"])
def test_a_written_plan_plans_the_same(folder, tmp_path, fleet):
    fleet, *flags = fleet.split()
    flags += ["--hang-timeout", 7, "--mm-processor-kwargs", '{"do_image_splitting": false}', "-o", tmp_path / "a.yaml"]
    flags += ["--seed", 2**63 - 1]
    first = json.loads(command(folder, "--fleet", fleet, "--json", *flags)[1])
    again = json.loads(command(tmp_path / "a.yaml", "--fleet", fleet, "--json", "-o", tmp_path / "b.yaml")[1])
    assert first["fits"] and (again["model"], again["stages"]) == (first["model"], first["stages"])
    assert (tmp_path / "a.yaml").read_text() == (tmp_path / "b.yaml").read_text()
    assert plan_on(tmp_path / "a.yaml", fleet).options.hang_timeout == 7
    assert plan_on(tmp_path / "a.yaml", fleet).options.seed == 2**63 - 1


@pytest.mark.parametrize(
    ("stages", "line", "words"),
    [
        ("vison:\n  dtype: float16", 6, "no stage vison. Did you mean vision?"),
        ("vision:\n  dtpye: float16", 7, "the key dtpye is unknown. Did you mean dtype?"),
        ("vision:\n  dtype: int8", 7, "dtype int8 is unknown"),
        ("vision:\n  tensor_parallel_size: 2", 7, "runs whole on one device"),
        ("vision:\n  device: cpu\n  cards: [0]", 8, "device is cpu has no cards"),
        ("vision:\n  cards: [0]", 7, "both node-0 and node-1 have those cards"),
        ("vision:\n  device: nvidia\n  cards: [3]", 8, "no node has the cards 3 of nvidia"),
        ("vision:\n  node: node-7", 7, "no node node-7"),
        ("vision:\n  node: node-0\n  device: nvidia", 8, "node-0 has only ascend-910b, cpu"),
        ("vision: {}\nvision: {}", 7, "given twice"),
        ("language:\n  tensor_parallel_size: 2\n  cards: [1, 2, 3]", 8, "lists 3, but the parallel sizes need 2"),
        ("language:\n  cards: {node-0: [0], node-1: [0]}", 7, "different kinds"),
        ("language:\n  pipeline_parallel_size: 13", 7, "valid sizes are 1 to 12"),
        ("language:\n  enable_expert_parallel: maybe", 7, "must be true or false"),
    ],
)
def test_mistakes_and_conflicts_come_with_their_line(folder, tmp_path, stages, line, words):
    plan = plan_on(path := written(folder, tmp_path, stages), "4xascend-910b+2xnvidia-t4")
    assert plan.problems[0].startswith(f"{path}, line {line}: ") and words in plan.problems[0]
    for fix in plan.fixes:
        assert command(path, "--fleet", "4xascend-910b+2xnvidia-t4", *fix.args)[0] == 0


def test_a_later_version_is_refused(folder, tmp_path):
    (problem,) = plan_on(written(folder, tmp_path, flags="version: 3\nmodels: [{model: a}]"), "cpu").problems
    assert "line 1: this release reads version 1 or 2 only" in problem
