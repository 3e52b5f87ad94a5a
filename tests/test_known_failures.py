"""Deployments that have failed on other servers, planned at real size, and served at a tiny one."""

import functools

import pytest
import torch

from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.cards import GIB
from tests.support.engines import prompt
from tests.support.ernie import write_paddle
from tests.support.plans import plan_on, real_config
from tests.support.processes import Served
from tests.support.real_sizes import CONFIGS, write_configs
from tests.support.tiny import greedy, reference

ERNIE = "ERNIE-4.5-300B-A47B-FP8-Paddle"
ERNIE_SIZES = {"tensor_parallel_size": 4, "max_model_len": 32_768, "max_num_seqs": 32}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A function from a model's name to a folder with its configs and no weights."""
    return functools.cache(lambda name: write_configs(tmp_path_factory.mktemp("real"), name))


def helios_on(real, fleet, **options):
    plan = plan_on(real("Helios-Distilled"), fleet, **options)
    return plan, {stage.name: stage for stage in plan.stages}


def test_helios_fits_one_910b_with_its_decoders_peak_counted(real):
    plan, stages = helios_on(real, "1xascend-910b")
    (denoiser,), (decoder,) = stages["denoiser"].ranks, stages["decoder"].ranks
    assert plan.fits and denoiser.place == decoder.place and not stages["decoder"].tile
    assert denoiser.weights == pytest.approx(28.62e9, rel=0.005)
    assert decoder.activations == pytest.approx(19_900 * 832 * 512, rel=0.02)
    assert any(note.startswith("Stage text is on the CPU") for note in plan.notes)


def test_helios_tiles_to_allow_1024_squared_and_splits_by_tensor_to_fit_smaller_cards(real):
    plan, stages = helios_on(real, "1xascend-910b", max_video_size="1024x1024")
    assert plan.fits and stages["decoder"].tile == 512 and any("in tiles" in note for note in plan.notes)
    plan, stages = helios_on(real, "2xascend-910b-32g")
    assert plan.fits and plan.main.parallel.tensor == 2 and not stages["decoder"].ranks[0].card.host


def test_helios_is_refused_on_one_small_card_with_a_fix_that_rounds_the_text_encoder_too(real):
    plan, _ = helios_on(real, "1xascend-910b-32g")
    assert "26.7 GiB of weights" in plan.problems[0] and plan.fixes[0].args == ["--quantization", "int8"]
    plan, stages = helios_on(real, "1xascend-910b-32g", quantization="int8")
    assert plan.fits and [each.weight_format for each in stages.values()] == ["int8", "float32", "int8", "float32"]


def test_ernie_in_fp8_fits_four_p800s(real):
    plan = plan_on(real(ERNIE), "8xkunlun-p800", **ERNIE_SIZES)
    (stage,) = plan.stages
    assert plan.fits and (stage.dtype, stage.weight_format) == ("bfloat16", "fp8")
    assert [rank.device for rank in stage.ranks] == ["0", "1", "2", "3"]
    for rank in stage.ranks:
        assert rank.weights == pytest.approx(70.2 * GIB, rel=0.002)
        assert rank.cache == stage.cache_tokens * 221_184 // 4
    assert any(f"holds {stage.cache_tokens:,} tokens" in note for note in plan.notes)


def test_ernie_is_refused_expanded_on_four_with_fixes_that_lose_nothing(real):
    plan = plan_on(real(ERNIE), "8xkunlun-p800", quantization="none", **ERNIE_SIZES)
    assert "139.5 GiB of weights" in plan.problems[0]
    on_all_eight = ["--tensor-parallel-size", "8", "--enable-expert-parallel"]
    assert [fix.args for fix in plan.fixes[:2]] == [on_all_eight, ["--quantization", "auto"]]


def test_ernie_spans_two_nodes_of_910bs(real):
    plan = plan_on(real(ERNIE), "16xascend-910b")
    (stage,) = plan.stages
    assert plan.fits and (stage.parallel.tensor, stage.parallel.pipeline, stage.weight_format) == (8, 2, "bfloat16")
    assert [rank.node for rank in stage.ranks] == ["node-0"] * 8 + ["node-1"] * 8
    assert sum(rank.weights for rank in stage.ranks) == pytest.approx(599.0e9, rel=0.002)


