"""N-gram speculative decoding, and replaying a step's kernel calls. Neither may change a bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from polystage.engine.ngram_proposer import NgramProposer
from polystage.engine.request import Request, SamplingParams
from polystage.platforms.cpu import rowwise
from polystage.platforms.cpu.replay import KernelReplayer
from tests.support.engines import load, load_once, make_engine, prompt


# 1 and 256 have the same bytes at another alignment.
@given(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=40))
def test_the_draft_is_what_followed_the_latest_earlier_match(tokens):
    lookup = NgramProposer()
    for length in range(1, len(tokens) + 1):
        known = tokens[:length]
        after = [known[at] for at in range(3, length) if known[at - 3 : at] == known[-3:]]
        assert lookup.propose(known) == after[-1:]


def test_drafts_lengthen_while_they_hold_and_need_a_longer_match_once_they_fail():
    lookup, tokens = NgramProposer(), [*range(20), *range(4)]
    lookup.update(1, 1)
    assert lookup.propose(tokens) == [4, 5, 6]
    lookup.update(3, 0)
    assert lookup.propose(tokens) == [] and lookup.propose([*tokens, 4, 5]) == [6]


def requests():
    sampled = SamplingParams(temperature=0.3, frequency_penalty=-1, seed=1)
    return [Request("a", prompt(6) * 4, 60, top_logprobs=2), Request("b", prompt(9), 45, sampled, top_logprobs=2)]


def results(engine):
    said = {}
    for each in requests():
        engine.add(each)
    while engine.busy:
        for each in engine.step():
            said.setdefault(each.id, []).extend(zip(each.tokens, each.logprobs, strict=True))
    return said


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_speculation_changes_no_token_or_logprob(tiny, steps_in_flight):
    loaded = load_once(tiny("llama"))
    drafting = make_engine(loaded, max_draft_tokens=5, steps_in_flight=steps_in_flight)
    assert results(drafting) == results(make_engine(loaded))
    assert drafting.scheduler.num_draft_tokens >= drafting.scheduler.num_accepted_tokens > 10


@pytest.mark.parametrize("name", ["llama", "qwen3", "granite", "ernie-moe"])
def test_replayed_steps_give_the_same_bits_without_running_the_layers(tiny, name, monkeypatch):
    model, _ = loaded = load(tiny(name))
    first, calls = model.layers[0], []
    model.layers[0] = lambda *given: calls.append(1) or first(*given)
    replayed = [results(make_engine(loaded)) for _ in range(2)]
    assert len(calls) < 20
    monkeypatch.setattr(model, "_replay", None)
    assert replayed == [results(make_engine(loaded))] * 2 and len(calls) > 60


@pytest.mark.parametrize("spoil", [lambda x, y: y * 2, lambda x, y: rowwise.rms_norm(x.view(2, 8), torch.ones(8), 0)])
def test_a_run_in_which_torch_computes_or_an_input_is_viewed_is_not_replayed(spoil):
    replayer, weight = KernelReplayer(), torch.ones(8)
    for x in torch.randn(4, 2, 8, generator=torch.Generator().manual_seed(0)):

        def run(x=x):
            return spoil(x, rowwise.rms_norm(x, weight, 0))

        assert torch.equal(replayer(run, weight, [x]), run())
