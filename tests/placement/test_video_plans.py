"""Planning a video model."""

import json

import pytest

from tests.support.plans import command, plan_on


@pytest.mark.parametrize(("cards", "sequence", "replicas"), [(1, 1, 1), (4, 3, 1), (8, 3, 2)])
def test_cards_that_the_small_stages_leave_go_to_the_sequence_and_then_to_replicas(tiny, cards, sequence, replicas):
    plan = plan_on(tiny("helios"), f"{cards}xascend-910b", max_video_size="128x128")
    split = plan.main.parallel.tensor, plan.main.parallel.sequence, plan.main.replicas
    assert plan.fits and split == (1, sequence, replicas)


def test_a_plan_written_as_a_deployment_file_plans_the_same(tiny, tmp_path):
    flags = ["-sp", 2, "--quantization", "int8", "--max-video-size", "128x64", "-o", tmp_path / "helios.yaml"]
    first = command(tiny("helios"), "--fleet", "3xascend-910b", "--json", *flags)
    second = command(tmp_path / "helios.yaml", "--fleet", "3xascend-910b", "--json")
    assert first[0] == second[0] == 0 and json.loads(first[1])["stages"] == json.loads(second[1])["stages"]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("helios", {"tensor_parallel_size": 4}, "valid sizes are 1 to 3"),
        ("helios", {"pipeline_parallel_size": 2}, "not for video models"),
        ("helios", {"max_model_len": 100}, "Use --max-video-size"),
        ("llama", {"sequence_parallel_size": 2}, "is for video models"),
    ],
)
def test_flags_that_do_not_apply_are_refused_by_name(tiny, model, options, words):
    assert words in plan_on(tiny(model), "4xascend-910b", **options).problems[0]
