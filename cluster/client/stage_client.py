"""One running stage: its replicas, the work that waits for them, and which gets what."""

import asyncio
import contextlib
import dataclasses
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ray.exceptions import ObjectLostError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Abort
from polystage.actors.supervisor.autoscaler import Autoscaler
from polystage.actors.supervisor.placer import Placer
from polystage.actors.supervisor.replica import Replica
from polystage.cluster.client.journal import JobEntry, JournalEntry, TokenEntry, Watcher
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.router import Router
from polystage.cluster.core.errors import Unavailable
from polystage.cluster.core.request_context import current_priority, log
from polystage.engine.request import StageJob
from polystage.placement.plan import Plan, StagePlan

_Entry = TypeVar("_Entry", bound=JournalEntry)
BEST_FIRST = ("ready", "starting", "restarting", "unplaced", "asleep", "failed")


class StageClient:
    def __init__(
        self, plan: Plan, stage: StagePlan, placer: Placer, metrics: Metrics, tell: Callable[[str | None], None]
    ) -> None:
        """``tell`` hears of each change, with any news for the operator."""
        self.stage = stage
        self.finished = 0
        self.weights: str | None = None
        self.backlog: Callable[[], int] = lambda: 0  # work for it that waits somewhere else
        self._tell, self._metrics, self._patience = tell, metrics, plan.options.recovery_timeout
        self._scaler = Autoscaler(stage.first_replicas, stage.data_parallel, plan.options.scale_down_delay)
        self._waiting: dict[str, JournalEntry] = {}  # on no replica
        self._router = Router(stage.data_parallel, stage.cache_tokens if stage.limits.prefix_caching else 0)
        # A replica has one step of jobs running and the next at hand. The rest go to whichever is free first.
        # A token engine keeps its own queue, unless a replica may come that should get a share of it.
        tokens = stage.limits.max_num_seqs if stage.first_replicas < stage.data_parallel else math.inf
        self._depth = {"batch": 2 * stage.limits.max_num_seqs, "chunk": 1}.get(stage.kind, tokens)
        self.replicas = [Replica(plan, stage, number, placer, self) for number in range(stage.data_parallel)]
        self._keep(stage.first_replicas)
        self._clock = asyncio.create_task(self._tick())

    @property
    def best(self) -> Replica:
        """The replica that is nearest to answering. Its state is the stage's."""
        return min(self.replicas, key=lambda each: BEST_FIRST.index(each.state))

    @property
    def queued(self) -> int:
        """Work that has not begun, wherever it waits."""
        return len(self._waiting) + self.backlog() + sum(each.load.waiting for each in self.replicas)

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
            self._account(entry)
            self._waiting.pop(entry.id, None)
            for replica in self.replicas:
                if replica.entries.pop(entry.id, None) and replica.group:
                    replica.group.send(Abort(entry.id))
            self._dispatch()

    async def run(self, inputs: Any, finish: float = 0.0, watch: Watcher | None = None) -> wire.PayloadRef:
        """One job of a batch stage or a chunk stage, by its virtual ``finish`` time. Cancelling this frees its work."""
        with self.submit(JobEntry(StageJob(uuid.uuid4().hex, inputs, (current_priority(), finish)), watch)) as entry:
            return await entry.result()

    async def value(self, inputs: Any, watch: Watcher | None = None) -> Any:
        """The same, for a result that the ingress itself needs. One that is lost on its way is made again."""
        while True:
            with contextlib.suppress(ObjectLostError):
                return wire.decode(await (await self.run(inputs, watch=watch)).reference)

    def changed(self, news: str | None = None) -> None:
        self._dispatch()
        self._tell(news)

    def resume(self, entries: list[JournalEntry]) -> None:
        self._waiting = {entry.id: entry for entry in entries} | self._waiting

    def heard(self, entry: TokenEntry, count: int) -> None:
        self._metrics.heard(self.stage.model, entry, count)

    def _account(self, entry: JournalEntry) -> None:
        if entry.outcome not in ("abandoned", "error", "lost"):
            self.finished += 1
            self._metrics.finished(self.stage.model, self.stage.name, entry)
        if entry.context:
            facts = {"outcome": entry.outcome, "seconds": f"{time.monotonic() - entry.entered:.3f}"}
            log(entry.context, "left", model=self.stage.model, stage=self.stage.name, **facts)

    def _dispatch(self) -> None:
        """Give waiting work to ready replicas. A suspect gets one to itself."""
        if not self._waiting:
            return
        ready = [r for r in self.replicas if r.shown_state == "ready" and not _isolating(r)]
        for entry in _in_turn(each for each in self._waiting.values() if each.suspect):
            emptiest = min(ready, key=lambda each: len(each.entries), default=None)
            if emptiest and not emptiest.entries:
                emptiest.run(self._waiting.pop(entry.id))
                ready.remove(emptiest)
                continue
            # A replica that is restarting or isolating will be empty soon. If there is none, one is left to empty.
            if emptiest and not any(each.state == "restarting" or _isolating(each) for each in self.replicas):
                ready.remove(emptiest)
            break
        if ready:
            self._share_out(ready)

    def _share_out(self, ready: list[Replica]) -> None:
        served, full = set[str](), set[str]()  # groups
        for entry in _in_turn(each for each in self._waiting.values() if not each.suspect):
            if entry.group in full:
                continue
            if replica := self._route(entry, ready):
                replica.run(self._waiting.pop(entry.id))
                served.add(entry.group)
            elif any(each.group == entry.group for replica in ready for each in replica.entries.values()):
                full.add(entry.group)
            else:
                break  # it has nothing yet, so nothing after it has a better claim
        for entry in [each for each in self._waiting.values() if each.group in served]:
            self._waiting[entry.id] = self._waiting.pop(entry.id)  # to the back, so that groups take turns

    def _route(self, entry: JournalEntry, ready: list[Replica]) -> Replica | None:
        """A replica with room for it, and if possible one where it would start at once."""
        roomy = [each for each in ready if _is_among_first(self._depth, each, entry)]
        if len(roomy) > 1:
            roomy = [each for each in roomy if _is_among_first(each.stage.limits.max_num_seqs, each, entry)] or roomy
        loads = {each.number: len(each.entries) for each in roomy}
        return self.replicas[self._router.choose(entry.prefix, loads)] if loads else None

    def _scale(self) -> None:
        work = len(self._waiting) + self.backlog() + sum(len(each.entries) for each in self.replicas)
        need, before = math.ceil(work / self._depth), self._scaler.count
        if self.queued and self.stage.kind == "token":  # a cache may be full before a batch is
            need = max(need, 1 + sum(bool(each.entries) for each in self.replicas))
        self._keep(count := self._scaler.see(need, time.monotonic()))
        self.changed(f"Stage {self.stage.name} has a queue, and grows to {count} replicas." if count > before else None)

    def _keep(self, count: int) -> None:
        """Those stay that are nearest to answering, and then the busiest."""
        order = sorted(self.replicas, key=lambda r: (BEST_FIRST.index(r.state), not r.wanted, -len(r.entries)))
        for place, replica in enumerate(order):
            replica.want(place < count)

    async def _tick(self) -> None:
        last_ready = 0.0
        while True:
            await asyncio.sleep(0.5)
            if self.stage.first_replicas < self.stage.data_parallel:
                self._scale()
            best, now = self.best, time.monotonic()
            last_ready = now if best.state == "ready" else last_ready
            for entry in list(self._waiting.values()) if best.state != "ready" else []:
                if now - max(entry.waiting_since, last_ready) > self._patience:
                    del self._waiting[entry.id]
                    entry.fail(Unavailable(f"The model did not come back in time to finish this. {best.detail}"))

    def describe(self) -> dict[str, Any]:
        """Its plan, with where its ranks are now and what they are doing."""
        stage: dict[str, Any] = self.stage.as_json() | {"ranks": [], "replicas": [], "queued": len(self._waiting)}
        stage |= {"finished": self.finished, "resumed_requests": sum(each.interrupted for each in self.replicas)}
        for replica in self.replicas:
            now, load = replica.stage.as_json(), replica.load
            split = {f"{key}_parallel": now[f"{key}_parallel"] for key in ("tensor", "expert", "pipeline", "sequence")}
            stage["replicas"].append(
                {"state": replica.shown_state, "in_flight": len(replica.entries), **split, **dataclasses.asdict(load)}
            )
            stage |= split if len(self.replicas) == 1 else {}
            for rank, live in zip(now["ranks"], replica.ranks, strict=True):
                rank |= {"replica": replica.number, "pid": live.pid, "state": live.state, "used": live.memory}
                stage["ranks"].append(rank | {"restarts": replica.restarts})
        return stage


def _in_turn(entries: Iterable[JournalEntry]) -> list[JournalEntry]:
    """By precedence, then every group's first before any group's second, and then as they are given."""
    seen: Counter[str] = Counter()

    def key(entry: JournalEntry) -> tuple[tuple[int, float], int]:
        seen[entry.group] += 1
        return entry.precedence, seen[entry.group]

    return sorted(entries, key=key)


def _is_among_first(count: float, replica: Replica, entry: JournalEntry) -> bool:
    """Whether fewer than ``count`` would go before it there. Less urgent work would not, nor what exceeds its share."""
    given = replica.entries.values()
    if len(given) < count:
        return True
    peers = Counter(each.group for each in given if each.precedence == entry.precedence)
    share = peers[entry.group] + 1
    urgent = sum(each.precedence < entry.precedence for each in given)
    return urgent + sum(min(size, share) for size in peers.values()) < count


def _isolating(replica: Replica) -> bool:
    return len(replica.entries) == 1 and next(iter(replica.entries.values())).suspect
