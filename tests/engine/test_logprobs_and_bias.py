"""Logprobs, logit bias, min_tokens and cache salts, against transformers and under any schedule."""

import dataclasses

import pytest
import torch

from polystage.engine.request import Request, SamplingParams
from tests.support.engines import BACK_ENDS, answers, drain, load_once, make_engine, prompt
from tests.support.logits import check_scores
from tests.support.tiny import reference

SCHEDULES = {
    "roomy": {},
    "chunked and ahead": {"max_num_batched_tokens": 7, "steps_in_flight": 2},
    "preempting": {"blocks": 5, "max_num_batched_tokens": 40},
}


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_logprobs_are_the_models_own_whatever_the_sampling_and_the_cache(tiny, back_end, schedule):
    engine, hot = make_engine(load_once(tiny("llama"), back_end), **SCHEDULES[schedule]), SamplingParams(1.5, 5, seed=1)
    drain(engine, Request("cached", prompt(70), 1))
    requests = [
        Request("a", prompt(70), 30, dataclasses.replace(hot, bias={7: 3}), top_logprobs=3, prompt_top_logprobs=0),
        Request("plain", prompt(20, 1), 50),
        Request("b", prompt(45, 2), 30, top_logprobs=0, prompt_top_logprobs=20),
        Request("c", prompt(1), 3, prompt_top_logprobs=1),
    ]
    outputs = drain(engine, *requests)
    for request in requests:
        check_scores(tiny("llama"), request, outputs[request.id])


def test_drafts_keep_only_the_logprobs_of_accepted_tokens(tiny):
    request = Request("a", prompt(9), 20, top_logprobs=2)
    (expected,) = answers(make_engine(load_once(tiny("llama"))), request)
    engine = make_engine(load_once(tiny("llama")), lambda each: [*expected[len(each.tokens) - 9 :][:2], 7, 7])
    outputs = drain(engine, request)["a"]
    assert len(outputs) < 10
    check_scores(tiny("llama"), request, outputs)


@torch.no_grad()
def test_a_bias_and_a_least_length(tiny):
    model, tokens, bias = reference(tiny("llama")), prompt(10), {5: 100.0, 9: 4.0, 11: -100.0}
    for count in range(13):
        logits = model(torch.tensor([tokens])).logits[0, -1]
        logits[list(bias)] += torch.tensor(list(bias.values()))
        logits[5] -= torch.inf if count < 12 else 0
        tokens.append(int(logits.argmax()))
    request = Request("a", prompt(10), 40, SamplingParams(bias=bias, min_tokens=12), stop_tokens=[5])
    assert answers(make_engine(load_once(tiny("llama")), steps_in_flight=2), request) == [tokens[10:]]
    assert tokens[-1] == 5 and 9 in tokens[10:]


def test_only_the_same_salt_shares_a_prefix(tiny):
    engine = make_engine(load_once(tiny("llama")))
    hits = [drain(engine, Request("a", prompt(70), 1, salt=salt))["a"][0].cached for salt in ("", "x", "y", "x", "")]
    assert hits == [0, 0, 0, 64, 64]
