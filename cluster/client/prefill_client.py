"""A prefill stage, as an ingress uses it: which prompts go there, and to which engine.

A request goes to its decode engine, and a copy goes to a prefill engine at the same time. The KV cache passes between
their ranks. The copy only saves the decode engine work, so nothing waits for a prefill replica, and no failure of a
copy is its request's.
"""

import dataclasses
import uuid
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from polystage.actors.protocol.state import ReplicaInfo
from polystage.cluster.client.connection import Result
from polystage.cluster.client.journal import JournalEntry, TokenEntry
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.prefix_index import PrefixIndex, prefix_keys
from polystage.cluster.client.replica_client import ReplicaClient
from polystage.cluster.client.stage_client import StageClient
from polystage.engine.request import KVTransfer, Output, Request
from polystage.placement.options import Options
from polystage.placement.plan import StagePlan

_MOST_FAILURES = 2  # of one request's copies. It may be what stops prefill ranks


class _Engine(NamedTuple):
    replica: ReplicaClient
    number: int
    name: str  # another after each restart, which empties its cache

    @classmethod
    def of(cls, replica: ReplicaClient, number: int) -> "_Engine":
        return cls(replica, number, f"{replica.info.epoch}/{number}")

    @property
    def capacity(self) -> int:
        """Of its prefix cache, in tokens."""
        stage = self.replica.info.stage
        return stage.cache_tokens * stage.limits.prefix_caching


class _Copy(JournalEntry):
    """One attempt at a request's prompt. It is never sent again."""

    def __init__(self, original: TokenEntry, source: _Engine, target: _Engine, keys: list[int], work: int) -> None:
        super().__init__(uuid.uuid4().hex)
        self.original, self.source, self.target, self.keys = original, source, target, keys
        self.work = work  # the tokens that are not likely to be cached
        self.context, self.precedence, self.group = original.context, original.precedence, original.group

    @property
    def failed(self) -> bool:
        return self.finish in ("lost", "error")

    def attempt(self, stage: StagePlan) -> Request:
        request = self.original.attempt(self.target.replica.info.stage)
        return dataclasses.replace(request, kv_transfer=KVTransfer(self.id), grammar=None, transcript="")

    def _advance(self, delivery: Output | Result) -> str | None:
        assert isinstance(delivery, Output)
        return delivery.finish


