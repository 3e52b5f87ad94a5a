"""Keeping one replica of a stage alive: place it, start it, warm it up, and when it fails do so again."""

import asyncio
import contextlib
import dataclasses
import logging
import time
import uuid
from collections import Counter
from typing import Protocol

from polystage.actors.protocol.messages import Failed, RankStatus
from polystage.actors.protocol.state import Crash, ReplicaInfo, load_totals
from polystage.actors.supervisor.allocation import Allocation
from polystage.actors.supervisor.backoff import Backoff, StepBackoff
from polystage.actors.supervisor.placer import Placer
from polystage.actors.supervisor.rank_group import GroupFailure, RankGroup
from polystage.placement.plan import Plan, RankPlan, StagePlan
from polystage.platforms.errors import PolystageError

_SPARES_DELAY = 30.0  # seconds, at the most
_FALSE_STARTS = 2  # starts in a row that never became ready, after which the place is suspected
_log = logging.getLogger(__name__)


class Owner(Protocol):
    weights: str | None  # the fingerprint of those that the stage first ran with

    @property
    def catching_up(self) -> bool:
        """Whether the first request, or one that was interrupted, has yet to get anywhere."""

    def changed(self, event: str | None = None) -> None:
        """A replica's state has changed. An ``event`` is for the operator."""


