"""One stage, as an ingress uses it: the work that waits for its replicas, and which replica gets what."""

import asyncio
import contextlib
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from ray.exceptions import ObjectLostError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Transcript
from polystage.actors.protocol.state import BEST_FIRST, ReplicaInfo
from polystage.cluster.client.journal import JobEntry, JournalEntry, TokenEntry, Watcher
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.replica_client import ReplicaClient
from polystage.cluster.client.router import Router
from polystage.cluster.core.errors import Unavailable
from polystage.cluster.core.request_context import current_priority, log
from polystage.engine.request import StageJob
from polystage.placement.options import Options
from polystage.placement.plan import StagePlan

_Entry = TypeVar("_Entry", bound=JournalEntry)
_TRANSCRIPT_TIMEOUT = 2.0  # seconds


class Prefill(Protocol):
    """As ``PrefillClient``."""

    def start(self, entry: TokenEntry, replica: ReplicaClient, engine: int) -> None: ...

    def stop(self, entry: TokenEntry, answered: bool) -> None: ...


class StageClient:
    """During an update it has the replicas of every version that can take over each other's work."""

    def __init__(self, stage: StagePlan, metrics: Metrics, reset_backoff: Callable[[str, str], object]) -> None:
        self.replicas: list[ReplicaClient] = []
        self.waiting: dict[str, JournalEntry] = {}  # on no replica
        self.backlog: Callable[[], int] = lambda: 0  # work for it that waits somewhere else
        self.prefill: Prefill | None = None  # the stage that computes its long prompts
        self.ingresses, self.hang_timeout, self._recovery_timeout = 1, 0, 0
        self._stage, self._metrics, self._reset_backoff = stage, metrics, reset_backoff
        self._router = Router(0)
        self._last_ready = 0.0
        metrics.add_stage(stage)

    @property
    def replaying(self) -> bool:
        """Whether a request that was interrupted has yet to get anywhere."""
        lists = (self.waiting, *(each.entries for each in self.replicas))
        return any(entry.interrupted for each in lists for entry in each.values())

    def update(self, replicas: list[ReplicaInfo], options: Options, ingresses: int) -> None:
        """From the supervisor's latest state. With no replicas, the stage has gone for good."""
        self.ingresses, self.hang_timeout = max(1, ingresses), options.hang_timeout
        self._recovery_timeout, known = options.recovery_timeout, {each.info.id: each for each in self.replicas}
        self.replicas = [known.pop(each.id) if each.id in known else ReplicaClient(each, self) for each in replicas]
        for gone in known.values():
            gone.disconnect()
            self._router.forget(gone.info.id)
        for number, (replica, info) in enumerate(zip(self.replicas, replicas, strict=True)):
            replica.number = number
            replica.update(info)
        if replicas:
            stage = replicas[0].stage
            self._router.resize(stage.cache_tokens * stage.engines * stage.limits.prefix_caching)
        self._rebalance()
        self._give_up()

    def tick(self, seconds: float) -> None:
        for replica in self.replicas:
            replica.tick(seconds)
        self._rebalance()
        self._give_up()

    @contextlib.contextmanager
    def submit(self, entry: _Entry) -> Iterator[_Entry]:
        """Run it for as long as the block lasts. Leaving early frees its work."""
        if not entry.finish:
            self.waiting[entry.id] = entry
            self.dispatch() if self.replicas else self._give_up()
        try:
            yield entry
        finally:
            self._stop_prefill(entry)
            self._account(entry)
            self.waiting.pop(entry.id, None)
            for replica in self.replicas:
                replica.abort(entry)
            self.dispatch()

    async def run(self, inputs: Any, finish: float = 0.0, watch: Watcher | None = None) -> wire.PayloadRef:
        """One job of a batch or diffusion stage, by its virtual ``finish`` time. Cancelling this frees its work."""
        with self.submit(JobEntry(StageJob(uuid.uuid4().hex, inputs, (current_priority(), finish)), watch)) as entry:
            return await entry.result()

    async def value(self, inputs: Any, watch: Watcher | None = None) -> Any:
        """The same, for a result that the ingress itself needs. One that is lost on its way is made again."""
        while True:
            with contextlib.suppress(ObjectLostError):
                return wire.decode(await (await self.run(inputs, watch=watch)).reference)

    async def transcripts(self, keys: list[str]) -> list[list[Transcript]]:
        """For each key, what the engines have kept under it. A request that was moved is on more than one."""
        connections = (each.connection for each in self.replicas if each.connection and each.info.responsive)
        calls = (each.transcripts(keys, engine) for each in connections for engine in range(len(each.loads)))
        asked = (asyncio.wait_for(each, _TRANSCRIPT_TIMEOUT) for each in calls)
        answers = [each for each in await asyncio.gather(*asked, return_exceptions=True) if isinstance(each, list)]
        return [[found for each in answers if (found := each[at])] for at in range(len(keys))]

    def resume(self, entries: list[JournalEntry], interrupted: bool) -> None:
        for entry in entries:
            self._stop_prefill(entry)
        if entries:
            self.waiting = {entry.id: entry for entry in entries} | self.waiting
            self._metrics.resumed(self._stage, len(entries) * interrupted)

    def record_tokens(self, entry: TokenEntry, count: int) -> None:
        if entry.kv_transfer:
            self._stop_prefill(entry, answered=not entry.error)
        self._metrics.record_tokens(self._stage.model, entry, count)

    def reset_backoff(self, replica: str, request: str) -> None:
        self._reset_backoff(replica, f"Request {request} keeps stopping its worker, and has been failed.")

    def dispatch(self) -> None:
        """Give waiting work to ready replicas. A suspect gets one to itself."""
        if not self.waiting:
            return
        ready = [each for each in self.replicas if each.connected and not _isolating(each)]
        for entry in _in_turn(each for each in self.waiting.values() if each.suspect):
            emptiest = min(self._able(entry, ready), key=lambda each: len(each.entries), default=None)
            if emptiest and not emptiest.entries:
                emptiest.run(self.waiting.pop(entry.id))
                ready.remove(emptiest)
                continue
            # A replica that is restarting or isolating will be empty soon. If there is none, one is left to empty.
            if emptiest and not any(each.info.state == "restarting" or _isolating(each) for each in self.replicas):
                ready.remove(emptiest)
            break
        if ready:
            self._share_out(ready)

    def _share_out(self, ready: list[ReplicaClient]) -> None:
        served, full = set[str](), set[str]()  # groups
        for entry in _in_turn(each for each in self.waiting.values() if not each.suspect):
            if entry.group in full or not (able := self._able(entry, ready)):
                continue
            if replica := self._route(entry, able):
                self._run(replica, self.waiting.pop(entry.id))
                served.add(entry.group)
            elif any(each.group == entry.group for replica in ready for each in replica.entries.values()):
                full.add(entry.group)
            else:
                break  # it has nothing yet, so nothing after it has a better claim
        for entry in [each for each in self.waiting.values() if each.group in served]:
            self.waiting[entry.id] = self.waiting.pop(entry.id)  # to the back, so that groups take turns

    def _run(self, replica: ReplicaClient, entry: JournalEntry) -> None:
        engine = replica.choose_engine(entry)
        if self.prefill and isinstance(entry, TokenEntry):
            self.prefill.start(entry, replica, engine)
        replica.run(entry, engine)

    def _stop_prefill(self, entry: JournalEntry, answered: bool = False) -> None:
        if self.prefill and isinstance(entry, TokenEntry):
            self.prefill.stop(entry, answered)

    def _able(self, entry: JournalEntry, ready: list[ReplicaClient]) -> list[ReplicaClient]:
        """Those that may be given it. One that is late with its heartbeat, or being replaced, is a last resort."""
        able = [each for each in ready if entry.fits(each.info.stage)]
        if wanted := [each for each in able if each.info.wanted]:
            return [each for each in wanted if each.info.responsive] or wanted
        return [] if _has_successor(entry, self.replicas) else [each for each in able if each.info.outgoing]

    def _route(self, entry: JournalEntry, able: list[ReplicaClient]) -> ReplicaClient | None:
        """A replica with room for it, and if possible one where it would start at once."""
        roomy = [each for each in able if _is_among_first(self._depth(each), each, entry)]
        if len(roomy) > 1:
            roomy = [r for r in roomy if _is_among_first(_places(r), r, entry)] or roomy
        if not roomy or len(self.replicas) == 1:
            return next(iter(roomy), None)
        chosen = self._router.choose(entry.prefix, {each.info.id: len(each.entries) + each.others for each in roomy})
        return next(each for each in roomy if each.info.id == chosen)

    def _depth(self, replica: ReplicaClient) -> float:
        """How much this ingress may give it: what the others leave, and at least an even share.

        A token engine keeps its own queue, unless a replica may come that should get a part of that.
        """
        if replica.info.stage.kind == "token" and not replica.info.scales:
            return math.inf
        depth = replica.info.stage.queue_depth * replica.info.stage.engines
        return max(depth - replica.others, math.ceil(depth / self.ingresses))

    def _rebalance(self) -> None:
        """Move answers off a replica that is being replaced, or is late while another is not. Jobs stay."""
        for replica in self.replicas if self._stage.kind == "token" else ():
            info, entries = replica.info, replica.entries.values()
            if info.outgoing and not info.wanted:
                ready = [each for each in self.replicas if each.connected and each.info.wanted]
                replica.withdraw([each for each in entries if _has_successor(each, ready)])
            elif not info.responsive and any(
                r.connected and r.info.wanted and r.info.responsive for r in self.replicas
            ):
                # Only once without progress, in case it is the request that keeps a rank from answering.
                replica.withdraw(moving := [each for each in entries if not each.interrupted])
                for entry in moving:
                    entry.interrupt(crashed=False, alone=False, opened_at=0)
        self.dispatch()

    def _give_up(self) -> None:
        """On work that has waited too long for a replica, or that none will ever take."""
        now, infos = time.monotonic(), [each.info for each in self.replicas]
        best = min(infos, key=lambda each: BEST_FIRST.index(each.state), default=None)
        self._last_ready = now if any(each.connected for each in self.replicas) else self._last_ready
        left = [each.stage for each in infos if not each.outgoing or each.state != "asleep"]
        for entry in list(self.waiting.values()):
            if not best:
                entry.fail(
                    Unavailable("The model was replaced or removed before this finished.", code="model_replaced")
                )
            elif left and not any(map(entry.fits, left)):
                entry.finish_over_context(max(each.limits.max_model_len for each in left))
            elif now - max(entry.waiting_since, self._last_ready) > self._recovery_timeout:
                entry.fail(Unavailable(f"The model did not come back in time to finish this. {best.detail or ''}"))
            if entry.finish:
                del self.waiting[entry.id]

    def _account(self, entry: JournalEntry) -> None:
        if entry.outcome not in ("abandoned", "error", "lost"):
            self._metrics.finished(self._stage, entry)
        if entry.context:
            facts = {"outcome": entry.outcome, "seconds": f"{time.monotonic() - entry.entered:.3f}"}
            log(entry.context, "left", model=self._stage.model, stage=self._stage.name, **facts)


