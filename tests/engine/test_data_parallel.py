"""Attention groups that keep step, as threads: each with its own requests, against one rank that has them all."""

import dataclasses
import functools
import threading

import pytest
import torch

from polystage.engine.request import Request, SamplingParams
from polystage.models.registry import open_model
from polystage.platforms.kernels import Kernels
from tests.models.test_drama import FRAMES, PROMPT, request_for
from tests.platforms.test_pipeline import BlockingLink
from tests.support import thread_ranks
from tests.support.drama import token_stage, write_drama
from tests.support.engines import Alternating, answers, load_once, make_engine, prompt, small_limits, small_windows
from tests.support.plans import hosts, plan_on
from tests.support.thread_ranks import (
    answers_of_groups,
    coordinators,
    drain_groups,
    engines_on_ranks,
    in_thread,
    results,
)
from tests.support.tiny import VOCAB, greedy, reference

REQUESTS = [Request(str(n), prompt(length, n), 3 + 2 * n) for n, length in enumerate((70, 2, 33, 9))]


@functools.cache
def alone(folder):
    return answers(make_engine(load_once(folder)), *REQUESTS)


def stage_of(folder):
    return open_model(str(folder)).main


def test_every_driver_of_a_deep_tree_gets_every_groups_numbers_and_any_wakes_all():
    drivers = coordinators(75)

    def run(number, driver, first):
        if number != first:
            woken = threading.Event()
            alarm = driver.alarm(woken.set)
            while not driver.due:
                alarm()
                assert woken.wait(60)
                woken.clear()
        tables = [driver.exchange(5 * (number == first), -number).tolist()]
        assert driver.due
        return [*tables, driver.exchange(0, number).tolist()]

    for first in (74, 0):
        assert not any(each.due for each in drivers)
        expected = [[[5 * (number == first), -number] for number in range(75)], [[0, number] for number in range(75)]]
        assert results([in_thread(run, *each, first) for each in enumerate(drivers)]) == [expected] * 75


@pytest.mark.parametrize(
    ("name", "data", "tensor", "bounds", "limits"),
    [
        ("deepseek-v3", 3, 1, None, {"steps_in_flight": 2}),
        ("deepseek-v3", 2, 2, (0, 1, 3), {"max_draft_tokens": 2}),
        ("ernie-moe", 2, 2, None, {"blocks": 4}),  # which preempts
        ("qwen3-next", 3, 1, (0, 1, 3), {"snapshots": 3}),
        ("gpt-oss", 2, 1, None, small_windows(11, rows=24, spare=4)),
    ],
)
def test_uneven_and_idle_groups_give_the_tokens_of_one_rank(tiny, name, data, tensor, bounds, limits):
    with engines_on_ranks(stage_of(tiny(name)), data, tensor, bounds, **limits) as engines:
        assert answers_of_groups(engines, REQUESTS[:1], REQUESTS[1:]) == alone(tiny(name))
        # Each prefix is now cached in one group, which meanwhile took dummy steps.
        assert answers_of_groups(engines, REQUESTS) == alone(tiny(name))
        assert not any(each.busy for each in engines)


def test_one_rank_is_itself_right(tiny):
    model = reference(tiny("ernie-moe"))
    assert alone(tiny("ernie-moe")) == [greedy(model, each.prompt, each.max_tokens) for each in REQUESTS]


def test_a_pipeline_whose_sends_block_never_deadlocks(tiny, monkeypatch):
    monkeypatch.setattr(thread_ranks, "ThreadLink", BlockingLink)
    layout = {"bounds": (0, 1, 2, 3), "mesh": {"capacity": 2}, "max_num_batched_tokens": 16}
    with engines_on_ranks(stage_of(tiny("ernie-moe")), 2, **layout) as engines:
        assert answers_of_groups(engines, REQUESTS[:3], REQUESTS[3:]) == alone(tiny("ernie-moe"))


@pytest.mark.parametrize("depth", [2, 3])
def test_a_grammar_that_delays_sampling_in_one_group(tiny, depth):
    def requests():
        sampled = dataclasses.replace(REQUESTS[2], sampling=SamplingParams(temperature=1.0, seed=3))
        return [dataclasses.replace(REQUESTS[3], matcher=Alternating(VOCAB)), sampled]

    expected = answers(make_engine(load_once(tiny("ernie-moe"))), *requests())
    with engines_on_ranks(stage_of(tiny("ernie-moe")), 2, steps_in_flight=depth) as engines:
        assert answers_of_groups(engines, *([each] for each in requests())) == expected


@pytest.mark.parametrize("bounds", [None, (0, 2, 4)])
def test_a_model_with_codes_beside_an_idle_group(tmp_path, bounds):
    with engines_on_ranks(token_stage(write_drama(tmp_path)), 2, bounds=bounds, weights="packed") as engines:
        (outputs,) = drain_groups(engines, [], [request_for(PROMPT, 3)]).values()
    assert [[*each.tokens, *each.codes[0]] for each in outputs] == FRAMES[:3]


def test_dummy_steps_write_nothing_that_a_request_could_hold(tiny):
    limits = small_limits(snapshots=2)
    with engines_on_ranks(stage_of(tiny("qwen3-next")), 2, snapshots=2) as engines:
        held, spare = [], []
        for state in engines[1]._runner.cache.states:
            recurrent = isinstance(state, torch.Tensor)
            count = limits.max_num_seqs + limits.snapshots if recurrent else limits.blocks
            for tensor in [state] if recurrent else state.tensors:
                rows = tensor.fill_(7).view(count + 1, -1)
                held.append(rows[:count])
                spare.append(rows[count])
        answers_of_groups(engines, REQUESTS[1:2])
    assert all((each == 7).all() for each in held) and all((each != 7).any() for each in spare)


def test_the_plan_counts_the_dummy_rows_cache(tiny):
    flags = {"data_parallel_size": 2, "enable_expert_parallel": True, "max_num_seqs": 2, "dtype": "float32"}
    plan = plan_on(tiny("qwen3-next"), hosts(2), **flags).main
    with engines_on_ranks(stage_of(tiny("qwen3-next")), 2, **vars(plan.limits)) as engines:
        assert engines[0]._runner.cache.nbytes == plan.ranks[0].cache


@pytest.mark.parametrize("failing", [None, 1])
def test_all_groups_replay_graphs_of_one_size_or_none_does(tiny, monkeypatch, failing):
    def capture(work):
        if threading.current_thread().name == str(failing):
            raise RuntimeError("no room")
        return lambda *indices: work()  # threads combine their tensors in Python, which a graph would not hold

    def record(number, runner):
        threading.current_thread().name = str(number)
        notes, forward = runner.record(), runner.model.forward
        # A graph's batch has no tokens.
        runner.model.forward = lambda *given: (
            passes[number].append((len(given[1]), len(given[0].tokens))) or forward(*given)
        )
        return notes

    monkeypatch.setattr(thread_ranks, "kernels_of", lambda back_end: Kernels(capture=capture))
    passes = [[], []]
    with engines_on_ranks(stage_of(tiny("ernie-moe")), 2) as engines:
        notes = results([in_thread(record, number, each._runner) for number, each in enumerate(engines)])
        assert answers_of_groups(engines, REQUESTS[:3], REQUESTS[3:]) == alone(tiny("ernie-moe"))
    first, second = ([0 if tokens else rows for rows, tokens in each] for each in passes)
    assert first == second
    if failing is None:
        assert not any(notes) and set(first) == {0, 1, 2, 4}
    else:
        assert "another rank failed" in notes[0][0] and "no room" in notes[1][0] and set(first) == {0}
