"""Which waiting work goes to which replica. The replicas have no ranks, and keep what they are sent."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from unittest import mock

import pytest

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Load
from polystage.actors.protocol.state import ReplicaInfo
from polystage.cluster.client import replica_client
from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.client.stage_client import StageClient
from polystage.engine.request import EngineConfig, Output, Request
from polystage.placement.options import Options
from polystage.placement.plan import StagePlan


class Connection:
    def __init__(self, actors, epoch, deliver, changed):
        self.epoch, self.deliver, self.state, self.opened_at = epoch, deliver, "open", 0
        self.loads, self.sent, self._ids = [Load()], [], itertools.count()

    def new_id(self):
        return f"{self.epoch}/{next(self._ids)}"

    def send(self, message, engine):
        self.sent.append(wire.decode(wire.encode(message)))

    def close(self):
        pass


@pytest.fixture(autouse=True)
def without_ranks(monkeypatch):
    monkeypatch.setattr(replica_client, "Connection", Connection)


def on_a_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


def groups(replica):
    return Counter(each.group for each in replica.entries.values())


class Stage(contextlib.ExitStack):
    def __init__(self, kind, places, first=1, most=1, ingresses=1):
        super().__init__()
        plan = StagePlan("stage", kind, "", "", "", EngineConfig(99, places, 99, 1, 99), [], None, {})
        facts = {"state": "ready", "outgoing": False, "scales": first < most, "responsive": True}
        unused = dict.fromkeys(("detail", "startup_error", "restarts", "ranks", "actors", "crash"))
        self._infos = [
            ReplicaInfo(str(n), plan, wanted=n < first, epoch=str(n), **facts, **unused) for n in range(most)
        ]
        self.stage_client, self._ingresses = StageClient(plan, mock.Mock(), None), ingresses
        self.change(0)
        self.replicas = self.stage_client.replicas

    def change(self, number, **changes):
        self._infos[number] = dataclasses.replace(self._infos[number], **changes)
        self.stage_client.update(self._infos, Options(), self._ingresses)

    def ask(self, name, choices=1, **fields):
        for number in range(choices):
            entry = TokenEntry(Request(f"{name} {number}", [1], 9, group=name, **fields))
            self.enter_context(self.stage_client.submit(entry))

    def finish_oldest(self, replica):
        replica.connection.deliver(Output(next(iter(replica.entries)), [0], "stop"))


@on_a_loop
async def test_a_stage_that_may_grow_lets_each_request_in_up_to_its_share():
    with Stage("token", places=8, most=2) as stage:
        first, second = stage.replicas
        stage.ask("a", 16)
        assert groups(first) == {"a": 8}
        stage.ask("b", 16)
        stage.ask("late")
        stage.ask("patient", priority=1)
        assert groups(first) == {"a": 8, "b": 4, "late": 1}  # its engine gives up the places of a's last
        stage.change(1, wanted=True)
        assert groups(second) == {"a": 4, "b": 4}


@on_a_loop
async def test_with_more_requests_than_places_they_take_turns():
    with Stage("token", places=1, most=2) as stage:
        for name in "abc":
            stage.ask(name, 4)
        for _ in range(9):
            stage.finish_oldest(stage.replicas[0])
        assert "".join(each.group for each in stage.replicas[0].connection.sent) == "aabcabcabc"


@on_a_loop
async def test_a_request_goes_where_it_would_start_at_once_though_more_choices_are_there():
    with Stage("token", places=4, first=2, most=2) as stage:
        for replica, requests in zip(stage.replicas, [dict.fromkeys("abcd", 1), {"many": 8}], strict=True):
            for other in stage.replicas:
                stage.change(other.number, wanted=other is replica)
            for name, choices in requests.items():
                stage.ask(name, choices)
        stage.change(0, wanted=True)
        stage.ask("late")
        assert groups(stage.replicas[1]) == {"many": 8, "late": 1}


@on_a_loop
async def test_choices_are_still_one_request_when_they_are_replayed():
    with Stage("token", places=4, most=2) as stage:
        replica = stage.replicas[0]
        stage.ask("many", 8)
        stage.ask("late")
        stage.change(0, epoch="restarted")
        assert [each.group for each in replica.connection.sent] == ["many", "late", "many", "many"]


@on_a_loop
async def test_a_small_requests_job_passes_those_that_wait_and_those_at_the_replica():
    with Stage("batch", places=1) as stage:
        jobs = [*((f"large {number}", 900.0) for number in range(9)), ("small", 5.0)]
        tasks = [asyncio.create_task(stage.stage_client.run(*job)) for job in jobs]
        await asyncio.sleep(0)
        sent = [(job.inputs, job.precedence) for job in stage.replicas[0].connection.sent]
        assert sent == [("large 0", (0, 900.0)), ("large 1", (0, 900.0)), ("small", (0, 5.0))]
        assert not any(task.done() for task in tasks)


@on_a_loop
async def test_work_goes_where_other_ingresses_have_less():
    with Stage("chunk", places=1, first=2, most=2, ingresses=2) as stage:
        stage.replicas[0].connection.loads = [Load(running=1)]
        job = asyncio.create_task(stage.stage_client.run("inputs"))
        await asyncio.sleep(0)
        assert [len(each.entries) for each in stage.replicas] == [0, 1] and not job.done()


@pytest.mark.parametrize(("others", "given"), [(0, 8), (2, 6), (8, 4)])
def test_a_stage_that_may_grow_is_given_what_other_ingresses_leave_and_at_least_an_even_share(others, given):
    async def test():
        with Stage("token", places=8, most=2, ingresses=2) as stage:
            stage.replicas[0].connection.loads = [Load(running=others)]
            stage.ask("many", 16)
            assert groups(stage.replicas[0]) == {"many": given}

    asyncio.run(test())
