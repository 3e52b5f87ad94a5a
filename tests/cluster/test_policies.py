"""The rules of recovery that need no cluster."""

import dataclasses
import math
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polystage.actors.supervisor.autoscaler import Autoscaler
from polystage.actors.supervisor.backoff import Backoff
from polystage.actors.worker import watchdog
from polystage.cluster.client.journal import TokenEntry
from polystage.engine.request import Output, Request
from polystage.placement.fleet import read_fleet
from polystage.placement.replan import Occupancy, replan
from polystage.platforms.errors import PolystageError
from tests.support.plans import LLAMA_8B, config_only, plan_on


def test_restarts_back_off_up_to_a_minute_until_there_is_progress():
    backoff = Backoff()
    assert [backoff.fail(f"cause {n}") for n in range(2000)] == [0, 0.5, 1, 2, 4, 8, 15, 30] + [60] * 1992
    assert backoff.crash_loop and backoff.causes == "The first time:\ncause 0\nThe last time:\ncause 1999"
    backoff.progress()
    assert [backoff.fail("a"), backoff.fail("b"), backoff.fail("c", served_for=600)] == [0, 0.5, 0]
    assert not backoff.crash_loop and backoff.causes == "c"


def test_blame_needs_two_crashes_alone_with_no_progress_between():
    entry = TokenEntry(Request("a", [1], 9))
    for _ in range(5):
        entry.interrupt(crashed=True, alone=False, opened_at=math.inf)
    assert entry.suspect and not entry.guilty
    for _ in range(5):
        entry.interrupt(crashed=True, alone=True, opened_at=math.inf)
        assert not entry.guilty
        entry.record(Output("a", [2]))
        assert not entry.suspect
    entry.interrupt(crashed=True, alone=True, opened_at=math.inf)
    entry.interrupt(crashed=True, alone=True, opened_at=math.inf)
    assert entry.guilty


def test_a_second_replica_lost_with_the_same_node_is_not_held_against_a_request():
    entry = TokenEntry(Request("a", [1], 9))
    entry.interrupt(crashed=True, alone=True, opened_at=0)
    entry.interrupt(crashed=True, alone=True, opened_at=0)
    assert not entry.guilty


def test_a_suspect_has_a_replica_to_itself_for_one_token_only():
    entry = TokenEntry(Request("a", [1], 9, answer=[2, 3]))
    stage = types.SimpleNamespace(limits=types.SimpleNamespace(max_model_len=99))
    for _ in range(2):
        entry.interrupt(crashed=True, alone=False, opened_at=0)
    assert entry.attempt(stage).max_tokens == 3
    entry.record(Output("a", [4], "length"))
    assert (entry.finish, entry.attempt(stage).max_tokens, entry.attempt(stage).answer) == (None, 9, [2, 3, 4])


def test_a_long_prefill_is_not_a_hang_but_a_stuck_decode_is(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    dog = watchdog.Watchdog(least=15, steps_in_flight=1)

    def overdue_after(seconds, start, rows):
        dog.begin()
        step = types.SimpleNamespace(starts=np.array([start]), counts=np.array([rows]), groups=None)
        dog.expect(watchdog.step_cost(step))
        clock.now += seconds
        late = dog.overdue()
        if not late:
            dog.end()
        return late

    assert not overdue_after(100, 0, 1)  # compiling
    assert not overdue_after(0.2, 1, 1)
    assert overdue_after(16, 2, 1) == 16
    assert not overdue_after(100, 0, 512)
    dog.begin()
    dog.end()  # a step that only took in an abort
    assert not overdue_after(100, 0, 512)
    assert not overdue_after(2000, 100_000, 512)
    clock.now += 10**6
    assert not dog.overdue()  # idle


def test_a_replica_does_not_move_to_cards_of_another_dtype(tmp_path):
    plan = plan_on(config_only(tmp_path, LLAMA_8B), "1xnvidia-a100", max_model_len=4096)
    with pytest.raises(PolystageError, match="bfloat16"):
        replan(plan, plan.stages[0], read_fleet("4xnvidia-t4"), Occupancy())


def test_a_replica_is_split_anew_only_if_it_must_be(tmp_path):
    plan = plan_on(config_only(tmp_path, LLAMA_8B), "8xnvidia-t4", tensor_parallel_size=4, max_model_len=4096)
    stage, (_, second) = plan.stages[0].replica(0), read_fleet("8xnvidia-t4")
    moved = replan(plan, stage, [second], Occupancy())
    assert (moved.parallel.tensor, {rank.node for rank in moved.ranks}) == (4, {"node-1"})
    other = dataclasses.replace(moved, ranks=moved.ranks[:1])
    shrunk = replan(plan, stage, [second], Occupancy(placed=(other,), faulty={("node-1", "2")}))
    assert [rank.device for rank in shrunk.ranks] == ["1", "3"] and shrunk.limits.max_model_len == 4096


@given(st.lists(st.integers(0, 6), max_size=60), st.integers(1, 3), st.integers(0, 3), st.integers(1, 9))
def test_replicas_come_for_a_need_that_lasts_and_go_only_after_the_delay(needs, least, extra, delay):
    scaler, before = Autoscaler(least, least + extra, delay), least
    for now, need in enumerate(needs):
        count = scaler.see(need, 100 + now)
        lasting = min(needs[now - 2 : now + 1]) if now >= 2 else 0
        lately = max(needs[max(0, now - delay) : now + 1])
        assert count == max(least, min(least + extra, max(lasting, min(before, lately))))
        before = count
