"""One model's running stages, and the journal of the requests in them."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from polystage.actors.group import RankGroup
from polystage.actors.messages import Abort, Progress
from polystage.cluster.journal import JournalEntry
from polystage.engine.request import Output, Request
from polystage.placement.plan import Plan


class Pipeline:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.failure: str | None = None
        self._journal: dict[str, JournalEntry] = {}
        self._group = RankGroup(plan, plan.stages[0], self._record)
        self._group.failure.add_done_callback(self._fail)

    async def start(self) -> None:
        await self._group.start()
        self.plan.notes += self._group.notes

    def stop(self) -> None:
        self._group.stop()

    @contextlib.contextmanager
    def submit(self, request: Request) -> Iterator[JournalEntry]:
        """Run a request for as long as the block lasts. Leaving early frees its work."""
        entry = self._journal[request.id] = JournalEntry(request)
        if self.failure:
            entry.record(Output(request.id, [], "error", self.failure))
        else:
            self._group.send(request)
        try:
            yield entry
        finally:
            del self._journal[request.id]
            if entry.finish is None:
                self._group.send(Abort(request.id))

    @property
    def progress(self) -> Progress:
        """That of the rank furthest behind."""
        loading = [rank.progress or Progress("starting ranks") for rank in self._group.ranks if rank.state != "ready"]
        return min(loading, key=lambda each: each.fraction or 0, default=Progress("answering a first request"))

    def describe(self) -> dict[str, Any]:
        """The plan, with what its ranks are doing now."""
        whole = self.plan.as_json()
        stage = whole["stages"][0]
        stage["load"] = dataclasses.asdict(self._group.load)
        for rank, live in zip(stage["ranks"], self._group.ranks, strict=True):
            rank.update(pid=live.pid, state=live.state, restarts=live.restarts)
        return whole

    def _record(self, output: Output) -> None:
        if entry := self._journal.get(output.id):
            entry.record(output)

    def _fail(self, failure: asyncio.Future[str]) -> None:
        self.failure = failure.result()
        for entry in self._journal.values():
            if entry.finish is None:
                entry.record(Output(entry.request.id, [], "error", self.failure))
