"""Which waiting work a station gives to which replica. The replicas have no ranks, and keep what they are sent."""

import asyncio
import contextlib
import functools
import types
from collections import Counter
from unittest import mock

import pytest

from polystage.actors.protocol import wire
from polystage.cluster.client import stage_client
from polystage.cluster.client.journal import TokenEntry
from polystage.engine.request import EngineConfig, Output, Request


class Replica:
    def __init__(self, plan, stage, number, placer, owner):
        self.stage, self.number, self.entries, self.sent = stage, number, {}, []
        self.state, self.wanted, self.group = "asleep", False, None

    shown_state = property(lambda self: self.state)

    def want(self, wanted):
        self.state = "ready" if wanted else "asleep"

    def run(self, entry):
        self.entries[entry.id] = entry
        self.sent.append(wire.decode(wire.encode(entry.attempt)))

    @property
    def groups(self):
        return Counter(each.group for each in self.entries.values())


@pytest.fixture(autouse=True)
def without_ranks(monkeypatch):
    monkeypatch.setattr(stage_client, "Replica", Replica)


def on_a_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


class Stage(contextlib.ExitStack):
    def __init__(self, kind, places, first=1, most=1):
        super().__init__()
        sizes = {"first_replicas": first, "data_parallel": most, "limits": EngineConfig(99, places, 99, 1, 99)}
        stage = types.SimpleNamespace(kind=kind, model="model", name="stage", cache_tokens=99, **sizes)
        self.stage_client = stage_client.StageClient(mock.Mock(), stage, None, mock.Mock(), lambda news: None)
        self.replicas = self.stage_client.replicas

    def ask(self, name, choices=1, **fields):
        for number in range(choices):
            entry = TokenEntry(Request(f"{name} {number}", [1], 9, group=name, **fields))
            self.enter_context(self.stage_client.submit(entry))

    def finish_oldest(self, replica):
        entry = replica.entries.pop(next(iter(replica.entries)))
        entry.record(Output(entry.id, [0], "stop"))
        self.stage_client.changed()


@on_a_loop
async def test_a_stage_that_may_grow_lets_each_request_in_up_to_its_share():
    with Stage("token", places=8, most=2) as stage:
        first, second = stage.replicas
        stage.ask("a", 16)
        assert first.groups == {"a": 8}
        stage.ask("b", 16)
        stage.ask("late")
        stage.ask("patient", priority=1)
        assert first.groups == {"a": 8, "b": 4, "late": 1}  # its engine gives up the places of a's last
        second.want(True)
        stage.stage_client.changed()
        assert second.groups == {"a": 4, "b": 4}


@on_a_loop
async def test_with_more_requests_than_places_they_take_turns():
    with Stage("token", places=1, most=2) as stage:
        for name in "abc":
            stage.ask(name, 4)
        for _ in range(9):
            stage.finish_oldest(stage.replicas[0])
        assert "".join(each.group for each in stage.replicas[0].sent) == "aabcabcabc"


@on_a_loop
async def test_a_request_goes_where_it_would_start_at_once_though_more_choices_are_there():
    with Stage("token", places=4, first=2, most=2) as stage:
        for replica, requests in zip(stage.replicas, [dict.fromkeys("abcd", 1), {"many": 8}], strict=True):
            for other in stage.replicas:
                other.want(other is replica)
            for name, choices in requests.items():
                stage.ask(name, choices)
        stage.replicas[0].want(True)
        stage.ask("late")
        assert stage.replicas[1].groups == {"many": 8, "late": 1}


@on_a_loop
async def test_choices_are_still_one_request_when_they_are_replayed():
    with Stage("token", places=4, most=2) as stage:
        replica = stage.replicas[0]
        stage.ask("many", 8)
        stage.ask("late")
        entries, replica.entries, replica.sent = list(replica.entries.values()), {}, []
        for entry in entries:
            entry.interrupt(alone=False, proven_at=0)
        stage.stage_client.resume(entries)
        stage.stage_client.changed()
        assert [each.group for each in replica.sent] == ["many", "late", "many", "many"]


@on_a_loop
async def test_a_small_requests_job_passes_those_that_wait_and_those_at_the_replica():
    with Stage("batch", places=1) as stage:
        jobs = [*((f"large {number}", 900.0) for number in range(9)), ("small", 5.0)]
        tasks = [asyncio.create_task(stage.stage_client.run(*job)) for job in jobs]
        await asyncio.sleep(0)
        sent = [(job.inputs, job.precedence) for job in stage.replicas[0].sent]
        assert sent == [("large 0", (0, 900.0)), ("large 1", (0, 900.0)), ("small", (0, 5.0))]
        assert not any(task.done() for task in tasks)
