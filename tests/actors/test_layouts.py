"""In float32, every way of splitting a model gives the tokens of one rank, and so those of transformers."""

import pytest

from benchmarks.ranks import running
from polystage.engine.request import Request, SamplingParams
from tests.support.engines import answers, load_once, make_engine, prompt
from tests.support.plans import hosts, plan_on
from tests.support.real import TOKENS, expected_answers
from tests.support.tiny import GRANITE, SMOL, greedy, reference

SAMPLED = SamplingParams(temperature=0.9, top_p=0.9, seed=3)
REQUESTS = [
    Request("short", prompt(3), 20),
    Request("long", prompt(90, 1), 12),
    Request("sampled", prompt(40, 2), 20, SAMPLED),
    Request("penalised", prompt(20, 3), 20, SamplingParams(repetition_penalty=1.4)),
]


def answers_from_ranks(plan, requests):
    with running(plan) as answer:
        return answer(requests)


def degrees(tensor=1, pipeline=1, experts=False, data=1):
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline, "data_parallel_size": data}
    return sizes | {"enable_expert_parallel": experts}


@pytest.mark.parametrize(
    ("name", "fleet", "split"),
    [
        pytest.param("llama-biased-tied", hosts(2), degrees(2), id="tensor"),
        pytest.param("qwen3", hosts(2), degrees(4), id="replicated key heads"),
        pytest.param("qwen2-wide", hosts(2), degrees(2), id="uneven heads"),
        pytest.param("qwen2-wide", hosts(1, 1, 1), degrees(3), id="three hosts"),
        pytest.param("granite", hosts(1, 1), degrees(2), id="sliced experts on two hosts"),
        pytest.param("qwen3-moe", hosts(2), degrees(4, experts=True), id="seven experts on four ranks"),
        pytest.param("mistral", hosts(2), degrees(pipeline=2), id="uneven pipeline"),
        pytest.param("granite", hosts(2), degrees(pipeline=3), id="a layer a rank"),
        pytest.param("qwen3-moe", hosts(2, 2), degrees(2, 2, True), id="all at once"),
        pytest.param("qwen3-moe", hosts(2, 2), degrees(1, 2, True, data=2), id="attention groups in a pipeline"),
        pytest.param("granite", "2xascend-910b", degrees(2, experts=True), id="simulated HCCL"),
        pytest.param("qwen3-moe", "4xkunlun-p800", degrees(2, 2), id="simulated BKCL"),
        pytest.param("llama", "2xnvidia-t4", degrees(2), id="simulated NCCL"),
    ],
)
def test_tiny_models(tiny, name, fleet, split):
    folder, simulate = tiny(name), fleet if isinstance(fleet, str) else None
    sizes = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 50}
    plan = plan_on(folder, None if simulate else fleet, simulate=simulate, **sizes, **split)
    ranks = split["tensor_parallel_size"] * split["pipeline_parallel_size"] * split["data_parallel_size"]
    assert (len(plan.main.ranks), plan.main.replicas) == (ranks, 1)
    expected = answers(make_engine(load_once(folder)), *REQUESTS)
    assert expected[1] == greedy(reference(folder), REQUESTS[1].prompt, 12)
    assert answers_from_ranks(plan, REQUESTS) == expected


@pytest.mark.drill
@pytest.mark.parametrize(
    ("name", "split"),
    [(SMOL, degrees(2)), (GRANITE, degrees(3, experts=True)), (GRANITE, degrees(1, 2))],
    ids=str,
)
def test_real_models(name, split):
    prompts, expected = expected_answers(name)
    plan = plan_on(name, hosts(2), max_model_len=256, **split)
    assert answers_from_ranks(plan, [Request(str(n), each, TOKENS) for n, each in enumerate(prompts)]) == expected
