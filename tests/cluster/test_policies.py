"""The rules of recovery that need no cluster."""

import types

import numpy as np

from polystage.actors import watchdog
from polystage.cluster.backoff import Backoff
from polystage.cluster.journal import JournalEntry
from polystage.engine.request import Output, Request
from polystage.placement.fleet import read_fleet
from polystage.placement.replan import replan
from tests.support.plans import LLAMA_8B, config_only, plan_on


def test_restarts_back_off_until_progress_or_giving_up():
    backoff = Backoff()
    assert [backoff.fail(f"cause {n}") for n in range(6)] == [0, 0.5, 1, 2, 4, None]
    assert backoff.first_cause == "cause 0"
    backoff.progress()
    assert [backoff.fail("a"), backoff.fail("b"), backoff.fail("c", served_for=600)] == [0, 0.5, 0]


def test_blame_needs_two_crashes_alone_with_no_progress_between():
    entry = JournalEntry(Request("a", [1], 9))
    for _ in range(5):
        entry.interrupt(alone=False)
    assert entry.suspect and not entry.guilty
    for _ in range(5):
        entry.interrupt(alone=True)
        assert not entry.guilty
        entry.record(Output("a", [2]))
        assert not entry.suspect
    entry.interrupt(alone=True)
    entry.interrupt(alone=True)
    assert entry.guilty


def test_a_long_prefill_is_not_a_hang_but_a_stuck_decode_is(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    dog = watchdog.Watchdog(least=15, steps_in_flight=1)

    def overdue_after(seconds, start, rows):
        dog.begin()
        dog.expect(types.SimpleNamespace(starts=np.array([start]), counts=np.array([rows])))
        clock.now += seconds
        late = dog.overdue()
        if not late:
            dog.end()
        return late

    assert not overdue_after(100, 0, 1)  # compiling
    assert not overdue_after(0.2, 1, 1)
    assert overdue_after(16, 2, 1) == 16
    assert not overdue_after(100, 0, 512)
    assert not overdue_after(2000, 100_000, 512)
    clock.now += 10**6
    assert not dog.overdue()  # idle


def test_a_replica_is_split_anew_only_if_it_must_be(tmp_path):
    plan = plan_on(config_only(tmp_path, LLAMA_8B), "8xnvidia-t4", tensor_parallel_size=4, max_model_len=4096)
    stage, (_, second) = plan.stages[0].replica(0), read_fleet("8xnvidia-t4")
    moved = replan(plan, stage, [second], held=set(), faulty=set())
    assert (moved.tensor_parallel, {rank.node for rank in moved.ranks}) == (4, {"node-1"})
    shrunk = replan(plan, stage, [second], held={("node-1", "0")}, faulty={("node-1", "2")})
    assert [rank.device for rank in shrunk.ranks] == ["1", "3"] and shrunk.limits.max_model_len == 4096
