"""Keeping one replica of a stage alive: place it, start it, prove it, and when it fails do so again."""

import asyncio
import contextlib
import dataclasses
import time
import traceback
from collections import Counter
from typing import Protocol

from polystage.actors.protocol.messages import Failed, Load, StepLimit
from polystage.actors.supervisor.allocation import Allocation, lost_node
from polystage.actors.supervisor.backoff import Backoff, StepBackoff
from polystage.actors.supervisor.placer import Placer
from polystage.actors.supervisor.rank_group import Delivery, GroupFailure, RankGroup, RankStatus
from polystage.cluster.client.journal import JobEntry, JournalEntry, TokenEntry
from polystage.cluster.core.errors import InternalError
from polystage.cluster.core.request_context import log
from polystage.engine.request import JobProgress, Output, Request
from polystage.placement.plan import Plan, RankPlan, StagePlan
from polystage.platforms.errors import PolystageError

_PROBE = "probe"
_RUSH = 30.0  # seconds
_FALSE_STARTS = 2  # lives in a row that never became ready, after which the place is suspected


class Owner(Protocol):
    weights: str | None  # the fingerprint of those that the stage first ran with

    @property
    def catching_up(self) -> bool:
        """Whether the first request, or one that was interrupted, has yet to get anywhere."""

    def changed(self, news: str | None = None) -> None:
        """A replica's state or load has changed. ``news`` is for the operator."""

    def resume(self, entries: list[JournalEntry]) -> None:
        """Take back requests that are not finished."""

    def heard(self, entry: TokenEntry, count: int) -> None:
        """So many more of its tokens have come."""


