"""One model's running stages, and the journal of the requests in them."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from polystage.actors.group import RankGroup
from polystage.actors.messages import Abort, Progress
from polystage.cluster.journal import JournalEntry
from polystage.cluster.router import Router
from polystage.engine.request import Output, Request
from polystage.placement.plan import Plan


class Pipeline:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.failure: str | None = None
        self._journal: dict[str, JournalEntry] = {}
        stage = plan.stages[0]
        self._groups = [RankGroup(plan, stage, replica, self._record) for replica in range(stage.data_parallel)]
        self._loads = dict.fromkeys(range(stage.data_parallel), 0)
        self._router = Router(stage.data_parallel, stage.cache_tokens if stage.limits.prefix_caching else 0)
        for group in self._groups:
            group.failure.add_done_callback(self._fail)

    @property
    def replicas(self) -> int:
        return len(self._groups)

    async def start(self) -> None:
        # One after another, so that each replica gets the run of cards that was planned for it.
        for group in self._groups:
            await group.reserve()
        await asyncio.gather(*(group.start() for group in self._groups))
        self.plan.notes += dict.fromkeys(note for group in self._groups for note in group.notes)

    def stop(self) -> None:
        for group in self._groups:
            group.stop()

    @contextlib.contextmanager
    def submit(self, request: Request, replica: int | None = None) -> Iterator[JournalEntry]:
        """Run a request for as long as the block lasts. Leaving early frees its work."""
        entry = self._journal[request.id] = JournalEntry(request)
        replica = self._router.choose(request.prompt, self._loads) if replica is None else replica
        self._loads[replica] += 1
        if self.failure:
            entry.record(Output(request.id, [], "error", self.failure))
        else:
            self._groups[replica].send(request)
        try:
            yield entry
        finally:
            del self._journal[request.id]
            self._loads[replica] -= 1
            if entry.finish is None:
                self._groups[replica].send(Abort(request.id))

    @property
    def progress(self) -> Progress:
        """That of the rank furthest behind."""
        ranks = [rank for group in self._groups for rank in group.ranks.values()]
        loading = [rank.progress or Progress("starting ranks") for rank in ranks if rank.state != "ready"]
        return min(loading, key=lambda each: each.fraction or 0, default=Progress("answering a first request"))

    def describe(self) -> dict[str, Any]:
        """The plan, with what its ranks are doing now."""
        whole = self.plan.as_json()
        stage = whole["stages"][0]
        stage["replicas"] = [dataclasses.asdict(group.load) for group in self._groups]
        for group in self._groups:
            for number, live in group.ranks.items():
                stage["ranks"][number].update(pid=live.pid, state=live.state, restarts=live.restarts)
        return whole

    def _record(self, output: Output) -> None:
        if entry := self._journal.get(output.id):
            entry.record(output)

    def _fail(self, failure: asyncio.Future[str]) -> None:
        self.failure = self.failure or failure.result()
        for entry in self._journal.values():
            if entry.finish is None:
                entry.record(Output(entry.request.id, [], "error", self.failure))
