"""A replica of a stage, seen from the pipeline: its placement group, its rank actors and their messages."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from polystage.actors import wire
from polystage.actors.messages import Assignment, Failed, Load, Loaded, Progress
from polystage.actors.rank import RankActor
from polystage.engine.request import Output
from polystage.placement.plan import Plan, StagePlan
from polystage.platforms.errors import PolystageError

PLACEMENT_TIMEOUT = 60.0
_POLL = 5.0
# The plan divides a node's cores among its ranks, which may outnumber them; Ray only needs to know they are there.
_CPU = 0.01


@dataclass
class RankStatus:
    pid: int | None = None
    state: str = "starting"  # then "loading", "ready" or "failed"
    restarts: int = 0
    progress: Progress | None = None


class RankGroup:
    """Its actors belong to the process that made it, and die with that process."""

    def __init__(self, plan: Plan, stage: StagePlan, deliver: Callable[[Output], None]) -> None:
        self.stage = stage
        self.ranks = [RankStatus() for _ in stage.ranks]
        self.load = Load()
        self.notes: list[str] = []
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # its first, in a few lines
        self._plan = plan
        self._deliver = deliver
        self._loaded = asyncio.Event()
        self._outgoing: asyncio.Queue[Any] = asyncio.Queue()
        self._placement: PlacementGroup | None = None
        self._actors: list[Any] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Place the ranks and wait until all have loaded."""
        ranks = self.stage.ranks
        selectors = [rank.selector for rank in ranks]
        self._placement = placement_group([{"CPU": _CPU} for _ in ranks], bundle_label_selector=selectors)
        try:
            await asyncio.wait_for(self._placement.ready(), PLACEMENT_TIMEOUT)
        except asyncio.TimeoutError:
            nodes = ", ".join(sorted({rank.node for rank in ranks}))
            raise PolystageError(f"Ray has no CPU free on {nodes}. Stop other work there, or add a node.") from None
        for number in range(len(ranks)):
            strategy = PlacementGroupSchedulingStrategy(self._placement, number)
            self._actors.append(RankActor.options(num_cpus=_CPU, scheduling_strategy=strategy).remote())
            self._watch(number, self._listen(number))
        self._watch(0, self._speak())
        await self._loaded.wait()
        if self.failure.done():
            raise PolystageError(self.failure.result())

    def send(self, message: Any) -> None:
        """Queue a message for rank 0. Messages arrive in order."""
        self._outgoing.put_nowait(message)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for actor in self._actors:
            ray.kill(actor)
        if self._placement is not None:
            remove_placement_group(self._placement)
        self._tasks, self._actors, self._placement = [], [], None

    def _watch(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except RayError:
                self._fail(number, Failed("Its process died. If the node ran out of memory, lower --max-model-len."))

        self._tasks.append(asyncio.create_task(guarded()))

    async def _speak(self) -> None:
        while True:
            messages = [await self._outgoing.get()]
            messages += [self._outgoing.get_nowait() for _ in range(self._outgoing.qsize())]
            await self._actors[0].send.remote(wire.encode(messages))

    async def _listen(self, number: int) -> None:
        actor, status = self._actors[number], self.ranks[number]
        assignment = Assignment(self._plan.source, self._plan.revision, self.stage, number)
        status.pid, status.state = await actor.start.remote(wire.encode(assignment)), "loading"
        while True:
            for message in wire.decode(await actor.receive.remote(_POLL)):
                match message:
                    case Output():
                        self._deliver(message)
                    case Load():
                        self.load = message
                    case Progress():
                        status.progress = message
                    case Loaded():
                        status.state, status.progress = "ready", None
                        self.notes += [note for note in message.notes if note not in self.notes]
                        if all(each.state == "ready" for each in self.ranks):
                            self._loaded.set()
                    case Failed():
                        self._fail(number, message)

    def _fail(self, number: int, failed: Failed) -> None:
        self.ranks[number].state = "failed"
        if not self.failure.done():
            rank = self.stage.ranks[number]
            where = (
                f"Stage {self.stage.name}, rank {number}, failed on node {rank.node}, {rank.device} ({rank.card.name})."
            )
            self.failure.set_result(
                "\n".join([where, failed.cause, *([f"Traceback: {failed.log}"] if failed.log else [])])
            )
            self._loaded.set()
