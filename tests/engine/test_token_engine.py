"""The whole engine on tiny models: whatever the schedule, a request gets the answer it would get alone."""

import dataclasses
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from polystage.engine.request import Embedding, Request, SamplingParams
from polystage.engine.sampler import uniform
from tests.support.engines import BACK_ENDS, answers, drain, load, load_once, make_engine, prompt
from tests.support.tiny import edit_tensors, greedy, reference

SCHEDULES = {
    "roomy": {},
    "chunked": {"max_num_batched_tokens": 7},
    "preempting": {"blocks": 5, "prefix_caching": False},
    "preempting with a prefix cache": {"blocks": 5},
    "async scheduling": {"blocks": 5, "steps_in_flight": 2},
}
SAMPLINGS = [
    SamplingParams(temperature=1.0, seed=1),
    SamplingParams(temperature=0.8, top_k=20, top_p=0.9, seed=-2),
    SamplingParams(temperature=1.2, min_p=0.05, repetition_penalty=1.3, frequency_penalty=0.4, seed=2**63),
    SamplingParams(),
]


def mixed_requests():
    return [Request(str(n), prompt(25 + n, n), 50, sampling) for n, sampling in enumerate(SAMPLINGS)]


@pytest.fixture(scope="module")
def granite(tiny):
    return load_once(tiny("granite"))


@pytest.fixture(scope="module")
def one_by_one(granite):
    return [answers(make_engine(granite), request)[0] for request in mixed_requests()]


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_greedy_answers_are_those_of_transformers(tiny, back_end, schedule):
    engine = make_engine(load_once(tiny("qwen3-moe"), back_end), **SCHEDULES[schedule])
    requests = [Request(str(n), prompt(20) + prompt(5 + 6 * n, n), 40) for n in range(4)]
    model = reference(tiny("qwen3-moe"))
    assert answers(engine, *requests) == [greedy(model, request.prompt, 40) for request in requests]
    assert bool(engine.scheduler.preemptions) == ("blocks" in SCHEDULES[schedule])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_sampled_answers_do_not_depend_on_the_schedule(granite, one_by_one, schedule):
    assert answers(make_engine(granite, **SCHEDULES[schedule]), *mixed_requests()) == one_by_one


def test_a_resumed_request_carries_on_exactly(granite, one_by_one):
    resumed = [dataclasses.replace(r, answer=a[:17]) for r, a in zip(mixed_requests(), one_by_one, strict=True)]
    assert answers(make_engine(granite), *resumed) == [answer[17:] for answer in one_by_one]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_right_drafts_save_steps_and_wrong_ones_change_nothing(granite, one_by_one, steps_in_flight):
    def draft(sequence):
        done = len(sequence.tokens) - len(sequence.request.prompt)
        return [*one_by_one[int(sequence.request.id)][done : done + 3], 7, 7]

    outputs = drain(make_engine(granite, draft, steps_in_flight=steps_in_flight), *mixed_requests())
    assert [[token for each in outputs[str(n)] for token in each.tokens] for n in range(4)] == one_by_one
    assert max(map(len, outputs.values())) < 20


def test_seeds_differ_and_draws_are_uniform(granite):
    first, second = answers(
        make_engine(granite), *(Request(str(n), [1], 20, SamplingParams(1.0, seed=n)) for n in (1, 2))
    )
    assert first != second
    tenths = Counter(int(uniform(seed, position) * 10) for seed in range(100) for position in range(100))
    assert sorted(tenths) == list(range(10)) and all(900 < count < 1100 for count in tenths.values())


@pytest.mark.parametrize("penalties", [(1.5, 0, 0), (1, 0.7, 0), (1, 0, 0.5), (0.8, 1.5, -0.2)])
def test_penalties(tiny, granite, penalties):
    repetition, presence, frequency = penalties
    model, tokens = reference(tiny("granite")), prompt(30)
    with torch.no_grad():
        for _ in range(40):
            logits = model(torch.tensor([tokens])).logits[:, -1]
            logits = RepetitionPenaltyLogitsProcessor(float(repetition))(torch.tensor([tokens]), logits)[0]
            for token, count in Counter(tokens[30:]).items():
                logits[token] -= presence + frequency * count
            tokens.append(int(logits.argmax()))
    sampling = SamplingParams(repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency)
    assert answers(make_engine(granite), Request("a", prompt(30), 40, sampling)) == [tokens[30:]]
    assert tokens[30:] != greedy(model, prompt(30), 40)


def test_a_stop_token_ends_the_answer(granite, one_by_one):
    stop = one_by_one[0][9]
    outputs = drain(make_engine(granite), dataclasses.replace(mixed_requests()[0], stop_tokens=[stop]))["0"]
    assert [each.tokens[0] for each in outputs] == one_by_one[0][: one_by_one[0].index(stop) + 1]
    assert outputs[-1].finish == "stop"


def test_the_prefix_cache_reports_its_hits(granite):
    engine = make_engine(granite)
    first, second = (drain(engine, Request(name, prompt(70), 5))[name] for name in "ab")
    assert (first[-1].cached, second[-1].cached) == (0, 64)
    assert [each.tokens for each in first] == [each.tokens for each in second]


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_logits_that_are_not_finite_fail_one_request_only(tiny, editable, back_end):
    folder = editable("qwen3-moe")
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][262].fill_(torch.inf))
    engine, sampling = make_engine(load(folder, back_end), blocks=4), SamplingParams(temperature=1.0, top_p=0.9)
    good = Request("good", prompt(9), 12)
    outputs = drain(engine, Request("bad", [*prompt(20), 262, 1], 12, sampling), good)
    (failed,) = outputs["bad"]
    assert (failed.finish, failed.tokens) == ("error", []) and "not finite" in failed.error
    expected = greedy(reference(tiny("qwen3-moe")), good.prompt, 12)
    assert [each.tokens[0] for each in outputs["good"]] == expected
    # The next requests inherit the failed one's blocks, NaN and all.
    assert answers(engine, *(dataclasses.replace(good, id=name) for name in "abcd")) == [expected] * 4


def test_embeddings_stand_in_for_tokens_and_key_the_prefix_cache(tiny):
    model, engine = reference(tiny("llama")), make_engine(load_once(tiny("llama")), max_num_batched_tokens=10)
    table = model.get_input_embeddings().weight.detach()
    for number, cached in ((1, 0), (2, 0), (1, 32)):
        hidden = prompt(25, number)
        embedding = Embedding(4, table[hidden], digest=bytes([number]))
        outputs = drain(engine, Request("a", [9] * 4 + [0] * 25 + [8] * 6, 6, embeddings=[embedding]))["a"]
        assert [each.tokens[0] for each in outputs] == greedy(model, [9] * 4 + hidden + [8] * 6, 6)
        assert outputs[0].cached == cached
