"""The work that this ingress has given to one replica, and taking it back when the replica fails or is replaced."""

import asyncio
import dataclasses
from collections import Counter
from typing import Any, Protocol

from polystage.actors.protocol.messages import Abort, Evicted, Isolate, Isolated, Lost
from polystage.actors.protocol.state import ReplicaInfo
from polystage.cluster.client.connection import POLL, Connection
from polystage.cluster.client.journal import JobEntry, JournalEntry, TokenEntry
from polystage.cluster.client.router import Router
from polystage.cluster.core.errors import InternalError
from polystage.cluster.core.request_context import log
from polystage.engine.request import JobProgress, Output

_VERDICT = 0.5  # seconds to wait for the supervisor to say why a connection broke


class Owner(Protocol):
    ingresses: int
    hang_timeout: int

    def dispatch(self) -> None:
        """A replica has more room, or less."""

    def resume(self, entries: list[JournalEntry], interrupted: bool) -> None:
        """Take back work that is not finished."""

    def record_tokens(self, entry: TokenEntry, count: int) -> None:
        """So many more of its tokens have come."""

    def reset_backoff(self, replica: str, request: str) -> None:
        """The replica's crashes were this request's doing."""


class ReplicaClient:
    """It shares that work among the replica's engines. Any of them can stop all, so a suspect gets all to itself."""

    def __init__(self, info: ReplicaInfo, owner: Owner) -> None:
        self.info, self.number = info, 0
        self.entries: dict[str, JournalEntry] = {}  # by the id of their attempt here
        self.connection: Connection | None = None
        self._owner = owner
        self._router = Router(0)
        self._engines: dict[str, int] = {}  # where each of the entries is
        self._emptied = Counter[str]()  # for each suspect among them, the engines that it has to itself

    @property
    def connected(self) -> bool:
        return bool(self.connection and self.connection.state == "open")

    @property
    def others(self) -> int:
        """The requests of other ingresses, as of each engine's last reply."""
        return sum(self._others().values())

    def update(self, info: ReplicaInfo) -> None:
        self.info = info
        if self.connection and self.connection.epoch != info.epoch:
            crashed = bool(info.crash and info.crash.epoch == self.connection.epoch)
            self.disconnect(crashed, info.crash.cause if crashed and info.crash else None)
        if info.epoch and not self.connection:
            self.connection = Connection(info.actors, info.epoch, self._deliver, self._connection_changed)
            self._router = Router(info.stage.cache_tokens * info.stage.limits.prefix_caching)

    def tick(self, seconds: float) -> None:
        """The supervisor may be away, or may reach a rank that this ingress cannot."""
        if self.connection and self.connection.silence(seconds) > 2 * POLL + self._owner.hang_timeout:
            self._reconnect(self.connection, crashed=False)

    def choose_engine(self, entry: JournalEntry) -> int:
        """The one that has seen most of its prefix, unless that is far busier."""
        count = self.info.stage.engines
        if count == 1 or entry.suspect:
            return 0
        loads = Counter(self._engines.values()) + self._others()
        return int(self._router.choose(entry.prefix, {str(engine): loads[engine] for engine in range(count)}))

    def run(self, entry: JournalEntry, engine: int | None = None) -> None:
        """``engine`` is what ``choose_engine`` has given for it, if that has been asked."""
        assert self.connection
        engine = self.choose_engine(entry) if engine is None else engine
        entry.attempt_id, entry.acknowledged = self.connection.new_id(), False
        self.entries[entry.attempt_id], self._engines[entry.attempt_id] = entry, engine
        self._log(entry, "dispatched")
        if entry.suspect:
            self.connection.send(Isolate(entry.attempt_id), engine)
        else:
            self._send(entry)

    def abort(self, entry: JournalEntry) -> None:
        if entry.attempt_id in self.entries and self.connection:
            self.connection.send(Abort(entry.attempt_id), self._engines[entry.attempt_id])
            self._forget(entry.attempt_id)

    def withdraw(self, entries: list[JournalEntry]) -> None:
        """For another replica to carry on."""
        for entry in entries:
            self.abort(entry)
            self._log(entry, "interrupted")
        self._owner.resume(entries, interrupted=True)

    def disconnect(self, crashed: bool = False, cause: str | None = None) -> None:
        """Give back its work. If it ``crashed``, a request that was alone there may be blamed for the ``cause``."""
        connection, self.connection = self.connection, None
        if connection is None:
            return
        connection.close()
        entries, emptied = list(self.entries.values()), self._emptied
        self.entries, self._engines, self._emptied = {}, {}, Counter()
        for entry in entries:
            alone = emptied[entry.attempt_id] == len(connection.loads) if entry.suspect else self._owner.ingresses == 1
            entry.interrupt(crashed, alone and len(entries) == 1 and cause is not None, connection.opened_at)
            self._log(entry, "interrupted")
        if len(entries) == 1 and (entry := entries[0]).guilty:
            message = "This request stopped its worker twice while running by itself, so it is not tried again."
            entry.fail(InternalError(f"{message} {cause}", code="request_kills_worker"))
            self._owner.reset_backoff(self.info.id, entry.context.id if entry.context else entry.id)
        else:
            self._owner.resume(entries, interrupted=True)

    def _others(self) -> Counter[int]:
        """By engine."""
        if self._owner.ingresses == 1 or not self.connection:
            return Counter()
        ours = Counter(self._engines[name] for name, each in self.entries.items() if each.acknowledged)
        return (
            Counter({engine: each.running + each.waiting for engine, each in enumerate(self.connection.loads)}) - ours
        )

    def _isolate(self, entry: JournalEntry) -> None:
        """One more engine is empty. The others are asked after the first, so no two suspects each hold some."""
        assert self.connection
        self._emptied[entry.attempt_id] += 1
        engines = range(len(self.connection.loads))
        if self._emptied[entry.attempt_id] == len(engines):
            self._send(entry)
        elif self._emptied[entry.attempt_id] == 1:
            for engine in engines[1:]:
                self.connection.send(Isolate(entry.attempt_id), engine)

    def _forget(self, attempt_id: str) -> None:
        """Its own engine is done with it. Any others that it had to itself are freed."""
        self.entries.pop(attempt_id, None)
        self._engines.pop(attempt_id, None)
        if self._emptied.pop(attempt_id, 0) and self.connection:
            for engine in range(1, len(self.connection.loads)):
                self.connection.send(Abort(attempt_id), engine)

    def _send(self, entry: JournalEntry) -> None:
        assert self.connection
        try:
            attempt = dataclasses.replace(entry.attempt(self.info.stage), id=entry.attempt_id)
            self.connection.send(attempt, self._engines[entry.attempt_id])
        except (TypeError, ValueError, OverflowError) as error:  # its caller may be at work for other requests
            self.abort(entry)
            entry.fail(InternalError(f"This request cannot be sent to the model: {type(error).__name__}."))

    def _connection_changed(self) -> None:
        if (connection := self.connection) and connection.state == "broken":
            asyncio.get_running_loop().call_later(_VERDICT, self._reconnect, connection, True)
        elif connection and connection.state == "expired":
            self._reconnect(connection, crashed=False)
        self._owner.dispatch()

    def _reconnect(self, connection: Connection, crashed: bool) -> None:
        if connection is self.connection:
            self.disconnect(crashed)
            self.update(self.info)
            self._owner.dispatch()

    def _deliver(self, message: Any) -> None:
        if (entry := self.entries.get(message.id)) is None:
            return
        entry.acknowledged = True
        if isinstance(message, Isolated):
            self._isolate(entry)
        elif isinstance(message, Evicted):
            self.withdraw([entry])
            self._owner.dispatch()
        elif isinstance(message, JobProgress):
            assert isinstance(entry, JobEntry)
            entry.stepped(message.done)
        else:
            entry.record(message)
            if isinstance(entry, TokenEntry) and isinstance(message, Output):
                self._owner.record_tokens(entry, len(message.tokens))
            if isinstance(message, Lost):
                self.abort(entry)  # the rank may be holding the engine for it
            if entry.finish or (isinstance(message, Output) and message.finish):
                self._forget(message.id)
                self._owner.resume([] if entry.finish else [entry], interrupted=False)
                self._owner.dispatch()

    def _log(self, entry: JournalEntry, event: str) -> None:
        if entry.context:
            log(entry.context, event, model=self.info.stage.model, stage=self.info.stage.name, replica=self.number)