class Replica:
    """Its state is "asleep", "starting", "ready", "restarting", "unplaced" while nothing fits, or "failed".

    One that has failed has done so many times in a row. It is still started again, but nobody should count on it.
    """

    def __init__(self, plan: Plan, stage: StagePlan, number: int, placer: Placer, owner: Owner) -> None:
        self.number = number
        self.stage = stage.replica(number)  # on the cards that it last had
        self._planned = stage.replica(number)  # as when it was last ready, so failed starts never wear its split down
        self.state = "asleep"
        self.wanted = False  # one that is not gets no more work, and sleeps once it has none
        self.detail: str | None = None  # why it is not ready
        self.restarts = 0
        self.interrupted = 0  # requests that it has had to give back
        self.group: RankGroup | None = None
        self.entries: dict[str, JournalEntry] = {}
        self._plan, self._placer, self._owner = plan, placer, owner
        self._name = f"Stage {self.stage.name}" + f", replica {number}," * (stage.data_parallel > 1)
        self._backoff, self._steps = Backoff(), StepBackoff()
        self._allocation: Allocation | None = None
        self._false_starts = 0
        self._load_error: str | None = None
        self._shunned: list[RankPlan] = []  # places where it could not start, since it was last ready
        self._ready_since: float | None = None
        self._probed: asyncio.Queue[Output] = asyncio.Queue()
        self._earlier: Counter[str] = Counter()  # its loads as each life ended
        self._task: asyncio.Task[None] | None = None

    @property
    def shown_state(self) -> str:
        return "draining" if self.state == "ready" and not self.wanted else self.state

    @property
    def load(self) -> Load:
        return self.group.load if self.group else Load()

    @property
    def totals(self) -> Counter[str]:
        """Of what ``Load`` counts, through all of its lives."""
        return self._earlier + Counter(dataclasses.asdict(self.load))

    @property
    def ranks(self) -> list[RankStatus]:
        unborn = "asleep" if self.state == "asleep" else "starting"
        return self.group.ranks if self.group else [RankStatus(state=unborn) for _ in self.stage.ranks]

    @property
    def obstacle(self) -> str | None:
        """Why a launch should not wait for it: it has no place, keeps failing, or raised an error as it loaded."""
        return self.detail if self.state in ("failed", "unplaced") else self._load_error

    def run(self, entry: JournalEntry) -> None:
        assert self.group is not None
        try:
            self.group.send(entry.attempt)
        except (TypeError, ValueError, OverflowError) as error:  # its caller may be at work for other requests
            entry.fail(InternalError(f"This request cannot be sent to the model: {type(error).__name__}."))
            return
        self.entries[entry.id] = entry
        self._log(entry, "dispatched")

    def want(self, wanted: bool) -> None:
        """Asleep, it has no processes, and Ray has its cards back."""
        self.wanted = wanted
        if wanted and self.state == "asleep":
            self.state, self._task = "starting", asyncio.create_task(self._supervise())
        elif not wanted and not self.entries and self.state not in ("asleep", "failed"):
            self.stop()
            self.group, self._ready_since, self._load_error = None, None, None
            self._become("asleep", None, f"{self._name} is not needed, and has stopped.")

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._let_go()

    def _let_go(self) -> None:
        """Ray may be out of reach. That must not end the caller, which keeps this replica or its stage going."""
        for step in (self._end_group, self._leave):
            try:
                step()
            except Exception:
                self._log_error()

    def _log_error(self) -> None:
        log(None, "error", model=self._plan.model, stage=self.stage.name, traceback=traceback.format_exc())

    def _end_group(self) -> None:
        if self.group:
            self._earlier = self.totals
            self.group.stop()

    def _log(self, entry: JournalEntry, event: str) -> None:
        if entry.context:
            log(entry.context, event, model=self._plan.model, stage=self.stage.name, replica=self.number)

    async def _supervise(self) -> None:
        while True:
            try:
                pause = await self._live()
            except Exception as error:
                pause = self._start_over(error)
            await asyncio.sleep(pause)
            self.restarts += 1

    async def _live(self) -> float:
        """One life. Returns the seconds until the next."""
        moving = self._false_starts >= _FALSE_STARTS
        if self._allocation and (moving or self.stage.cards & self._placer.faulty or await lost_node(self.stage)):
            self._leave()
        if not self._allocation:
            self._allocation, self._false_starts = await self._place(), 0
        allocation, self._probed = self._allocation, asyncio.Queue()
        self.stage = allocation.stage
        self.stage.limits = self._steps.limits(allocation.planned.limits)
        group = self.group = RankGroup(self._plan, allocation, self.number, self._deliver)
        try:
            await group.start()
            await self._check_weights(group)
            await self._prove(group)
            self._planned, self._ready_since = allocation.planned, time.monotonic()
            self._false_starts, self._shunned, self._load_error = 0, [], None
            self._become("ready", None, None if self.state == "starting" else f"{self._name} is serving again.")
            if self._plan.options.warm_spares:
                await group.unless_failed(self._after_the_rush())
                allocation.stand_by()
            await group.unless_failed(self._regrow(group))
            return await group.unless_failed(asyncio.Future[float]())
        except GroupFailure as failure:
            self._end_group()
            return self._mourn(failure)

    async def _regrow(self, group: RankGroup) -> None:
        while self._steps.halvings:
            await asyncio.sleep(self._steps.wait)
            self._steps.grow()
            self.stage.limits = self._steps.limits(self._planned.limits)
            group.send(StepLimit(self.stage.limits.max_num_batched_tokens))

    async def _after_the_rush(self) -> None:
        """Starting spares takes seconds of processor time, which those who are waiting should have first."""
        deadline = time.monotonic() + _RUSH
        while self._owner.catching_up and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def _place(self) -> Allocation:
        if self._shunned:
            with contextlib.suppress(PolystageError):
                return await self._placer.place(self._planned, afresh=True, shunned=self._shunned)
        self._shunned, afresh = [], False  # with nowhere new to go, it begins again from where it was last ready
        while True:
            before = await self._placer.capacity()
            try:
                allocation = await self._placer.place(self._planned, afresh)
            except PolystageError as missing:
                news = f"{missing}\nIt will be served again when there is room."
                self._become("unplaced", str(missing), None if str(missing) == self.detail else news)
                while afresh and await self._placer.capacity() == before:
                    await asyncio.sleep(1)
                afresh = True
            else:
                if afresh:
                    self._become("restarting", f"{self._name} has found room and is loading.")
                return allocation

    async def _check_weights(self, group: RankGroup) -> None:
        """Nodes may have different copies of a folder, and a folder may be written over while it is served."""
        expected = self._owner.weights or group.ranks[0].weights
        for number, rank in enumerate(group.ranks):
            if rank.weights != expected:
                cause = f"{self._plan.source} has other weights there than the stage's other or earlier ranks loaded."
                remedy = "Give every node the same files. To serve new ones, start the server again."
                group.fail(number, Failed(cause, remedy, raised=True))
                await group.unless_failed(asyncio.Future())
        self._owner.weights = expected

    async def _prove(self, group: RankGroup) -> None:
        """Ready means that a request has gone through every rank. Other kinds of stage run a job as they load."""
        if self.stage.kind != "token":
            return
        group.send(Request(_PROBE, [0], min(2, self.stage.limits.max_model_len - 1)))
        while not (output := await group.unless_failed(self._probed.get())).finish or output.error:
            if output.error:
                group.fail(0, Failed(output.error, raised=True))

    def _deliver(self, output: Delivery) -> None:
        if isinstance(output, Output) and output.id == _PROBE:
            self._probed.put_nowait(output)
        elif isinstance(output, JobProgress):  # a restart would undo it, so it does not count as progress
            if isinstance(job := self.entries.get(output.id), JobEntry):
                job.stepped(output.done)
        elif entry := self.entries.get(output.id):
            entry.record(output)
            if isinstance(entry, TokenEntry) and isinstance(output, Output):
                self._owner.heard(entry, len(output.tokens))
            self._backoff.progress()
            if entry.finish or (isinstance(output, Output) and output.finish):
                del self.entries[output.id]
                self._owner.resume([] if entry.finish else [entry])
                self._owner.changed()

    def _mourn(self, failure: GroupFailure) -> float:
        failed, rank = failure.failed, self.stage.ranks[failure.rank]
        if self._ready_since is None:
            self._false_starts += 1
            self._shunned += [rank] * (self._false_starts == _FALSE_STARTS)
        if failed.damage == "hardware":
            self._placer.faulty.add(rank.place)
        elif failed.raised and self._ready_since is None:
            self._load_error = str(failure)
        if failed.damage == "memory" and self.stage.kind == "token" and self.stage.limits.max_num_batched_tokens > 1:
            self._steps.shrink()
        pause, news = self._go_down(str(failure), blame=None if failed.damage == "hardware" else failed.cause)
        self._owner.changed(news)
        return pause

    def _start_over(self, error: Exception) -> float:
        """After an error in this process, in Ray's calls or in ours. Neither its group nor its place is trusted."""
        cause = f"{self._name} could not be kept running: {type(error).__name__}: {error}"
        self._log_error()
        if self._ready_since is None:
            self._load_error = cause
        pause, news = self._go_down(cause, blame=None)
        self._let_go()
        with contextlib.suppress(Exception):  # it may be what raised, and the next life must come all the same
            self._owner.changed(news)
        return pause

    def _go_down(self, cause: str, blame: str | None) -> tuple[float, str | None]:
        """The seconds until its next life, and any news. ``blame`` is what a lone request may have caused."""
        now, backoff = time.monotonic(), self._backoff
        proven_at, self._ready_since = self._ready_since or now, None
        pause = backoff.fail(cause, served_for=now - proven_at)
        news = f"{cause}\nRestarting it." if backoff.failures == 1 else None
        if guilty := self._hand_back(blame, proven_at):
            backoff.progress()
            pause, news = 0, f"Request {guilty} keeps stopping its worker, and has been failed."
        if backoff.crash_loop:
            looping = f"{self._name} has failed {backoff.failures} times in a row, and is tried again"
            news = None if self.state == "failed" else f"{looping} at longer intervals."
            self.state, self.detail = "failed", f"{looping} after {pause:g} s.\n{backoff.causes}"
        else:
            self.state, self.detail = "starting" if self.state == "starting" else "restarting", backoff.causes
        return pause, news

    def _hand_back(self, blame: str | None, proven_at: float) -> str | None:
        """Return its requests to the pipeline. If one is to blame, fail it and give its id."""
        entries, self.entries = list(self.entries.values()), {}
        for entry in entries:
            entry.interrupt(len(entries) == 1 and blame is not None, proven_at)
            self._log(entry, "interrupted")
        if len(entries) == 1 and entries[0].guilty:
            message = "This request stopped its worker twice while running by itself, so it is not tried again."
            entries[0].fail(InternalError(f"{message} {blame}", code="request_kills_worker"))
            return entries[0].context.id if entries[0].context else entries[0].id
        self.interrupted += len(entries)
        self._owner.resume(entries)
        return None

    def _become(self, state: str, detail: str | None, news: str | None = None) -> None:
        self.state, self.detail = state, detail
        self._owner.changed(news)

    def _leave(self) -> None:
        allocation, self._allocation = self._allocation, None
        if allocation:
            self._placer.release(allocation)
