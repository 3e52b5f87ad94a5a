"""One life of a replica's ranks: from their start until the first of them fails, which ends them all."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import (
    FETCHING,
    JOINING,
    Abort,
    Assignment,
    Done,
    Failed,
    Load,
    Loaded,
    Lost,
    Progress,
    Rendezvous,
    StepLimit,
    Usage,
)
from polystage.actors.supervisor.allocation import Allocation, lost_node
from polystage.engine.request import JobProgress, Output, Request, StageJob
from polystage.placement.plan import Plan

_T = TypeVar("_T")
_POLL = 2.0
# In hang time-outs. Imports hold the interpreter for seconds at a time, and HCCL may take minutes to connect.
_WHILE_STARTING, _WHILE_STALLED = 8, 40


@dataclass
class RankStatus:
    pid: int | None = None
    state: str = "starting"  # then "loading", "ready", and "failed" or "stopped"
    progress: Progress | None = None
    memory: int = 0  # bytes in use
    weights: str = ""  # the fingerprint of those that it has loaded


class GroupFailure(Exception):
    """Why a group ended. The message is a few lines for the user."""

    def __init__(self, message: str, rank: int, failed: Failed) -> None:
        super().__init__(message)
        self.rank = rank
        self.failed = failed


class Result(NamedTuple):
    """What came of a job."""

    id: str
    payload: wire.PayloadRef


Delivery = Output | Result | Lost | JobProgress


class _Letter(NamedTuple):
    id: str
    data: bytes
    payloads: list[Any]


class _Silent(Exception):
    pass


class RankGroup:
    def __init__(self, plan: Plan, allocation: Allocation, replica: int, deliver: Callable[[Delivery], None]) -> None:
        allocation.check_cards()
        self.stage = allocation.stage
        self.ranks = [RankStatus() for _ in self.stage.ranks]
        self.load = Load()
        self.notes: list[str] = []
        self._plan, self._allocation, self._replica, self._deliver = plan, allocation, replica, deliver
        self._failure: asyncio.Future[GroupFailure] = asyncio.get_running_loop().create_future()
        self._loaded = asyncio.Event()
        self._outgoing: asyncio.Queue[_Letter] = asyncio.Queue()
        self._actors: dict[int, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Start the ranks, and wait until all have loaded."""
        numbers = range(len(self.ranks))
        await self.unless_failed(asyncio.wait([self._spawn(number, self._seat(number)) for number in numbers]))
        self._spawn(0, self._speak())
        for number in numbers:
            self._spawn(number, self._listen(number))
        await self.unless_failed(self._loaded.wait())

    async def unless_failed(self, work: Awaitable[_T]) -> _T:
        """The result of ``work``. Raises ``GroupFailure`` as soon as the group fails."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._failure]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done():
                raise self._failure.result()
            return task.result()
        finally:
            task.cancel()

    def send(self, message: Request | StageJob | Abort | StepLimit) -> None:
        """Queue a message for rank 0. They arrive in order, except that one with parcels waits for those."""
        payloads: list[Any] = []
        self._outgoing.put_nowait(_Letter(getattr(message, "id", ""), wire.encode(message, payloads), payloads))

    def stop(self) -> None:
        """After this, nothing more is delivered."""
        for task in self._tasks:
            task.cancel()
        for actor in self._actors.values():
            ray.kill(actor)
        for status in self.ranks:
            status.state, status.memory = "failed" if status.state == "failed" else "stopped", 0
        self._tasks, self._actors, self.load = set(), {}, Load()

    def _spawn(self, number: int, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await work
            except (RayTaskError, RuntimeEnvSetupError) as error:
                cause = str(error).strip().rpartition("\n")[2]
                self.fail(number, Failed(cause, "Run polystage doctor on that node.", raised=True))
            except RayError:
                self.fail(
                    number, Failed("Its process died.", "If it ran out of memory, lower --gpu-memory-utilization.")
                )
            except _Silent as silence:
                self.fail(number, Failed(str(silence), "Check its node, and the network between the nodes."))
            except Exception as error:
                self.fail(number, Failed(f"Talking to it failed: {type(error).__name__}: {error}", raised=True))

        task = asyncio.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())
        return task

    async def _within(self, timeouts: int, work: Awaitable[_T]) -> _T:
        """The result of a call to a rank, unless it stays silent or Ray gives its node up."""
        task, limit = asyncio.ensure_future(work), _POLL + timeouts * self._plan.options.hang_timeout
        try:
            # Counted in short waits, so that a stall of this process is not held against the rank.
            for waited in range(1, int(limit) + 1):
                await asyncio.wait([task], timeout=1)
                if task.done():
                    return task.result()
                if waited > _POLL and await lost_node(self.stage) and not task.done():
                    raise _Silent("A node of its replica has left the cluster.")
            raise _Silent(f"It has not answered for {limit:.0f} s.")
        finally:
            task.cancel()

    async def _seat(self, number: int) -> None:
        self._actors[number], self.ranks[number].pid = await self._within(
            _WHILE_STARTING, self._allocation.actor(number)
        )

    async def _speak(self) -> None:
        while True:
            queued = [await self._outgoing.get()]
            queued += [self._outgoing.get_nowait() for _ in range(self._outgoing.qsize())]
            for laden, alike in itertools.groupby(queued, lambda each: bool(each.payloads)):
                if not laden:
                    await self._actors[0].send.remote([each.data for each in alike])
                for each in alike if laden else ():
                    await self._actors[0].send_with_payloads.remote(*each)

    async def _collect(self, done: Done) -> None:
        ready, result = self._actors[0].collect.remote(done.id)
        await ready
        self._deliver(Result(done.id, wire.PayloadRef(result, done.size)))

    async def _listen(self, number: int) -> None:
        actor, status, plan = self._actors[number], self.ranks[number], self._plan
        assignment = Assignment(plan.origin, self.stage, number, plan.simulated, plan.options.hang_timeout)
        await self._within(_WHILE_STARTING, actor.start.remote(wire.encode(assignment)))
        status.state, stalled = "loading", 0.0
        while True:
            timeouts = 1 if self._loaded.is_set() else _WHILE_STARTING
            messages = wire.decode(await self._within(timeouts, actor.receive.remote(_POLL)))
            for message in messages:
                self._handle(number, message)
            # A download takes as long as it takes, and a rank that waits for its peers is not the one that is stuck.
            everyone_joining = all(each.progress == JOINING for each in self.ranks)
            excused = status.state == "ready" or (status.progress in (FETCHING, JOINING) and not everyone_joining)
            stalled = 0 if messages or excused else stalled + _POLL
            if stalled > _WHILE_STALLED * plan.options.hang_timeout:
                raise _Silent(
                    f"It has been stuck {status.progress.doing if status.progress else 'starting'} for {stalled:.0f} s."
                )

    def _handle(self, number: int, message: Any) -> None:
        status = self.ranks[number]
        match message:
            case Output() | Lost() | JobProgress():
                self._deliver(message)
            case Done():
                self._spawn(number, self._collect(message))
            case Load():
                self.load = message
            case Usage():
                status.memory = message.memory
            case Progress():
                status.progress = message
            case Rendezvous():
                for peer in range(1, len(self.ranks)):
                    self._actors[peer].send.remote([wire.encode(message)])
            case Loaded():
                status.state, status.progress, status.weights = "ready", None, message.weights
                self.notes += [note for note in message.notes if note not in self.notes]
                if all(each.state == "ready" for each in self.ranks):
                    self._loaded.set()
            case Failed(cut_off=True):
                # Losing a peer is an effect. Its cause should be in by then.
                asyncio.get_running_loop().call_later(1, self.fail, number, message)
            case Failed():
                self.fail(number, message)

    def fail(self, number: int, failed: Failed) -> None:
        if self._failure.done():
            return
        self.ranks[number].state, rank = "failed", self.stage.ranks[number]
        replica = f" of replica {self._replica}" * any(stage.data_parallel > 1 for stage in self._plan.stages)
        card = f"{'simulated ' * self._plan.simulated}card {rank.device} ({rank.card.name})"
        card = "its CPU" if rank.card.host else card
        where = f"Stage {self.stage.name}, rank {number}{replica}, failed on node {rank.node}, {card}."
        lines = [where, failed.cause, failed.remedy, failed.log and f"The traceback is in {failed.log}"]
        self._failure.set_result(GroupFailure("\n".join(filter(None, lines)), number, failed))
