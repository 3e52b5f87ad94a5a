"""Planning prefill and decode on separate replicas."""

import dataclasses
import json

import pytest
import yaml

from polystage.cluster.cli.vllm_flags import translate
from polystage.cluster.storage.provenance import fingerprint_of
from polystage.models.registry import open_model
from polystage.placement import planner
from polystage.placement.deployment import resolve
from polystage.placement.fleet import read_fleet
from polystage.placement.options import Options
from polystage.placement.planner import make_plan
from polystage.placement.replan import Occupancy, replan
from polystage.platforms.cards import GIB
from polystage.platforms.errors import PolystageError
from tests.support.disaggregation import deployment_file
from tests.support.plans import LLAMA_8B, command, config_only, hosts

TP2 = {"tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """2.8 GiB of weights, and 8 KiB of cache for each token."""
    return open_model(str(config_only(tmp_path_factory.mktemp("llama"), LLAMA_8B | {"num_hidden_layers": 2})))


@pytest.fixture
def plan(model, tmp_path):
    def make(fleet, prefill, decode, flags=None, **settings):
        path = deployment_file(tmp_path, model.source.name, prefill, decode, **{"max_model_len": 4096} | settings)
        ((name, options),) = resolve(str(path), Options().with_flags(**flags or {}))
        return make_plan(name, model, read_fleet(fleet) if isinstance(fleet, str) else fleet, options)

    return make


def cards(plan):
    assert plan.fits, plan.problems
    assert [(each.name, each.role) for each in plan.stages] == [("prefill", "prefill"), ("language", "decode")]
    return [" ".join(f"{rank.node[-1]}:{rank.device}" for rank in each.ranks) for each in (plan.prefill, plan.main)]


@pytest.mark.parametrize(
    ("fleet", "prefill", "decode", "expected"),
    [
        ("4xascend-910b", {}, {}, ["0:0", "0:1 0:2 0:3"]),
        ("4xascend-910b", TP2, {}, ["0:0 0:1", "0:2 0:3"]),
        ("4xascend-910b", {}, {"replicas": 1}, ["0:1 0:2 0:3", "0:0"]),
        ("4xascend-910b", {"replicas": 1}, {"cards": [0, 1]}, ["0:2", "0:0 0:1"]),
        ("4xascend-910b", {"cards": [1]}, TP2, ["0:1", "0:0 0:2"]),
        ("2xascend-910b+2xkunlun-p800", {"device": "ascend"}, {}, ["0:0 0:1", "1:0 1:1"]),
        ("2xascend-910b+2xkunlun-p800", {}, {"device": "kunlun"}, ["0:0 0:1", "1:0 1:1"]),
        ("2xascend-910b+2xkunlun-p800", {"device": "kunlun"}, {"replicas": 2}, ["1:0 1:1", "0:0 0:1"]),
    ],
)
def test_each_role_gets_cards_of_its_own(plan, fleet, prefill, decode, expected):
    assert cards(plan(fleet, prefill, decode)) == expected


def test_each_role_has_its_own_sizes_and_the_flags_are_for_decode(plan):
    prefill = {"pipeline_parallel_size": 2, "replicas": 2, "min_replicas": 1, "max_num_batched_tokens": 4096}
    made = plan("6xascend-910b", prefill | {"max_num_seqs": 4}, {}, TP2 | {"max_num_batched_tokens": 256})
    assert [
        (each.parallel.tensor, each.parallel.pipeline, each.replicas, each.least_replicas) for each in made.stages
    ] == [(1, 2, 2, 1), (2, 1, 1, None)]
    assert [each.limits.max_num_batched_tokens for each in made.stages] == [4096, 256]
    assert [(each["role"], each["graphs"]) for each in made.as_json()["stages"]] == [
        ("prefill", False),
        ("decode", True),
    ]


def test_on_cpus_the_roles_take_different_nodes_or_divide_the_cores_of_one(plan):
    apart, together = (plan(fleet, {}, {}) for fleet in (hosts(4, 4, memory=64 * GIB), hosts(4, memory=64 * GIB)))
    assert cards(apart) == ["0:0", "1:0"] and [each.ranks[0].threads for each in apart.stages] == [4, 4]
    assert [(each.turns, each.ranks[0].threads) for each in together.stages] == [(None, 2), (None, 2)]


def test_both_get_the_context_that_the_smaller_can_hold(plan):
    roomy, small = read_fleet("1xascend-910b+1xkunlun-p800")
    prefill, decode = {"device": "kunlun", "max_num_batched_tokens": 256, "max_num_seqs": 4}, {"device": "ascend"}
    rank = plan([roomy, small], prefill, decode).prefill.ranks[0]
    capacity = rank.claim - rank.cache + GIB // 2
    small = dataclasses.replace(small, cards=(dataclasses.replace(small.cards[0], capacity=capacity),))
    made = plan([roomy, small], prefill, decode, max_model_len=None)
    (context,) = {each.limits.max_model_len for each in made.stages}
    assert made.fits and 0 <= made.prefill.cache_tokens - context < context < made.main.cache_tokens
    assert context <= GIB // 2 // 8192 and f"The context is {context} tokens" in " ".join(made.notes)


@pytest.mark.parametrize(
    ("fleet", "prefill", "decode", "words"),
    [
        ("1xascend-910b", {}, {}, "available: 0 ascend-910b"),
        ("3xascend-910b", TP2, TP2, "Stage prefill needs 2 cards of one kind; available: 1 ascend-910b"),
        ("4xascend-910b", {"pipeline_parallel_size": 3}, {}, "line 7: --pipeline-parallel-size is 3"),
        ("1xascend-910b+1xnvidia-t4", {"device": "nvidia"}, {}, "Give both the same dtype, such as float16."),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(plan, monkeypatch, fleet, prefill, decode, words):
    monkeypatch.setattr(planner, "find_fixes", lambda *given: [])  # it plans dozens of variations
    made = plan(fleet, prefill, decode)
    assert not made.fits and words in " ".join(made.problems)


def test_stored_work_is_kept_when_prefill_is_added_unless_that_has_other_weights(tiny, tmp_path):
    def fingerprint(**prefill):
        ((name, options),) = resolve(str(deployment_file(tmp_path, tiny("llama"), prefill, {})), Options())
        return fingerprint_of(open_model(name), options)

    plain = fingerprint_of(open_model(str(tiny("llama"))), Options(served_model_name=str(tiny("llama"))))
    assert plain == fingerprint(replicas=2) != fingerprint(quantization="int8")


def test_only_a_text_model_may_have_a_prefill_stage(tiny, tmp_path):
    code, said = command(deployment_file(tmp_path, tiny("spark"), {}, {}), "--fleet", "2xascend-910b")
    assert code == 1 and "a model that gives speech cannot have a stage prefill" in said


def test_a_plan_written_to_a_file_or_to_helm_values_gives_the_same_plan(model, tmp_path):
    prefill = {"device": "ascend", "max_num_batched_tokens": 1024, "min_replicas": 1, "replicas": 2}
    path = deployment_file(tmp_path, model.source.name, prefill, TP2, max_model_len=4096)
    fleet, pinned, values = ["--fleet", "2xascend-910b+2xkunlun-p800"], tmp_path / "out.yaml", tmp_path / "values.yaml"
    code, said = command(path, *fleet, "-o", pinned, "--helm-values", values)
    assert code == 0 and "Stage prefill: 2 x ascend-910b" in said and "2 x kunlun-p800" in said
    chart = yaml.safe_load(values.read_text())
    assert {each["card"]: each["cards"] for each in chart["workers"].values()} == {"ascend-910b": 2, "kunlun-p800": 2}
    assert [each["memoryGiB"] for each in chart["workers"].values()] == [4 + 2 * (3 + 0.5)] * 2  # Ray, ranks, staging
    values.write_text(yaml.safe_dump({"version": 2, "models": chart["models"]}))
    first, *others = (json.loads(command(each, *fleet, "--json")[1])["stages"] for each in (path, pinned, values))
    assert others == [first, first]


@pytest.mark.parametrize("lost", [0, 1], ids=["prefill", "decode"])
def test_a_role_that_loses_its_node_moves_to_cards_that_the_other_does_not_have(plan, lost):
    fleet = read_fleet("2xascend-910b+2xascend-910b+2xascend-910b")
    small = TP2 | {"max_num_seqs": 1}  # which leaves room on its cards
    made = plan(fleet, small, small)
    stage, other = made.stages[lost], made.stages[1 - lost]
    left = [each for each in fleet if each.name != stage.ranks[0].node]
    found = replan(made, stage, left, Occupancy((other,), reserved=other.cards))
    assert found.cards == {("node-2", "0"), ("node-2", "1")}
    assert (found.name, found.role, found.limits) == (stage.name, stage.role, stage.limits)
    with pytest.raises(PolystageError, match=f"Stage {stage.name} needs"):
        replan(made, stage, left[:1], Occupancy((other,), reserved=other.cards))


def test_another_model_is_planned_beside_both_roles(model, tmp_path):
    alike = {"model": model.source.name, "max_model_len": 4096}
    models = [alike | {"served_model_name": "split", "stages": {"prefill": {}}}, alike]
    (tmp_path / "two.yaml").write_text(yaml.safe_dump({"version": 2, "models": models}))
    code, said = command(tmp_path / "two.yaml", "--fleet", "3xascend-910b", "--json")
    ranks = [rank for each in json.loads(said)["models"] for stage in each["stages"] for rank in stage["ranks"]]
    assert code == 0 and sorted(each["device"] for each in ranks) == ["ascend:0", "ascend:1", "ascend:2"]


def test_vllms_flag_is_refused_with_a_file_that_works(model, tmp_path):
    with pytest.raises(PolystageError) as refusal:
        translate(["--kv-transfer-config", '{"kv_role": "kv_producer"}'], ())
    shown = "version:" + str(refusal.value).partition("version:")[2]
    (tmp_path / "shown.yaml").write_text(shown.replace("MODEL", model.source.name))
    code, said = command(tmp_path / "shown.yaml", "--fleet", "16xascend-910b", "--max-model-len", 4096, "--json")
    assert code == 0 and [each["role"] for each in json.loads(said)["stages"]] == ["prefill", "decode"]
