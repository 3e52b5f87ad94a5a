"""Ray's cards and actors in the test's own process, on a clock that skips every wait.

The placer, the reservations, the replicas and their groups are the real ones.
"""

import asyncio
import itertools
import selectors
import time
from types import SimpleNamespace

import pytest
import ray
from ray.exceptions import RayActorError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Abort, Failed, Loaded, StepLimit
from polystage.actors.ray_env import nodes
from polystage.actors.supervisor import placer, reservation
from polystage.actors.supervisor.allocation import Allocation
from polystage.engine.request import Output, Request
from polystage.placement.fleet import NODE_LABEL

_SECONDS_A_TOKEN = 0.1


class _Rank:
    """Each token of an answer is its own index."""

    def __init__(self, cluster, spot):
        self.card, self.alive, self.assignment, self.rows = spot.card, True, None, None
        self._cluster, self._said, self._requests = cluster, [], {}
        for name in ("pid", "start", "send", "receive"):
            call = getattr(self, f"_{name}")
            setattr(self, name, SimpleNamespace(remote=lambda *given, call=call: asyncio.ensure_future(call(*given))))

    def fail(self, failed):
        self._said.append(failed)

    async def _pid(self):
        return id(self)

    async def _start(self, data):
        self.assignment = wire.decode(data)
        self.rows = self.assignment.stage.limits.max_num_batched_tokens
        self._cluster.starts.append((time.monotonic(), self.card))
        self._said.append(self._cluster.loading(self) or Loaded([], "the first weights"))

    async def _send(self, letters):
        for message in map(wire.decode, letters):
            match message:
                case Request():
                    self._requests[message.id] = message
                case Abort():
                    self._requests.pop(message.id, None)
                case StepLimit():
                    self.rows = message.rows

    async def _receive(self, wait):
        await asyncio.sleep(_SECONDS_A_TOKEN if self._requests or self._said else wait / 2)
        if not self.alive:
            raise RayActorError
        if self.assignment.rank == 0 and self.rows > self._cluster.most_rows and not (self._requests or self._said):
            self.fail(Failed("out of memory", damage="memory", raised=True))
        said, self._said = self._said, []
        for request in list(self._requests.values()):
            request.answer.append(len(request.answer))
            finish = "length" if len(request.answer) == request.max_tokens else None
            said.append(Output(request.id, request.answer[-1:], finish))
            if finish:
                del self._requests[request.id]
        return wire.encode(said)


class FakeRay:
    """One node. As Ray does, it gives the first cards that are free, and keeps a request that must wait."""

    def __init__(self, cards):
        self.cards = [str(each) for each in range(cards)]
        self.foreign = set()  # the cards that another job holds
        self.groups = []  # the placement groups that have not been removed
        self.starts = []  # when and on which card each rank began to load
        self.loading = lambda rank: None  # gives what it says instead, for a load that is not to go well
        self.most_rows = float("inf")  # a rank that is allowed larger steps runs out of memory once it is ready
        self._ranks, self._ids = [], itertools.count()

    @property
    def free(self):
        taken = self.foreign.union(*(group.cards or () for group in self.groups))
        return [card for card in self.cards if card not in taken]

    @property
    def ranks(self):
        return [rank for rank in self._ranks if rank.alive and rank.assignment]

    def run(self, work):
        """The result of a coroutine."""
        now = [time.monotonic()]

        class Skipping(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits for ever"
                now[0] += timeout
                return super().select(0)

        async def inline(function, *arguments):
            await asyncio.sleep(0)
            return function(*arguments)

        loop = asyncio.SelectorEventLoop(Skipping())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: now[0])
            patch.setattr(asyncio, "to_thread", inline)
            patch.setattr(nodes, "alive", self._nodes)
            patch.setattr(reservation, "placement_group", self._request)
            patch.setattr(reservation, "_cards", self._identify)
            for module in (reservation, placer):
                patch.setattr(module, "remove_placement_group", self.groups.remove)
            patch.setattr(Allocation, "_spawn", lambda allocation, rank: self._spawn(allocation.spots[rank]))
            patch.setattr(ray, "kill", lambda rank: setattr(rank, "alive", False))
            try:
                return loop.run_until_complete(work)
            finally:
                for task in (left := asyncio.all_tasks(loop)):
                    task.cancel()
                loop.run_until_complete(asyncio.wait([*left, loop.create_task(asyncio.sleep(0))]))
                loop.close()

    def _nodes(self):
        offered, available = {"CPU": 1, "NPU": len(self.cards)}, {"CPU": 1, "NPU": len(self.free)}
        return [nodes.RayNode("id", "node-0", "127.0.0.1", {NODE_LABEL: "0"}, offered, available)]

    def _request(self, bundles, **_):
        group = SimpleNamespace(id=next(self._ids), cards=None)
        count = sum("NPU" in bundle for bundle in bundles)

        async def ready():
            while len(self.free) < count:
                await asyncio.sleep(1)
            group.cards = self.free[:count][::-1]  # bundles get their cards in no promised order

        group.ready = ready
        self.groups.append(group)
        return group

    async def _identify(self, bundles, resource):
        await asyncio.sleep(0.5)
        return [group.cards[bundle] if resource else "0" for group, bundle in bundles]

    def _spawn(self, spot):
        self._ranks.append(_Rank(self, spot))
        return self._ranks[-1]


async def eventually(condition, within=3600):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        await asyncio.sleep(0.05)
    return value