class PrefillClient(StageClient):
    def __init__(self, stage: StagePlan, metrics: Metrics, reset_backoff: Callable[[str, str], object]) -> None:
        super().__init__(stage, metrics, reset_backoff)
        self.partners: dict[str, set[str]] = {}  # for each decode replica, the prefill replicas of its own version
        self.dispatch_decode: Callable[[], None] = lambda: None
        self._copies: dict[TokenEntry, _Copy] = {}  # by their request, until that gives a token or leaves its engine
        self._on_prefill, self._on_decode = PrefixIndex(), PrefixIndex()
        self._least_tokens = 0

    def update(self, replicas: list[ReplicaInfo], options: Options, ingresses: int) -> None:
        self._least_tokens = options.min_prefill_tokens
        super().update(replicas, options, ingresses)

    def keep_caches(self, epochs: set[str | None]) -> None:
        """Forget what was sent to any other group of ranks, of either role."""
        for caches in (self._on_prefill.caches, self._on_decode.caches):
            for name in [each for each in caches if each.partition("/")[0] not in epochs]:
                del caches[name]

    def start(self, entry: TokenEntry, replica: ReplicaClient, engine: int) -> None:
        """It is about to be sent to this decode engine. If that is worth it, a prefill engine is given a copy."""
        request, target = entry.request, _Engine.of(replica, engine)
        if (length := len(request.prompt) + len(request.answer)) < self._least_tokens:
            return
        keys = _keys(request)
        wanted = length - self._on_decode.shared(target.name, keys) >= self._least_tokens and _may_be_copied(entry)
        if not wanted or not (source := self._choose(replica, keys, length)):
            self._on_decode.add(target.name, keys, target.capacity)
            return
        copy = _Copy(entry, source, target, keys, length - self._on_prefill.shared(source.name, keys))
        self._copies[entry] = copy
        self._on_prefill.add(source.name, keys, source.capacity)
        source.replica.run(copy, source.number)
        entry.kv_transfer = KVTransfer(copy.id, source.replica.info.drivers[source.number].kv_endpoint)

    def stop(self, entry: TokenEntry, answered: bool) -> None:
        """It has no more use for a copy: its decode engine has ``answered``, or no longer has it."""
        entry.kv_transfer = None
        if copy := self._copies.pop(entry, None):
            copy.source.replica.abort(copy)
            # Recurrent state that was sent leaves no snapshot, so nothing can resume from its prefix there.
            if answered and not (entry.transferred and copy.target.replica.info.stage.limits.snapshots):
                self._on_decode.add(copy.target.name, copy.keys, copy.target.capacity)
            # Its own last word may be on its way, and it says the same whether or not the cache arrived.
            copy.finish = "stop" if answered and entry.transferred else copy.finish if copy.failed else None
            self._account(copy)
        for replica in set(entry.prefill_failures) if entry.guilty else ():
            self.reset_backoff(replica, entry.context.id if entry.context else entry.id)

    def resume(self, entries: list[JournalEntry], interrupted: bool) -> None:
        for copy in entries:
            copy.finish = "lost"
        self._metrics.resumed(self._stage, len(entries))

    def dispatch(self) -> None:
        """The request of a copy that has failed is sent again, since its decode engine may be waiting for it."""
        for copy in [each for each in self._copies.values() if each.failed]:
            if self._copies.get(copy.original) is copy:  # sending one again may have settled others
                copy.original.prefill_failures.append(copy.source.replica.info.id)
                self.stop(copy.original, answered=False)
                if copy.target.replica.connected:  # otherwise that may have crashed too, which must count
                    copy.target.replica.withdraw([copy.original])
                    self.dispatch_decode()

    def _rebalance(self) -> None:
        """A replica that is late with its heartbeat loses its copies. An update lets them end where they are."""
        for replica in (each for each in self.replicas if not each.info.responsive):
            replica.withdraw(list(replica.entries.values()))
        self.dispatch()

    def _choose(self, decode: ReplicaClient, keys: list[int], length: int) -> _Engine | None:
        """The engine that would be done with it first: by the tokens that are queued there, and those that it lacks."""
        able = [each for each in self.replicas if self._can_feed(each, decode)]
        able = [each for each in able if each.info.wanted] or [each for each in able if each.info.outgoing]
        queued: Counter[str] = Counter()
        for copy in self._copies.values():
            queued[copy.source.name] += 0 if copy.finish else copy.work
        # Other ingresses' prompts are taken to be as long as this one.
        others = {each: each.others * length / each.info.stage.engines for each in able}

        def cost(engine: _Engine) -> tuple[float, int]:
            tokens = queued[engine.name] + others[engine.replica] - self._on_prefill.shared(engine.name, keys)
            return tokens, len(self._on_prefill.caches[engine.name])

        engines = (_Engine.of(each, number) for each in able for number in range(each.info.stage.engines))
        return min(engines, key=cost, default=None)

    def _can_feed(self, prefill: ReplicaClient, decode: ReplicaClient) -> bool:
        """Their nodes may have different copies of a folder, so it is not enough that they were planned together."""
        if not (prefill.connected and prefill.info.responsive):
            return False
        ours, theirs = prefill.info.ranks[0].loaded, decode.info.ranks[0].loaded
        same_weights = bool(ours and theirs and ours.weights == theirs.weights)
        return same_weights and prefill.info.id in self.partners.get(decode.info.id, ())


def _may_be_copied(entry: TokenEntry) -> bool:
    """A prompt's logprobs need its logits, which no cache holds."""
    scored = entry.request.prompt_top_logprobs is not None and not entry.request.answer
    return not scored and len(entry.prefill_failures) < _MOST_FAILURES


def _keys(request: Request) -> list[int]:
    """Pictures have the same placeholder tokens, and requests with different salts share nothing."""
    tokens = request.prompt + request.answer
    for each in request.embeddings:
        tokens[each.start] = hash(each.digest)
    return prefix_keys(tokens, hash(request.salt))
