"""A replica's ranks, from their start until the first of them fails, which ends them all."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import FETCHING, JOINING, Assignment, Failed, Load, RankStatus
from polystage.actors.protocol.state import driver_ranks, total_load
from polystage.actors.supervisor.allocation import Allocation
from polystage.actors.supervisor.node_monitor import NodeMonitor
from polystage.actors.supervisor.resources import RankProcess
from polystage.placement.plan import Plan

_T = TypeVar("_T")
# Seconds between heartbeats. They are quicker where another replica could take over.
_HEARTBEAT, _QUICK_HEARTBEAT = 2.0, 0.4
_NODE_CHECKS = 0.5  # seconds from one check of its nodes to the next, at the least
# In hang time-outs. Imports hold the interpreter for seconds at a time, and HCCL may take minutes to connect.
_LATE, _WHILE_STARTING, _WHILE_STALLED = 0.05, 8, 40


class GroupFailure(Exception):
    """Why a group ended. The message is a few lines for the user."""

    def __init__(self, message: str, rank: int, failed: Failed) -> None:
        super().__init__(message)
        self.rank = rank
        self.failed = failed


class _Silent(Exception):
    pass


class RankGroup:
    def __init__(
        self, plan: Plan, allocation: Allocation, replica: int, monitor: NodeMonitor, changed: Callable[[], None]
    ) -> None:
        allocation.check_cards()
        self.epoch = uuid.uuid4().hex
        self.stage = allocation.stage
        self.ranks = [RankStatus() for _ in self.stage.ranks]
        self.processes: dict[int, RankProcess] = {}
        self.stopped = False
        self._plan, self._allocation, self._replica = plan, allocation, replica
        self._monitor, self._changed = monitor, changed
        self._failure: asyncio.Future[GroupFailure] = asyncio.get_running_loop().create_future()
        self._heard = asyncio.Event()
        self._late: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._node_check: asyncio.Task[bool] | None = None
        self._node_check_began = 0.0
        replicated = any(each.name == self.stage.name and each.replicas > 1 for each in plan.stages)
        self._heartbeat = _QUICK_HEARTBEAT if replicated else _HEARTBEAT

    @property
    def responsive(self) -> bool:
        return not self._late

    @property
    def drivers(self) -> list[Any]:
        """The actors that run its engines."""
        return [self.processes[number].actor for number in driver_ranks(self.stage)]

    @property
    def load(self) -> Load:
        return total_load(self.ranks[number] for number in driver_ranks(self.stage))

    def alive(self) -> bool:
        """Whether Ray still knows of all its ranks."""
        try:
            return all(each.actor for each in self.processes.values())
        except RayError:
            return False

    async def start(self) -> None:
        """Start the ranks, or after the supervisor's own restart find them again, and wait until all have loaded."""
        self._failure, self._tasks, self._late = asyncio.get_running_loop().create_future(), set(), set()
        numbers = range(len(self.ranks))
        await self.unless_failed(asyncio.wait([self._spawn(number, self._launch(number)) for number in numbers]))
        for number in numbers:
            self._spawn(number, self._watch(number))
        if len(numbers) > 1:
            await self._until(lambda: self.ranks[0].rendezvous)
            for number in numbers[1:]:
                self.processes[number].actor.join.remote(self.ranks[0].rendezvous)
        await self._until(lambda: all(each.loaded for each in self.ranks))

    async def warm_up(self) -> None:
        """Take a request through every engine. Other kinds of stage run a job as they load."""
        if self.stage.kind == "token":
            for driver in self.drivers:
                driver.warm_up.remote(min(2, self.stage.limits.max_model_len - 1))
            await self._until(lambda: all(self.ranks[number].warmed_up for number in driver_ranks(self.stage)))

    async def refresh(self) -> None:
        """Read each engine's load now, rather than at its next heartbeat."""
        if not self.stopped and all(each.loaded for each in self.ranks) and self.responsive:
            statuses = await asyncio.gather(*(driver.status.remote() for driver in self.drivers))
            for number, status in zip(driver_ranks(self.stage), statuses, strict=True):
                self.ranks[number].load = Load() if self.stopped else status.load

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

    def stop(self) -> None:
        self.stopped = True
        for task in filter(None, self._tasks):
            task.cancel()
        for status in self.ranks:
            status.state, status.memory, status.load = "failed" if status.state == "failed" else "stopped", 0, Load()
        for process in self.processes.values():
            process.kill()
        self.processes = {}

    def fail(self, number: int, failed: Failed) -> None:
        if self._failure.done():
            return
        self.ranks[number].state, rank = "failed", self.stage.ranks[number]
        replica = f" of replica {self._replica}" * any(stage.replicas > 1 for stage in self._plan.stages)
        card = f"{'simulated ' * self._plan.simulated}card {rank.device} ({rank.card.name})"
        card = "its CPU" if rank.card.host else card
        where = f"Stage {self.stage.name}, rank {number}{replica}, failed on node {rank.node}, {card}."
        lines = [where, failed.cause, failed.remedy, failed.log and f"The traceback is in {failed.log}"]
        self._failure.set_result(GroupFailure("\n".join(filter(None, lines)), number, failed))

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

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._heard.clear()
            await self.unless_failed(self._heard.wait())

    async def _launch(self, number: int) -> None:
        plan = self._plan
        if number not in self.processes:
            self.processes[number] = await self._answer(number, self._allocation.process(number))
            self._changed()
        assignment = Assignment(plan.origin, self.stage, number, plan.simulated, plan.options.hang_timeout)
        await self._answer(number, self.processes[number].actor.start.remote(wire.encode(assignment)))

    async def _watch(self, number: int) -> None:
        actor, seen, stalled = self.processes[number].actor, -1, 0.0
        while True:
            status = await self._answer(number, actor.status.remote(seen, self._heartbeat))
            if self._failure.done():
                return
            self.ranks[number], moved, seen = status, status.serial != seen, status.serial
            self._heard.set()
            if status.failed:
                await asyncio.sleep(1 if status.failed.cut_off else 0)  # losing a peer is an effect. Wait for its cause
                self.fail(number, status.failed)
                return
            # A download takes as long as it takes, and a rank that waits for its peers is not the one that is stuck.
            everyone_joining = all(each.progress == JOINING for each in self.ranks)
            excused = status.loaded or (status.progress in (FETCHING, JOINING) and not everyone_joining)
            stalled = 0 if moved or excused else stalled + self._heartbeat
            if stalled > _WHILE_STALLED * self._plan.options.hang_timeout:
                raise _Silent(
                    f"It has been stuck {status.progress.doing if status.progress else 'starting'} for {stalled:.0f} s."
                )

    async def _answer(self, number: int, call: Awaitable[_T]) -> _T:
        """The result of a call to a rank, unless it stays silent or its node is lost."""
        task, timeout = asyncio.ensure_future(call), self._plan.options.hang_timeout
        loaded = all(each.loaded for each in self.ranks)
        limit = _HEARTBEAT + timeout * (1 if loaded else _WHILE_STARTING)
        try:
            # Counted in short waits, so that a stall of this process is not held against the rank.
            waited, step = 0.0, self._heartbeat + min(1, _LATE * timeout)
            while not (await asyncio.wait([task], timeout=step))[0]:
                waited, step = waited + step, 1
                if waited >= limit:
                    raise _Silent(f"It has not answered for {limit:.0f} s.")
                self._mark_late(number, loaded and waited >= self._heartbeat + _LATE * timeout)
                if await self._node_lost() and not task.done():
                    raise _Silent("A node of its replica has left the cluster.")
            self._mark_late(number, False)
            return task.result()
        finally:
            task.cancel()

    async def _node_lost(self) -> bool:
        """Silent ranks share one check, which connects to every node. As they start, hundreds may be silent."""
        now = time.monotonic()
        if not self._node_check or (self._node_check.done() and now - self._node_check_began >= _NODE_CHECKS):
            self._node_check, self._node_check_began = asyncio.create_task(self._monitor.lost(self.stage)), now
        return await asyncio.shield(self._node_check)

    def _mark_late(self, number: int, late: bool) -> None:
        before = self.responsive
        (self._late.add if late else self._late.discard)(number)
        if self.responsive != before:
            self._changed()