class Replica:
    """Its state is "asleep", "starting", "ready", "restarting", "unplaced" while nothing fits, or "failed".

    One that has failed has done so many times in a row. It is still started again, but nobody should count on it.
    """

    def __init__(self, plan: Plan, stage: StagePlan, number: int, placer: Placer, owner: Owner) -> None:
        self.id = uuid.uuid4().hex
        self.number = number
        self.stage = stage.replica(number)  # on the cards that it last had
        # As when it was last ready, so that failed starts never wear its split down.
        self.planned = placer.as_planned(stage.replica(number))
        self.state = "asleep"
        self.wanted = False  # one that is not gets no more work
        self.detail: str | None = None  # why it is not ready
        self.restarts = 0
        self.group: RankGroup | None = None
        self.allocation: Allocation | None = None
        self._plan, self._placer, self._owner = plan, placer, owner
        self._name = f"Stage {self.stage.name}" + f", replica {number}," * (stage.replicas > 1)
        self._backoff, self._steps = Backoff(), StepBackoff()
        self._false_starts = 0
        self._load_error: str | None = None
        self._card_fault: str | None = None  # why it had to leave a card, since it was last ready
        self._shunned: list[RankPlan] = []  # places where it could not start, since it was last ready
        self._ready_since: float | None = None
        self._crash: Crash | None = None
        self._earlier: Counter[str] = Counter()  # the loads of its groups as they ended
        self._retry_now = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def startup_error(self) -> str | None:
        """Why a launch should not wait for it: it has no place, keeps failing, or raised an error as it loaded."""
        return self.detail if self.state in ("failed", "unplaced") else self._load_error

    def info(self, outgoing: bool, scales: bool) -> ReplicaInfo:
        group, unborn = self.group, RankStatus(state="asleep" if self.state == "asleep" else "starting")
        actors = group.drivers if group and self.state == "ready" else []
        ranks = [dataclasses.replace(each, rendezvous=None) for each in group.ranks] if group else None
        return ReplicaInfo(
            id=self.id,
            stage=self.stage,
            state=self.state,
            wanted=self.wanted,
            outgoing=outgoing,
            scales=scales,
            detail=self.detail,
            startup_error=self.startup_error,
            restarts=self.restarts,
            ranks=ranks or [unborn] * len(self.stage.ranks),
            epoch=group.epoch if group and actors else None,
            actors=actors,
            responsive=not group or group.responsive,
            crash=self._crash,
        )

    def want(self, wanted: bool) -> None:
        if wanted != self.wanted:
            self.wanted = wanted
            if wanted and self.state == "asleep":
                self.state = "starting"
                self.resume()
            self._owner.changed()

    def resume(self) -> None:
        """Look after it, from wherever a checkpoint left it."""
        if self.state == "ready" and self.group and not self.group.alive():
            self.state = "restarting"
        if self.state != "asleep":
            self._task = asyncio.create_task(self._supervise())

    def sleep(self, why: str | None = None) -> None:
        """Asleep, it has no processes, and Ray has its cards back."""
        if self._task:
            self._task.cancel()
        self._release()
        self.wanted, self.group, self._ready_since, self._load_error = False, None, None, None
        self._become("asleep", None, why and f"{self._name} {why}")

    def reset_backoff(self, event: str) -> None:
        """Its recent crashes were one request's doing, so it is started again at once."""
        self._backoff.progress()
        self._retry_now.set()
        self._become("restarting" if self.state == "failed" else self.state, self.detail, event)

    @property
    def totals(self) -> Counter[str]:
        """Of its restarts, and of what ``Load`` counts through all of them."""
        return self._earlier + self._load + Counter(restarts=self.restarts)

    @property
    def _load(self) -> Counter[str]:
        return load_totals(self.group.load) if self.group else Counter()

    def _release(self) -> None:
        """Ray may be out of reach. That must not end the caller, which keeps this replica or its stage going."""
        for step in (self._end_group, self._leave):
            try:
                step()
            except Exception:
                _log.exception("%s could not be stopped", self._name)

    def _end_group(self) -> None:
        if self.group:
            self._earlier += self._load
            self.group.stop()

    async def _supervise(self) -> None:
        while True:
            try:
                pause = await self._run_group()
            except Exception as error:
                pause = self._start_over(error)
            self._retry_now.clear()
            timer = asyncio.get_running_loop().call_later(pause, self._retry_now.set)
            await self._retry_now.wait()
            timer.cancel()
            self.restarts += 1

    async def _run_group(self) -> float:
        """Until it fails. Returns the seconds until the next start."""
        group = self.group if self.group and not self.group.stopped else await self._new_group()
        allocation = self.allocation
        assert allocation
        try:
            await group.start()
            await self._check_weights(group)
            await group.warm_up()
            if self.state != "ready":
                self.planned, self._ready_since = allocation.planned, time.time()
                self._false_starts, self._shunned, self._load_error, self._card_fault = 0, [], None, None
                self._become("ready", None, None if self.state == "starting" else f"{self._name} is serving again.")
            await group.unless_failed(self._maintain(group, allocation))
            return await group.unless_failed(asyncio.Future[float]())
        except GroupFailure as failure:
            self._end_group()
            return self._handle_failure(group, failure)

    async def _new_group(self) -> RankGroup:
        placer, moving = self._placer, self._false_starts >= _FALSE_STARTS
        if self.allocation and (moving or not await placer.sound(self.stage)):
            self._leave()
        if not self.allocation:
            self.allocation, self._false_starts = await self._place(), 0
        self.stage = self.allocation.stage
        self.stage.limits = self._steps.limits(self.allocation.planned.limits)
        self.group = RankGroup(self._plan, self.allocation, self.number, placer.monitor, self._owner.changed)
        return self.group

    async def _maintain(self, group: RankGroup, allocation: Allocation) -> None:
        await asyncio.gather(self._keep_spares(allocation), self._regrow(group))

    async def _regrow(self, group: RankGroup) -> None:
        while self._steps.halvings:
            await asyncio.sleep(self._steps.wait)
            self._steps.grow()
            self.stage.limits = self._steps.limits(self.planned.limits)
            for driver in group.drivers:
                driver.limit_steps.remote(self.stage.limits.max_num_batched_tokens)

    async def _keep_spares(self, allocation: Allocation) -> None:
        """Starting them takes seconds of processor time, which requests that are waiting should have first."""
        if self._plan.options.warm_spares:
            deadline = time.monotonic() + _SPARES_DELAY
            while self._owner.catching_up and time.monotonic() < deadline:
                await asyncio.sleep(0.1)
            await allocation.keep_spares(self._owner.changed)

    async def _place(self) -> Allocation:
        if self._shunned:
            with contextlib.suppress(PolystageError):
                return await self._placer.place(self._plan, self.planned, afresh=True, shunned=self._shunned)
        self._shunned, afresh = [], False  # with nowhere new to go, it begins again from where it was last ready
        while True:
            before = await self._placer.capacity(self._plan) if afresh else None
            try:
                allocation = await self._placer.place(self._plan, self.planned, afresh)
            except PolystageError as missing:
                event = f"{missing}\nIt will be served again when there is room."
                detail = "\n".join(filter(None, (self._card_fault, str(missing))))
                self._become("unplaced", detail, None if detail == self.detail else event)
                while afresh and await self._placer.capacity(self._plan) == before:
                    await asyncio.sleep(1)
                afresh = True
            else:
                if afresh:
                    self._become("restarting", f"{self._name} has found room and is loading.")
                return allocation

    async def _check_weights(self, group: RankGroup) -> None:
        """Nodes may have different copies of a folder, and a folder may be written over while it is served."""
        found = [rank.loaded.weights for rank in group.ranks if rank.loaded]
        expected = self._owner.weights or found[0]
        for number, weights in enumerate(found):
            if weights != expected:
                cause = f"{self._plan.source} has other weights there than the stage's other or earlier ranks loaded."
                remedy = "Give every node the same files. To serve new ones, run polystage apply."
                group.fail(number, Failed(cause, remedy, raised=True))
                await group.unless_failed(asyncio.Future())
        self._owner.weights = expected

    def _handle_failure(self, group: RankGroup, failure: GroupFailure) -> float:
        failed, rank = failure.failed, self.stage.ranks[failure.rank]
        if any(each.served for each in group.ranks):
            self._backoff.progress()
        if self._ready_since is None:
            self._false_starts += 1
            self._shunned += [rank] * (self._false_starts == _FALSE_STARTS)
        else:
            self._crash = Crash(group.epoch, None if failed.severity == "hardware" else failed.cause)
        if failed.severity == "hardware":
            self._placer.faulty.add(rank.place)
            self._card_fault = str(failure)
        elif failed.raised and self._ready_since is None:
            self._load_error = str(failure)
        if failed.severity == "memory" and self.stage.kind == "token" and self.stage.limits.max_num_batched_tokens > 1:
            self._steps.shrink()
        pause, event = self._go_down(str(failure))
        self._owner.changed(event)
        return pause

    def _start_over(self, error: Exception) -> float:
        """After an error in this process, in Ray's calls or in ours. Neither its group nor its place is trusted."""
        cause = f"{self._name} could not be kept running: {type(error).__name__}: {error}"
        _log.exception(cause)
        if self._ready_since is None:
            self._load_error = cause
        pause, event = self._go_down(cause)
        self._release()
        with contextlib.suppress(Exception):  # it may be what raised, and the next start must come all the same
            self._owner.changed(event)
        return pause

    def _go_down(self, cause: str) -> tuple[float, str | None]:
        """The seconds until its next start, and any event."""
        now, backoff = time.time(), self._backoff
        ready_since, self._ready_since = self._ready_since or now, None
        pause = backoff.fail(cause, served_for=now - ready_since)
        event = f"{cause}\nRestarting it." if backoff.failures == 1 else None
        if backoff.crash_loop:
            looping = f"{self._name} has failed {backoff.failures} times in a row, and is tried again"
            event = None if self.state == "failed" else f"{looping} at longer intervals."
            self.state, self.detail = "failed", f"{looping} after {pause:g} s.\n{backoff.causes}"
        else:
            self.state, self.detail = "starting" if self.state == "starting" else "restarting", backoff.causes
        return pause, event

    def _become(self, state: str, detail: str | None, event: str | None = None) -> None:
        self.state, self.detail = state, detail
        self._owner.changed(event)

    def _leave(self) -> None:
        allocation, self.allocation = self.allocation, None
        if allocation:
            self._placer.release(allocation)
