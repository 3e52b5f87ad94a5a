"""One model's running stages, and the journal of the requests in them."""

import asyncio
import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from polystage.actors.group import RankStatus
from polystage.actors.messages import Abort, Load, Progress
from polystage.cluster.api.errors import ApiError
from polystage.cluster.journal import JournalEntry
from polystage.cluster.placer import Placer
from polystage.cluster.replica import Replica
from polystage.cluster.router import Router
from polystage.engine.request import Request
from polystage.placement.plan import Plan

_BEST_FIRST = ("ready", "starting", "restarting", "unplaced", "failed")


class Pipeline:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.news: deque[tuple[float, str]] = deque(maxlen=50)  # what the operator should hear of, and when
        stage, placer = plan.stages[0], Placer(plan)
        self._waiting: dict[str, JournalEntry] = {}  # on no replica
        self._router = Router(stage.data_parallel, stage.cache_tokens if stage.limits.prefix_caching else 0)
        self._change = asyncio.Event()
        self.replicas = [Replica(plan, number, placer, self) for number in range(stage.data_parallel)]
        self._clock = asyncio.create_task(self._expire())

    @property
    def best(self) -> Replica:
        """The replica that is nearest to answering. Its state is the pipeline's."""
        return min(self.replicas, key=lambda each: _BEST_FIRST.index(each.state))

    async def next_change(self) -> None:
        await self._change.wait()

    def stop(self) -> None:
        self._clock.cancel()
        for replica in self.replicas:
            replica.stop()

    @contextlib.contextmanager
    def submit(self, request: Request) -> Iterator[JournalEntry]:
        """Run a request for as long as the block lasts. Leaving early frees its work."""
        entry = self._waiting[request.id] = JournalEntry(request)
        self._dispatch()
        try:
            yield entry
        finally:
            self._waiting.pop(request.id, None)
            for replica in self.replicas:
                if replica.entries.pop(request.id, None) and replica.group:
                    replica.group.send(Abort(request.id))
            self._dispatch()

    def changed(self, news: str | None = None) -> None:
        if news:
            self.news.append((time.time(), news))
        self._dispatch()
        self._change.set()
        self._change = asyncio.Event()

    def resume(self, entries: list[JournalEntry]) -> None:
        self._waiting = {entry.request.id: entry for entry in entries} | self._waiting

    def _dispatch(self) -> None:
        """Give waiting requests to ready replicas. A suspect gets one to itself."""
        if not self._waiting:
            return
        ready = [r for r in self.replicas if r.state == "ready" and not _isolating(r)]
        for entry in [each for each in self._waiting.values() if each.suspect]:
            emptiest = min(ready, key=lambda each: len(each.entries), default=None)
            if emptiest and not emptiest.entries:
                emptiest.run(self._waiting.pop(entry.request.id))
                ready.remove(emptiest)
                continue
            # A replica that is restarting or isolating will be empty soon. If there is none, one is left to empty.
            if emptiest and not any(each.state == "restarting" or _isolating(each) for each in self.replicas):
                ready.remove(emptiest)
            break
        for entry in [each for each in self._waiting.values() if not each.suspect] if ready else []:
            chosen = self._router.choose(entry.request.prompt, {each.number: len(each.entries) for each in ready})
            self.replicas[chosen].run(self._waiting.pop(entry.request.id))

    async def _expire(self) -> None:
        limit = self.plan.options.recovery_timeout
        while True:
            await asyncio.sleep(0.5)
            best, now = self.best, time.monotonic()
            for entry in list(self._waiting.values()) if best.state != "ready" else []:
                if best.state == "failed" or now - entry.waiting_since > limit:
                    del self._waiting[entry.request.id]
                    entry.fail(
                        ApiError(f"The model did not come back in time to finish this. {best.detail}", status=503)
                    )

    @property
    def progress(self) -> Progress:
        """That of the rank furthest behind."""
        ranks = [rank for replica in self.replicas for rank in _statuses(replica)]
        loading = [rank.progress or Progress("starting ranks") for rank in ranks if rank.state != "ready"]
        return min(loading, key=lambda each: each.fraction or 0, default=Progress("answering a first request"))

    @property
    def notes(self) -> list[str]:
        found = (note for replica in self.replicas if replica.group for note in replica.group.notes)
        return [*self.plan.notes, *dict.fromkeys(found)]

    def describe(self) -> dict[str, Any]:
        """The plan, with where its ranks are now and what they are doing."""
        whole = self.plan.as_json()
        whole["notes"] = self.notes
        whole["problems"] = list(dict.fromkeys(each.detail for each in self.replicas if each.detail))
        whole["fits"] = all(each.state != "unplaced" for each in self.replicas)
        whole["events"] = [{"time": when, "text": text} for when, text in self.news]
        stage = whole["stages"][0]
        stage |= {"ranks": [], "replicas": [], "resumed_requests": sum(each.interrupted for each in self.replicas)}
        for replica in self.replicas:
            now, load = replica.stage.as_json(), replica.group.load if replica.group else Load()
            split = {key: now[key] for key in ("tensor_parallel", "expert_parallel", "pipeline_parallel")}
            stage["replicas"].append({"state": replica.state, **split, **dataclasses.asdict(load)})
            stage |= split if len(self.replicas) == 1 else {}
            for rank, live in zip(now["ranks"], _statuses(replica), strict=True):
                stage["ranks"].append(
                    rank
                    | {"replica": replica.number, "pid": live.pid, "state": live.state, "restarts": replica.restarts}
                )
        return whole


def _isolating(replica: Replica) -> bool:
    return len(replica.entries) == 1 and next(iter(replica.entries.values())).suspect


def _statuses(replica: Replica) -> list[RankStatus]:
    return replica.group.ranks if replica.group else [RankStatus() for _ in replica.stage.ranks]
