"""Sliding windows and recurrent state in the whole engine: they save memory and work, and change no answer."""

import dataclasses
import functools

import pytest
import torch

from polystage.engine.request import Request, SamplingParams
from polystage.models.registry import open_model
from tests.support.engines import BACK_ENDS, CPU, answers, drain, load_once, make_engine, prompt, small_windows
from tests.support.simulated import Rank
from tests.support.thread_ranks import engine_on_ranks
from tests.support.tiny import greedy, reference

REQUESTS = [Request(str(n), prompt(70) + prompt(4 + 13 * n, n + 1), 24) for n in range(3)]
WINDOWS = {"mistral": 19, "qwen2": 11}


@functools.cache
def expected(folder):
    model = reference(folder)
    return [greedy(model, each.prompt, each.max_tokens) for each in REQUESTS]


def half_right(wanted):
    """A proposer whose drafts go wrong at a place that varies, or not at all."""

    def draft(sequence):
        done = len(sequence.tokens) - len(sequence.request.prompt)
        drafts = wanted[int(sequence.request.id)][done : done + 3]
        return [token ^ (at == done % 5) for at, token in enumerate(drafts)]

    return draft


def rows_run(engine, monkeypatch):
    rows, start = [], engine._runner.start
    monkeypatch.setattr(engine._runner, "start", lambda *given: (rows.append(len(given[0].tokens)), start(*given))[1])
    return rows


@pytest.mark.parametrize(("name", "back_end"), [("mistral", "cpu"), ("qwen2", "cpu"), ("qwen2", "reference")])
@pytest.mark.parametrize(("spare", "steps_in_flight"), [(0, 1), (3, 2)])
def test_a_layer_that_holds_only_its_window_gives_the_same_answers(tiny, name, back_end, spare, steps_in_flight):
    limits = small_windows(WINDOWS[name], rows=20, spare=spare) | {"steps_in_flight": steps_in_flight}
    engine = make_engine(load_once(tiny(name), back_end), half_right(expected(tiny(name))), **limits)
    assert answers(engine, *REQUESTS) == expected(tiny(name)) and engine.scheduler.num_accepted_tokens
    for pages in engine._runner.cache.states:
        block = type(pages)(pages.spec, 1, 32, torch.float32, CPU).nbytes
        assert pages.nbytes == block * (3 + spare if pages.spec.window else 32)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["qwen2", "qwen3.5-moe"])
def test_a_cached_prefix_is_not_run_again(tiny, monkeypatch, name, back_end):
    limits = small_windows(11, spare=4) if name == "qwen2" else {"snapshots": 4}
    engine = make_engine(load_once(tiny(name), back_end), **limits)
    rows = rows_run(engine, monkeypatch)
    for request, wanted, cached in zip(REQUESTS, expected(tiny(name)), (0, 64, 64), strict=True):
        rows.clear()
        outputs = drain(engine, request)[request.id]
        assert [each.tokens[0] for each in outputs] == wanted and outputs[0].cached == cached
        assert sum(rows) == len(request.prompt) + request.max_tokens - 1 - cached
    # A replay after a failure, or the next turn, finds the answer there too.
    rows.clear()
    wanted = expected(tiny(name))[0]
    assert answers(engine, dataclasses.replace(REQUESTS[0], answer=wanted[:23])) == [wanted[23:]] and rows == [1]


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("limits", [{"snapshots": 8}, {"snapshots": 2, "blocks": 7, "steps_in_flight": 2}], ids=str)
def test_recurrent_state_is_rolled_back_for_a_rejected_draft(tiny, back_end, limits):
    wanted = expected(tiny("qwen3.5-moe"))
    engine = make_engine(load_once(tiny("qwen3.5-moe"), back_end), half_right(wanted), **limits)
    assert answers(engine, *REQUESTS) == wanted
    assert 0 < engine.scheduler.num_accepted_tokens < engine.scheduler.num_draft_tokens


def test_on_the_cpu_snapshots_and_rollback_change_no_bit(tiny):
    sampling = SamplingParams(temperature=1.0, frequency_penalty=0.3, seed=5)
    requests = [dataclasses.replace(each, sampling=sampling, top_logprobs=1) for each in REQUESTS]

    def run(engine):
        outputs = [drain(engine, each)[each.id] for each in requests]
        return [[[x for each in one for x in getattr(each, key)] for one in outputs] for key in ("tokens", "logprobs")]

    loaded = load_once(tiny("qwen3.5-moe"), "cpu")
    plain = run(make_engine(loaded))
    assert run(make_engine(loaded, half_right(plain[0]), snapshots=4)) == plain


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5-moe"])
def test_every_rank_of_a_pipeline_follows(tiny, name):
    limits = small_windows(11, rows=25, spare=6) if name == "qwen2" else {"snapshots": 4}
    with engine_on_ranks(open_model(str(tiny(name))).main, bounds=(0, 1, 3), **limits) as engine:
        engine.scheduler.proposer = half_right(expected(tiny(name)))
        assert answers(engine, REQUESTS[0]) == expected(tiny(name))[:1]
        outputs = drain(engine, *REQUESTS[1:])
    assert [[token for each in one for token in each.tokens] for one in outputs.values()] == expected(tiny(name))[1:]
    assert [one[0].cached for one in outputs.values()] == [64, 64] and engine.scheduler.num_accepted_tokens


_ON_A_CARD = """
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from tests.engine.test_kv_cache import REQUESTS, half_right
from tests.support.engines import drain, make_engine

loaded = open_model({folder!r}).main.build(ModelContext(device, torch.float32, platform.kernels(card)))
loaded[1].load()
engine = make_engine(loaded, half_right({wanted}), snapshots=3, steps_in_flight=2)
outputs = [drain(engine, each)[each.id] for each in REQUESTS[:2]]
[[token for each in one for token in each.tokens] for one in outputs], outputs[1][0].cached
"""


@pytest.mark.drill
def test_snapshots_keep_to_the_rules_of_a_card(tiny):
    folder, rank = tiny("qwen3.5-moe"), Rank("ascend-910b", ["0"], "0")
    try:
        assert rank(_ON_A_CARD.format(folder=str(folder), wanted=expected(folder))) == [expected(folder)[:2], 64]
    finally:
        rank.close()