def _has_successor(entry: JournalEntry, among: list[ReplicaClient]) -> bool:
    return any(not each.info.outgoing and entry.can_finish(each.info.stage) for each in among)


def _in_turn(entries: Iterable[JournalEntry]) -> list[JournalEntry]:
    """By precedence, then every group's first before any group's second, and then as they are given."""
    seen: Counter[str] = Counter()

    def key(entry: JournalEntry) -> tuple[tuple[int, float], int]:
        seen[entry.group] += 1
        return entry.precedence, seen[entry.group]

    return sorted(entries, key=key)


def _is_among_first(count: float, replica: ReplicaClient, entry: JournalEntry) -> bool:
    """Whether fewer than ``count`` would go before it there. Less urgent work would not, nor what exceeds its share."""
    given = replica.entries.values()
    if len(given) < count:
        return True
    peers = Counter(each.group for each in given if each.precedence == entry.precedence)
    share = peers[entry.group] + 1
    urgent = sum(each.precedence < entry.precedence for each in given)
    return urgent + sum(min(size, share) for size in peers.values()) < count


def _places(replica: ReplicaClient) -> int:
    return replica.info.stage.limits.max_num_seqs * replica.info.stage.engines


def _isolating(replica: ReplicaClient) -> bool:
    return len(replica.entries) == 1 and next(iter(replica.entries.values())).suspect
