"""Keeping one replica of a stage alive: place it, start it, prove it, and when it fails do so again."""

import asyncio
import dataclasses
import time
from typing import Protocol

from polystage.actors.berth import Berth, lost_node
from polystage.actors.group import GroupFailure, RankGroup
from polystage.actors.messages import Failed
from polystage.cluster.backoff import Backoff
from polystage.cluster.journal import JournalEntry
from polystage.cluster.placer import Placer
from polystage.engine.request import Output, Request
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError

_PROBE = "probe"


class Owner(Protocol):
    def changed(self, news: str | None = None) -> None:
        """A replica's state or load has changed. ``news`` is for the operator."""

    def orphaned(self, entries: list[JournalEntry], cause: str) -> bool:
        """These were on a replica that failed. Returns whether one of them is to blame."""


class Replica:
    """Its state is "starting", "ready", "restarting", "unplaced" while nothing fits, or "failed" for good."""

    def __init__(self, plan: Plan, number: int, placer: Placer, owner: Owner) -> None:
        self.number = number
        self.stage = plan.stages[0].replica(number)
        self.state = "starting"
        self.detail: str | None = None  # why it is not ready
        self.restarts = 0
        self.group: RankGroup | None = None
        self.entries: dict[str, JournalEntry] = {}
        self._plan, self._placer, self._owner = plan, placer, owner
        self._name = f"Stage {self.stage.name}" + f", replica {number}," * (plan.stages[0].data_parallel > 1)
        self._backoff = Backoff()
        self._berth: Berth | None = None
        self._ready_since: float | None = None
        self._probed: asyncio.Queue[Output] = asyncio.Queue()
        self._task = asyncio.create_task(self._supervise())

    def run(self, entry: JournalEntry) -> None:
        assert self.group is not None
        self.entries[entry.request.id] = entry
        self.group.send(entry.request)

    def stop(self) -> None:
        self._task.cancel()
        if self.group:
            self.group.stop()
        self._leave()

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
        if self._berth and (self.stage.cards & self._placer.faulty or await lost_node(self.stage)):
            self._leave()
        berth = self._berth = self._berth or await self._place()
        self.stage, self._probed = berth.stage, asyncio.Queue()
        group = self.group = RankGroup(self._plan, berth, self.number, self._deliver)
        try:
            await group.start()
            await self._prove(group)
            self._ready_since = time.monotonic()
            self._become("ready", None, None if self.state == "starting" else f"{self._name} is serving again.")
            if self._plan.options.warm_spares:
                berth.stand_by()
            return await group.unless_failed(asyncio.Future[float]())
        except GroupFailure as failure:
            group.stop()
            return self._mourn(failure)

    async def _place(self) -> Berth:
        afresh = False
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
        """Ready means that a request has gone through every rank."""
        group.send(Request(_PROBE, [0], min(2, self.stage.limits.max_model_len - 1)))
        while not (await group.unless_failed(self._probed.get())).finish:
            pass

    def _deliver(self, output: Output) -> None:
        if output.id == _PROBE:
            self._probed.put_nowait(output)
        elif entry := self.entries.get(output.id):
            suspect = entry.suspect
            entry.record(output)
            self._backoff.progress()
            if output.finish:
                del self.entries[output.id]
            if suspect or output.finish:
                self._owner.changed()

    def _mourn(self, failure: GroupFailure) -> float | None:
        cause, failed, first = str(failure), failure.failed, self.state == "starting"
        served_for, self._ready_since = time.monotonic() - (self._ready_since or time.monotonic()), None
        self._learn(failed, failure.rank)
        self.state, entries, self.entries = "restarting", list(self.entries.values()), {}
        pause = self._backoff.fail(cause, served_for)
        news = f"{cause}\nRestarting it." if self._backoff.failures == 1 else None
        if self._owner.orphaned(entries, failed.cause):
            self._backoff.progress()
            pause = 0
        # An error in the first load would only come again. A killed process or a bad card may not.
        if first and failed.log and failed.damage != "hardware":
            self._become("failed", cause)
            return None
        if pause is None:
            gave_up = f"{self._name} has failed {self._backoff.failures} times in a row, and is left stopped."
            self._become("failed", f"{gave_up} The first time:\n{self._backoff.first_cause}", gave_up)
        else:
            self._become("starting" if first else "restarting", cause, news)
        return pause

    def _learn(self, failed: Failed, rank: int) -> None:
        if failed.damage == "hardware":
            self._placer.faulty.add((self.stage.ranks[rank].node, self.stage.ranks[rank].device))
        elif failed.damage == "memory":
            # Only a lone rank can retry in place: its peers would have gone on into the next collective.
            limits = self.stage.limits
            self.stage.limits = dataclasses.replace(
                limits, max_num_batched_tokens=-(-limits.max_num_batched_tokens // 2)
            )

    def _become(self, state: str, detail: str | None, news: str | None = None) -> None:
        self.state, self.detail = state, detail
        self._owner.changed(news)

    def _leave(self) -> None:
        if self._berth:
            self._placer.release(self._berth)
            self._berth = None
