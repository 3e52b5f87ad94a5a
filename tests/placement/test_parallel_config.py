import itertools

import pytest

from polystage.placement.deployment import deployment_text
from polystage.placement.fleet import read_fleet
from polystage.platforms.parallel_config import Coordinates, ParallelConfig
from tests.support.plans import plan_on

FLEET = "8xnvidia-a100"


def layout(plan):
    assert plan.fits, plan.problems
    return plan.main.parallel, plan.main.replicas


def written(tmp_path, folder, version, stage):
    path = tmp_path / "deployment.yaml"
    path.write_text(f"version: {version}\nmodels: [{{model: {folder}, stages: {{language: {{{stage}}}}}}}]")
    return path


def test_ranks_are_numbered_with_the_tensor_axis_innermost():
    parallel = ParallelConfig(tensor=2, pipeline=2, data=3, expert_parallel=True)
    expected = [Coordinates(p, d, 0, t) for p, d, t in itertools.product(range(2), range(3), range(2))]
    assert [parallel.coordinates(rank) for rank in range(24)] == expected * 2
    assert parallel.groups("data", "tensor") == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
    assert parallel.group(9, "data") == [7, 9, 11] and parallel.group(9, "pipeline", "tensor") == [2, 3, 8, 9]
    assert (parallel.world_size, parallel.expert) == (12, 6)


@pytest.mark.parametrize(
    ("model", "flags", "parallel", "replicas"),
    [
        ("qwen3-moe", {"enable_expert_parallel": True}, ParallelConfig(2, data=2, expert_parallel=True), 1),
        ("qwen3-moe", {"enable_expert_parallel": True, "replicas": 2}, ParallelConfig(2, 1, 2, 1, True), 2),
        ("qwen3-moe", {}, ParallelConfig(2), 2),
        ("llama", {"enable_expert_parallel": True}, ParallelConfig(2), 2),
    ],
)
def test_data_parallel_groups_are_replicas_unless_they_share_experts(tiny, tmp_path, model, flags, parallel, replicas):
    plan = plan_on(tiny(model), FLEET, tensor_parallel_size=2, data_parallel_size=2, **flags)
    assert layout(plan) == (parallel, replicas)
    shown = plan.as_json()["stages"][0]
    assert (shown["data_parallel"], shown["replicas"]) == (len(shown["ranks"]) // 2, replicas)
    (path := tmp_path / "written.yaml").write_text(deployment_text([plan], read_fleet(FLEET)))
    assert layout(plan_on(path, FLEET)) == (parallel, replicas)


@pytest.mark.parametrize(("version", "groups", "replicas"), [(1, 1, 2), (2, 2, 1)])
def test_a_file_of_version_1_keeps_its_replicas(tiny, tmp_path, version, groups, replicas):
    stage = "data_parallel_size: 2, tensor_parallel_size: 2, enable_expert_parallel: true"
    plan = plan_on(written(tmp_path, tiny("qwen3-moe"), version, stage), FLEET)
    assert layout(plan) == (ParallelConfig(2, data=groups, expert_parallel=True), replicas)


@pytest.mark.parametrize(("key", "flag"), itertools.product(("replicas", "data_parallel_size"), repeat=2))
def test_either_flag_for_replicas_beats_either_key(tiny, tmp_path, key, flag):
    assert plan_on(written(tmp_path, tiny("llama"), 2, f"{key}: 2"), FLEET, **{flag: 3}).main.replicas == 3
    pinned = plan_on(written(tmp_path, tiny("llama"), 2, f"{key}: 2, cards: [5, 7]"), FLEET, **{flag: 2})
    assert [rank.device for rank in pinned.main.ranks] == ["5", "7"]


def test_more_ranks_than_experts_are_refused(tiny):
    plan = plan_on(tiny("qwen3-moe"), "32xnvidia-a100", data_parallel_size=32, enable_expert_parallel=True)
    assert "over 32 ranks, which leaves some with none" in plan.problems[0]