def test_glm_fits_one_910b_with_its_tower_on_the_same_card(real):
    plan = plan_on(real("GLM-4.6V-Flash"), "1xascend-910b")
    (tower,), (decoder,) = (stage.ranks for stage in plan.stages)
    assert plan.fits and plan.main.limits.max_model_len == 131_072 and tower.place == decoder.place == ("node-0", "0")
    assert tower.weights + decoder.weights == pytest.approx(2 * 10_292_777_472, rel=1e-4)
    assert tower.weights == pytest.approx(2 * 892_498_432, rel=2e-3)
    assert decoder.cache == plan.main.cache_tokens * 40_960
    assert 0 <= tower.headroom == decoder.headroom == decoder.capacity - tower.claim - decoder.claim


@pytest.mark.parametrize("asked", ["bfloat16", "float16"])
def test_spark_runs_in_float32_on_a_t4_and_says_so(real, asked):
    plan = plan_on(real("Spark-TTS-0.5B"), "1xnvidia-t4", dtype=asked)
    assert plan.fits and {(stage.dtype, stage.ranks[0].device_name) for stage in plan.stages} == {
        ("float32", "nvidia:0")
    }
    assert plan.main.ranks[0].weights == pytest.approx(2.03e9, rel=0.005)
    assert any("language computes in float32" in note and "fails in float16" in note for note in plan.notes)


def test_drama_splits_over_two_910bs_with_the_codec_on_the_second(real):
    plan = plan_on(real("drama-3"), "2xascend-910b")
    main = plan.main
    assert plan.fits and (main.parallel.tensor, main.parallel.expert, main.weight_format) == (2, 2, "bfloat16")
    assert [[rank.device for rank in stage.ranks] for stage in plan.stages] == [["1"], ["0", "1"], ["1"]]
    assert all(rank.headroom >= 0 for stage in plan.stages for rank in stage.ranks)


def test_drama_fits_one_910b_with_its_experts_in_eight_bits(real):
    plan = plan_on(real("drama-3"), "1xascend-910b")
    assert plan.fits and plan.main.weight_format == "fp8" and plan.main.limits.max_model_len >= 8192 + 1300
    assert {rank.device_name for stage in plan.stages for rank in stage.ranks} == {"ascend:0"}


@pytest.mark.parametrize("name", CONFIGS)
def test_our_configs_describe_the_published_models(real, name):
    def described(stage):
        size = (
            None if stage.kind == "token" else stage.build(ModelContext(torch.device("meta"), torch.float32))[1].nbytes
        )
        return stage.name, stage.declared_dtype, stage.quantization, getattr(stage, "spec", None), size

    theirs, ours = (open_model(str(folder(name))).stages.values() for folder in (real_config, real))
    assert list(map(described, ours)) == list(map(described, theirs))


@pytest.mark.drill
def test_a_tiny_ernie_in_fp8_is_served_on_simulated_p800s(tmp_path):
    paddle, exact = write_paddle(tmp_path)
    # Cards with so little room that, as with the real model, the weights must stay in FP8.
    flags = {"tensor_parallel_size": 4, "max_model_len": 64, "max_num_seqs": 2, "dtype": "float32"}
    expanded = plan_on(paddle, "8xkunlun-p800", **flags).stages[0].ranks[0]
    share = (expanded.peak - expanded.cache // 2 - 1) / expanded.capacity
    arguments = [each for name, value in flags.items() for each in (f"--{name.replace('_', '-')}", value)]
    arguments += ["--gpu-memory-utilization", share, "--enable-chunked-prefill", "--enable-output-caching"]
    # Without card 0, only cards 4 to 7 make a set of four, although Ray would hand out card 1 first.
    (tmp_path / "fleet.yaml").write_text("version: 1\nnodes: [{card: kunlun-p800, cards: [1, 2, 3, 4, 5, 6, 7]}]")
    with Served(paddle, "--simulate", tmp_path / "fleet.yaml", "--no-warm-spares", *arguments) as server:
        assert server.ready().plan()["stages"][0]["weight_format"] == "fp8"
        assert [rank["device"] for rank in server.ranks()] == [f"kunlun:{card}" for card in range(4, 8)]
        assert server.complete(prompt(30), 12) == greedy(reference(exact), prompt(30), 12)
