"""What the planner does with its predictions: ranking, suggestions and the fewest cards."""

import json
from dataclasses import replace

import pytest
import yaml

import polystage
from benchmarks.published import DEEPSEEK_V3
from polystage.cluster.launch.planning import plan_or_problem
from polystage.models.registry import open_model
from polystage.placement import memory_estimate, speed_report, step_work
from polystage.placement.fewest_cards import fewest_cards
from polystage.placement.fleet import read_fleet
from polystage.placement.load import Load
from polystage.placement.options import Options
from polystage.placement.pin import Pin
from polystage.placement.planner import make_plan
from polystage.placement.rank_layout import pools
from polystage.platforms.errors import PolystageError
from polystage.platforms.host_speed import HostSpeed
from polystage.platforms.parallel_config import ParallelConfig
from tests.support.plans import LLAMA_8B, command, config_only, with_flags

SHORT = {"max_position_embeddings": 9000}  # a profile run's time grows with the context
QWEN3_235B = {"model_type": "qwen3_moe", "torch_dtype": "bfloat16", "vocab_size": 151_936, "hidden_size": 4096}
QWEN3_235B |= {"num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_235B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("8b"), LLAMA_8B | SHORT)


@pytest.fixture(scope="module")
def llama(folder):
    return open_model(str(folder))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return open_model(str(config_only(tmp_path_factory.mktemp("v3"), DEEPSEEK_V3 | SHORT)))


def planned(model, fleet, **options):
    """The main stage and the report, which is None if it does not fit."""
    nodes = read_fleet(str(fleet))
    plan = make_plan("m", model, nodes, Options(**options), fixes=False)
    return plan.stages and plan.main, speed_report.speed_report(plan, model, nodes)


def pinned(stages):
    return {name: Pin(settings) for name, settings in stages.items()}


@pytest.fixture
def runs(monkeypatch):
    """The number of profile runs, and of one-row traces."""
    counts = {"profile_run": 0, "profile_call": 0}

    def count(module, name):
        def counted(*args, run=getattr(module, name), **settings):  # noqa: B008
            counts[name] += 1
            return run(*args, **settings)

        monkeypatch.setattr(module, name, counted)

    count(memory_estimate, "profile_run"), count(step_work, "profile_call")
    return counts


def test_384_cards_take_few_profile_runs_and_the_suggested_split_fits(deepseek, runs):
    stage, report = planned(deepseek, "384xascend-910b")
    assert runs["profile_run"] <= 4 and runs["profile_call"] <= 12
    assert stage.parallel.data > 1 and len(stage.ranks) == 384
    drafts, split = report.suggestions
    assert json.loads(drafts.args[1])["method"] == "mtp"
    _, apart = planned(deepseek, "384xascend-910b", pins=pinned(split.stages))
    assert apart.loaded.tokens_per_second == pytest.approx(split.prediction.tokens_per_second, rel=0.05)
    assert apart.loaded.tokens_per_second > 1.1 * report.loaded.tokens_per_second


def test_serving_with_nothing_to_choose_predicts_nothing(folder, runs, monkeypatch):
    monkeypatch.setattr(speed_report, "host_speed", lambda: pytest.fail("the host was measured"))
    assert plan_or_problem(str(folder), Options(tensor_parallel_size=2), None, "8xnvidia-h100").fits
    assert runs == {"profile_run": 2, "profile_call": 0}  # with the card's kernels, and with the references
    plan_or_problem(str(folder), Options(device="cpu"), None, None)
    assert not runs["profile_call"]


@pytest.mark.parametrize(("load", "tensor"), [(Load(), 1), (Load(1, 100, 500), 4)])
def test_no_layout_is_predicted_to_be_much_faster_than_the_chosen_one(llama, load, tensor):
    stage, chosen = planned(llama, "4xnvidia-h100", load=load)
    assert stage.parallel.tensor == tensor
    for ranks, parts in ((1, 1), (2, 1), (4, 1), (2, 2)):
        sizes = {"tensor_parallel_size": ranks, "pipeline_parallel_size": parts, "replicas": 4 // (ranks * parts)}
        other = planned(llama, "4xnvidia-h100", load=load, **sizes)[1]
        assert other.loaded.tokens_per_second <= 1.1 * chosen.loaded.tokens_per_second


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return open_model(str(config_only(tmp_path_factory.mktemp("235b"), QWEN3_235B | SHORT)))


@pytest.mark.parametrize("fleet", ["16xkunlun-p800", "16xascend-910b"])
def test_attention_groups_are_chosen_for_a_small_gain_only_at_a_stated_load(qwen, fleet):
    (default, assumed), (fastest, stated) = (planned(qwen, fleet, load=Load(each)) for each in (0, 1024))
    assert assumed.loaded.load == stated.loaded.load
    assert default.parallel.data == 1 < fastest.parallel.data
    assert 1.1 < stated.loaded.tokens_per_second / assumed.loaded.tokens_per_second < 1.7


def test_a_second_replica_is_given_up_for_a_small_gain_only_at_a_stated_load(tmp_path):
    small = open_model(str(config_only(tmp_path, QWEN3_235B | SHORT | {"num_hidden_layers": 4, "vocab_size": 1024})))
    assert [planned(small, "2xascend-910b", load=Load(each))[0].replicas for each in (0, 128)] == [2, 1]


def test_an_autoscaled_stage_gets_the_most_replicas_whatever_the_load(llama):
    assert planned(llama, "4xnvidia-h100", load=Load(1, 100, 500), min_replicas=1)[0].replicas == 4


def test_attention_groups_that_share_experts_keep_to_one_node():
    (pool,) = pools(read_fleet("2xascend-910b+6xascend-910b+4xascend-910b"), Options())
    layout = pool.layout(ParallelConfig(2, data=2, expert_parallel=True), 2)
    assert [slot.node.name for slot in layout.slots] == ["node-1"] * 4 + ["node-2"] * 4


def test_a_fleets_network_slows_only_the_groups_that_cross_it(llama, tmp_path):
    def speed(network, tensor):
        nodes = [{"card": "nvidia-h100", "cards": 2, "count": 2, "network": network}]
        (path := tmp_path / "fleet.yaml").write_text(yaml.dump({"version": 1, "nodes": nodes}))
        return planned(llama, path, tensor_parallel_size=tensor, load=Load(8))[1].loaded.tokens_per_second

    assert speed("8 Gb/s", 4) == speed("1 GB/s", 4) < speed("800 Gbps", 4) / 3
    assert speed("8 Gb/s", 2) == speed("800 Gb/s", 2)
    with pytest.raises(PolystageError, match=r"line \d: network must be a rate with its unit"):
        speed(100, 2)


@pytest.mark.parametrize("limits", [{}, {"max_ttft_ms": 1500, "max_tpot_ms": 50}])
def test_the_fewest_cards_carry_the_load_and_one_fewer_do_not(llama, limits):
    load = Load(64, 8000, 500, **limits)
    (found,) = fewest_cards("m", llama, Options(load=load), "ascend-910b")
    flags = with_flags({"load": load, "pins": pinned(found.stages)}, found.args)
    assert planned(llama, f"{found.count}xascend-910b", **flags)[1].loaded == found.prediction
    assert found.prediction.carries and found.count * 56 * 2**30 > 16e9 + 64 * 8500 * 131_072
    assert not planned(llama, f"{found.count - 1}xascend-910b", load=load, max_model_len=8500)[1].loaded.carries


def test_a_tight_limit_on_each_token_is_met_with_a_prefill_stage(deepseek):
    load = Load(512, 4000, 500, max_tpot_ms=100)
    (found,) = fewest_cards("m", deepseek, Options(quantization="w8a8", load=load), "ascend-910b")
    assert list(found.stages) == ["prefill", "language"] and found.prediction.tpot <= 0.1
    assert found.prediction.ttft < 10  # the limit is not met by leaving most requests to wait for prefill


def test_the_command_shows_cards_side_by_side(folder):
    words = folder, "--cards", "nvidia-t4,nvidia-h100", "--concurrency", 8, "--max-tpot-ms", 10
    code, said = command(*words)
    assert code == 0 and "1xnvidia-h100" in said and "nvidia-t4: No layout" in said and "not measurements" in said


def test_the_plan_names_its_load_as_text_and_as_json(folder):
    code, said = command(folder, "--fleet", "1xnvidia-h100")
    assert code == 0 and "Predicted speed for 1,024 tokens in and 256 out" in said and "64 requests at once" in said
    found = polystage.plan(folder, fleet="1xnvidia-h100", concurrency=4, output_tokens=10, max_ttft_ms=1)["prediction"]
    assert (found["concurrency"], found["prompt_tokens"], found["within_limits"]) == (4, 1024, False)
    assert found["tokens_per_second"] == pytest.approx(4e4 / (found["ttft_ms"] + 9 * found["tpot_ms"]), rel=0.01)
    assert 16e9 / 3.35e9 < found["alone"]["tpot_ms"] < found["tpot_ms"]


def test_only_this_machines_cpu_and_listed_cards_have_predictions(tiny, llama, monkeypatch):
    monkeypatch.setattr(speed_report, "host_speed", lambda: HostSpeed(10, 0.1))
    assert polystage.plan(tiny("llama"), device="cpu")["prediction"]["concurrency"] == 16
    assert polystage.plan(tiny("llama"), fleet="1xcpu")["prediction"] is None
    (node,) = read_fleet("2xnvidia-h100")
    unlisted = [replace(node, cards=tuple(replace(each, card=replace(each.card, speed=None)) for each in node.cards))]
    plan = make_plan("m", llama, unlisted, Options())
    assert plan.fits and speed_report.speed_report(plan, llama, unlisted) is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"concurrency": 0}, "--concurrency must be a whole number from 1"),
        ({"prompt_tokens": 1.5}, "--prompt-tokens must be a whole number"),
        ({"max_tpot_ms": float("nan")}, "--max-tpot-ms must be milliseconds above 0"),
        ({"draft_acceptance": 70}, "--draft-acceptance must be a number from 0 to 1"),
        ({"cards": "all"}, "Give --concurrency"),
        ({"cards": "ascend-901b", "concurrency": 1}, "Did you mean ascend-910b?"),
        ({"cards": "all", "concurrency": 1, "fleet": "1xcpu"}, "Leave out --fleet"),
        ({"cards": "all", "concurrency": 1, "replicas": 2}, "chooses the device and the parallel sizes"),
        ({"cards": "all", "concurrency": 1, "min_replicas": 2}, "Leave out --min-replicas"),
        ({"cards": "all", "concurrency": 1, "prompt_tokens": 9000}, "do not fit the context of 9,000"),
    ],
)
def test_a_bad_load_is_refused(folder, flags, words):
    with pytest.raises(PolystageError, match=words):
        polystage.plan(folder, **flags)
