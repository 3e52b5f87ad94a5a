"""Keeping one replica of a stage alive: place it, start it, prove it, and when it fails do so again."""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from typing import Protocol

from polystage.actors.berth import Berth, lost_node
from polystage.actors.group import Delivery, GroupFailure, RankGroup, RankStatus
from polystage.actors.messages import Failed, Load
from polystage.cluster.api.errors import ApiError
from polystage.cluster.backoff import Backoff
from polystage.cluster.journal import JobEntry, JournalEntry, TokenEntry
from polystage.cluster.placer import Placer
from polystage.cluster.visit import log
from polystage.engine.request import Output, Request, Stepped
from polystage.placement.plan import Plan, RankPlan, StagePlan
from polystage.platforms.errors import PolystageError

_PROBE = "probe"
_RUSH = 30.0  # seconds
_FALSE_STARTS = 2  # lives in a row that never became ready, after which the place is suspected


class Owner(Protocol):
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
    """Its state is "asleep", "starting", "ready", "restarting", "unplaced" while nothing fits, or "failed" for good."""

    def __init__(self, plan: Plan, stage: StagePlan, number: int, placer: Placer, owner: Owner) -> None:
        self.number = number
        self.stage = stage.replica(number)
        self.state = "asleep"
        self.wanted = False  # one that is not gets no more work, and sleeps once it has none
        self.detail: str | None = None  # why it is not ready
        self.restarts = 0
        self.interrupted = 0  # requests that it has had to give back
        self.group: RankGroup | None = None
        self.entries: dict[str, JournalEntry] = {}
        self._plan, self._placer, self._owner = plan, placer, owner
        self._name = f"Stage {self.stage.name}" + f", replica {number}," * (stage.data_parallel > 1)
        self._backoff = Backoff()
        self._berth: Berth | None = None
        self._false_starts = 0
        self._load_error: str | None = None
        self._shunned: RankPlan | None = None  # a place to get away from, if there is another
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
        """Why waiting for it would be in vain: it has no place, has been given up, or raised an error as it loaded."""
        return self.detail if self.state in ("failed", "unplaced") else self._load_error

    def run(self, entry: JournalEntry) -> None:
        assert self.group is not None
        self.entries[entry.id] = entry
        self.group.send(entry.attempt)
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
        self._end_group()
        self._leave()

    def _end_group(self) -> None:
        if self.group:
            self._earlier = self.totals
            self.group.stop()

    def _log(self, entry: JournalEntry, event: str) -> None:
        if entry.visit:
            log(entry.visit, event, model=self._plan.model, stage=self.stage.name, replica=self.number)

    async def _supervise(self) -> None:
        try:
            while (pause := await self._live()) is not None:
                await asyncio.sleep(pause)
                self.restarts += 1
        except Exception as error:
            self._become("failed", f"{self._name} cannot be restarted: {type(error).__name__}: {error}")
        self.stop()

    async def _live(self) -> float | None:
        """One life. Returns the seconds until the next, or None if there is to be none."""
        if self._berth and (self._shunned or self.stage.cards & self._placer.faulty or await lost_node(self.stage)):
            self._leave()
        berth = self._berth = self._berth or await self._place()
        self.stage, self._probed = berth.stage, asyncio.Queue()
        group = self.group = RankGroup(self._plan, berth, self.number, self._deliver)
        try:
            await group.start()
            await self._prove(group)
            self._ready_since, self._false_starts, self._load_error = time.monotonic(), 0, None
            self._become("ready", None, None if self.state == "starting" else f"{self._name} is serving again.")
            if self._plan.options.warm_spares:
                await group.unless_failed(self._after_the_rush())
                berth.stand_by()
            return await group.unless_failed(asyncio.Future[float]())
        except GroupFailure as failure:
            self._end_group()
            return self._mourn(failure)

    async def _after_the_rush(self) -> None:
        """Starting spares takes seconds of processor time, which those who are waiting should have first."""
        deadline = time.monotonic() + _RUSH
        while self._owner.catching_up and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def _place(self) -> Berth:
        shunned, self._shunned, afresh = self._shunned, None, False
        if shunned:
            with contextlib.suppress(PolystageError):  # with nowhere else to go, it tries where it was
                return await self._placer.place(self.stage, afresh=True, shunned=shunned)
        while True:
            before = await self._placer.capacity()
            try:
                berth = await self._placer.place(self.stage, afresh)
            except PolystageError as missing:
                news = f"{missing}\nIt will be served again when there is room."
                self._become("unplaced", str(missing), None if str(missing) == self.detail else news)
                while afresh and await self._placer.capacity() == before:
                    await asyncio.sleep(1)
                afresh = True
            else:
                if afresh:
                    self._become("restarting", f"{self._name} has found room and is loading.")
                return berth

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
        elif isinstance(output, Stepped):  # a restart would undo it, so it does not count as progress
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

    def _mourn(self, failure: GroupFailure) -> float | None:
        cause, now, proven_at = str(failure), time.monotonic(), self._ready_since
        state = "starting" if self.state == "starting" else "restarting"
        self._ready_since, self.state = None, state
        self._learn(failure, started=proven_at is not None)
        pause = self._backoff.fail(cause, served_for=now - (proven_at or now))
        news = f"{cause}\nRestarting it." if self._backoff.failures == 1 else None
        if guilty := self._hand_back(failure.failed, proven_at or now):
            self._backoff.progress()
            pause, news = 0, f"Request {guilty} keeps stopping its worker, and has been failed."
        if pause is None:
            gave_up = f"{self._name} has failed {self._backoff.failures} times in a row, and is left stopped."
            self._become("failed", f"{gave_up} The first time:\n{self._backoff.first_cause}", gave_up)
        else:
            self._become(state, cause, news)
        return pause

    def _hand_back(self, failed: Failed, proven_at: float) -> str | None:
        """Return its requests to the pipeline. If one is to blame, fail it and give its id."""
        entries, self.entries = list(self.entries.values()), {}
        for entry in entries:
            entry.interrupt(len(entries) == 1 and failed.damage != "hardware", proven_at)
            self._log(entry, "interrupted")
        if len(entries) == 1 and entries[0].guilty:
            message = "This request stopped its worker twice while running by itself, so it is not tried again."
            entries[0].fail(ApiError(f"{message} {failed.cause}", status=500, code="request_kills_worker"))
            return entries[0].visit.id if entries[0].visit else entries[0].id
        self.interrupted += len(entries)
        self._owner.resume(entries)
        return None

    def _learn(self, failure: GroupFailure, started: bool) -> None:
        failed, rank = failure.failed, self.stage.ranks[failure.rank]
        self._false_starts += not started
        if self._false_starts == _FALSE_STARTS:
            self._shunned = rank
        if failed.damage == "hardware":
            self._placer.faulty.add(rank.place)
        elif failed.raised and not started:
            self._load_error = str(failure)
        if failed.damage == "memory" and self.stage.kind == "token":
            rows = -(-self.stage.limits.max_num_batched_tokens // 2)
            self.stage.limits = dataclasses.replace(self.stage.limits, max_num_batched_tokens=rows)

    def _become(self, state: str, detail: str | None, news: str | None = None) -> None:
        self.state, self.detail = state, detail
        self._owner.changed(news)

    def _leave(self) -> None:
        if self._berth:
            self._placer.release(self._berth)
            self._berth = None
