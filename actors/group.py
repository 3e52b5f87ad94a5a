"""A replica of a stage, seen from the pipeline: its placement group, its rank actors and their messages."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from polystage.actors import wire
from polystage.actors.messages import Assignment, Failed, Load, Loaded, Progress, Rendezvous
from polystage.actors.rank import RankActor
from polystage.actors.reservation import in_bundle, reserve
from polystage.engine.request import Output
from polystage.placement.plan import Plan, StagePlan
from polystage.platforms.errors import PolystageError

_POLL = 5.0
_DIED = Failed("Its process died.", "If the node ran out of memory, lower --gpu-memory-utilization.")


@dataclass
class RankStatus:
    pid: int | None = None
    state: str = "starting"  # then "loading", "ready" or "failed"
    restarts: int = 0
    progress: Progress | None = None


class RankGroup:
    """Its actors belong to the process that made it, and die with that process."""

    def __init__(self, plan: Plan, stage: StagePlan, replica: int, deliver: Callable[[Output], None]) -> None:
        self.stage = stage
        self.ranks = {number: RankStatus() for number in stage.replica(replica)}
        self.load = Load()
        self.notes: list[str] = []
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # its first, in a few lines
        self._plan = plan
        self._deliver = deliver
        self._loaded = asyncio.Event()
        self._outgoing: asyncio.Queue[Any] = asyncio.Queue()
        self._placement: PlacementGroup | None = None
        self._actors: dict[int, Any] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def reserve(self) -> None:
        ranks, first = self.stage.ranks, min(self.ranks)
        held = {(rank.node, rank.device) for rank in ranks[:first]}
        self._placement = await reserve(self.stage.name, [ranks[n] for n in self.ranks], self.stage.resource, held)

    async def start(self) -> None:
        """Start the ranks on the reserved cards, and wait until all have loaded."""
        assert self._placement is not None
        environment = {"runtime_env": {"env_vars": self.stage.environment}} if self.stage.environment else {}
        for bundle, number in enumerate(self.ranks):
            options = in_bundle(self._placement, bundle, self.stage.resource)
            self._actors[number] = RankActor.options(**options, **environment).remote()
        await asyncio.gather(*(self._guarded(number, self._identify(number)) for number in self.ranks))
        if not self.failure.done():
            self._order_by_card()
            work = [(number, self._listen(number)) for number in self.ranks] + [(min(self.ranks), self._speak())]
            self._tasks = [asyncio.create_task(self._guarded(*each)) for each in work]
            await self._loaded.wait()
        if self.failure.done():
            raise PolystageError(self.failure.result())

    def send(self, message: Any) -> None:
        """Queue a message for rank 0. Messages arrive in order."""
        self._outgoing.put_nowait(message)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for actor in self._actors.values():
            ray.kill(actor)
        if self._placement is not None:
            remove_placement_group(self._placement)
        self._tasks, self._actors, self._placement = [], {}, None

    async def _guarded(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except RayError:
            self._fail(number, _DIED)

    async def _identify(self, number: int) -> None:
        self.ranks[number].pid, self.stage.ranks[number].device = await self._actors[number].identify.remote(
            self.stage.resource
        )

    def _order_by_card(self) -> None:
        """Ray pairs bundles with cards in any order. Neighbouring ranks must get neighbouring cards, as planned."""
        plans = self.stage.ranks
        for node in {plans[number].node for number in self.ranks}:
            numbers = [number for number in self.ranks if plans[number].node == node]
            seated = [(plans[number].device, self._actors[number], self.ranks[number]) for number in numbers]
            for number, each in zip(numbers, sorted(seated, key=lambda each: (len(each[0]), each[0])), strict=True):
                plans[number].device, self._actors[number], self.ranks[number] = each

    async def _speak(self) -> None:
        while True:
            messages = [await self._outgoing.get()]
            messages += [self._outgoing.get_nowait() for _ in range(self._outgoing.qsize())]
            await self._actors[min(self.ranks)].send.remote(wire.encode(messages))

    async def _listen(self, number: int) -> None:
        actor, status, plan = self._actors[number], self.ranks[number], self._plan
        await actor.start.remote(
            wire.encode(Assignment(plan.source, plan.revision, self.stage, number, plan.simulated))
        )
        status.state = "loading"
        while True:
            for message in wire.decode(await actor.receive.remote(_POLL)):
                match message:
                    case Output():
                        self._deliver(message)
                    case Load():
                        self.load = message
                    case Progress():
                        status.progress = message
                    case Rendezvous():
                        for peer in self.ranks.keys() - {number}:
                            self._actors[peer].send.remote(wire.encode([message]))
                    case Loaded():
                        status.state, status.progress = "ready", None
                        self.notes += [note for note in message.notes if note not in self.notes]
                        if all(each.state == "ready" for each in self.ranks.values()):
                            self._loaded.set()
                    case Failed():
                        self._fail(number, message)

    def _fail(self, number: int, failed: Failed) -> None:
        self.ranks[number].state = "failed"
        if self.failure.done():
            return
        rank = self.stage.ranks[number]
        card = (
            "its CPU"
            if rank.card.host
            else f"{'simulated ' * self._plan.simulated}card {rank.device} ({rank.card.name})"
        )
        lines = [
            f"Stage {self.stage.name}, rank {number}, failed on node {rank.node}, {card}.",
            failed.cause,
            failed.remedy,
        ]
        self.failure.set_result("\n".join(filter(None, [*lines, failed.log and f"The traceback is in {failed.log}"])))
        self._loaded.set()
