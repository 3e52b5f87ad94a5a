"""One running stage: its replicas, the work that waits for them, and which gets what."""

import asyncio
import contextlib
import dataclasses
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ray.exceptions import ObjectLostError

from polystage.actors import wire
from polystage.actors.group import RankStatus
from polystage.actors.messages import Abort, Load
from polystage.cluster.api.errors import ApiError
from polystage.cluster.journal import JobEntry, JournalEntry, Watcher
from polystage.cluster.placer import Placer
from polystage.cluster.replica import Replica
from polystage.cluster.router import Router
from polystage.engine.request import Job
from polystage.placement.plan import Plan, StagePlan

_Entry = TypeVar("_Entry", bound=JournalEntry)
BEST_FIRST = ("ready", "starting", "restarting", "unplaced", "failed")


class Station:
    def __init__(self, plan: Plan, stage: StagePlan, placer: Placer, tell: Callable[[str | None], None]) -> None:
        """``tell`` hears of each change, with any news for the operator."""
        self.stage = stage
        self.finished = 0
        self._tell, self._patience = tell, plan.options.recovery_timeout
        self._waiting: dict[str, JournalEntry] = {}  # on no replica
        self._router = Router(stage.data_parallel, stage.cache_tokens if stage.limits.prefix_caching else 0)
        # A replica has one step of jobs running and the next at hand. The rest go to whichever is free first.
        self._depth = {"batch": 2 * stage.limits.max_num_seqs, "chunk": 1}.get(stage.kind, float("inf"))
        self.replicas = [Replica(plan, stage, number, placer, self) for number in range(stage.data_parallel)]
        self._clock = asyncio.create_task(self._expire())

    @property
    def best(self) -> Replica:
        """The replica that is nearest to answering. Its state is the stage's."""
        return min(self.replicas, key=lambda each: BEST_FIRST.index(each.state))

    @property
    def ranks(self) -> list[RankStatus]:
        return [rank for replica in self.replicas for rank in _statuses(replica)]

    @property
    def catching_up(self) -> bool:
        lists = (self._waiting, *(each.entries for each in self.replicas))
        return not self.finished or any(entry.interrupted for each in lists for entry in each.values())

    def stop(self) -> None:
        self._clock.cancel()
        for replica in self.replicas:
            replica.stop()

    @contextlib.contextmanager
    def submit(self, entry: _Entry) -> Iterator[_Entry]:
        """Run it for as long as the block lasts. Leaving early frees its work."""
        self._waiting[entry.id] = entry
        self._dispatch()
        try:
            yield entry
        finally:
            self.finished += entry.finish not in (None, "error", "lost")
            self._waiting.pop(entry.id, None)
            for replica in self.replicas:
                if replica.entries.pop(entry.id, None) and replica.group:
                    replica.group.send(Abort(entry.id))
            self._dispatch()

    async def run(self, inputs: Any, watch: Watcher | None = None) -> wire.Parcel:
        """One job of a batch stage or a chunk stage. Cancelling this frees its work."""
        with self.submit(JobEntry(Job(uuid.uuid4().hex, inputs), watch)) as entry:
            return await entry.result()

    async def value(self, inputs: Any, watch: Watcher | None = None) -> Any:
        """The same, for a result that the ingress itself needs. One that is lost on its way is made again."""
        while True:
            with contextlib.suppress(ObjectLostError):
                return wire.decode(await (await self.run(inputs, watch)).reference)

    def changed(self, news: str | None = None) -> None:
        self._dispatch()
        self._tell(news)

    def resume(self, entries: list[JournalEntry]) -> None:
        self._waiting = {entry.id: entry for entry in entries} | self._waiting

    def _dispatch(self) -> None:
        """Give waiting work to ready replicas. A suspect gets one to itself."""
        if not self._waiting:
            return
        ready = [r for r in self.replicas if r.state == "ready" and not _isolating(r)]
        for entry in [each for each in self._waiting.values() if each.suspect]:
            emptiest = min(ready, key=lambda each: len(each.entries), default=None)
            if emptiest and not emptiest.entries:
                emptiest.run(self._waiting.pop(entry.id))
                ready.remove(emptiest)
                continue
            # A replica that is restarting or isolating will be empty soon. If there is none, one is left to empty.
            if emptiest and not any(each.state == "restarting" or _isolating(each) for each in self.replicas):
                ready.remove(emptiest)
            break
        for entry in [each for each in self._waiting.values() if not each.suspect] if ready else []:
            loads = {each.number: len(each.entries) for each in ready if len(each.entries) < self._depth}
            if not loads:
                break
            self.replicas[self._router.choose(entry.prefix, loads)].run(self._waiting.pop(entry.id))

    async def _expire(self) -> None:
        last_ready = 0.0
        while True:
            await asyncio.sleep(0.5)
            best, now = self.best, time.monotonic()
            last_ready = now if best.state == "ready" else last_ready
            for entry in list(self._waiting.values()) if best.state != "ready" else []:
                if best.state == "failed" or now - max(entry.waiting_since, last_ready) > self._patience:
                    del self._waiting[entry.id]
                    entry.fail(
                        ApiError(f"The model did not come back in time to finish this. {best.detail}", status=503)
                    )

    def describe(self) -> dict[str, Any]:
        """Its plan, with where its ranks are now and what they are doing."""
        stage: dict[str, Any] = self.stage.as_json() | {"ranks": [], "replicas": [], "queued": len(self._waiting)}
        stage |= {"finished": self.finished, "resumed_requests": sum(each.interrupted for each in self.replicas)}
        for replica in self.replicas:
            now, load = replica.stage.as_json(), replica.group.load if replica.group else Load()
            split = {f"{key}_parallel": now[f"{key}_parallel"] for key in ("tensor", "expert", "pipeline", "sequence")}
            stage["replicas"].append(
                {"state": replica.state, "in_flight": len(replica.entries), **split, **dataclasses.asdict(load)}
            )
            stage |= split if len(self.replicas) == 1 else {}
            for rank, live in zip(now["ranks"], _statuses(replica), strict=True):
                stage["ranks"].append(
                    rank
                    | {"replica": replica.number, "pid": live.pid, "state": live.state, "restarts": replica.restarts}
                )
        return stage


def _isolating(replica: Replica) -> bool:
    return len(replica.entries) == 1 and next(iter(replica.entries.values())).suspect


def _statuses(replica: Replica) -> list[RankStatus]:
    return replica.group.ranks if replica.group else [RankStatus() for _ in replica.stage.ranks]
