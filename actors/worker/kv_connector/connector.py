"""What the drivers of prefill and decode engines share. A connector stands between a driver's loop and its engine."""

import queue
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polystage.actors.worker.kv_connector.channel import Channel, describe
from polystage.actors.worker.kv_connector.messages import Assemble, Command, Member, name_of
from polystage.actors.worker.kv_connector.rank import TransferRank
from polystage.engine.request import Output, Request
from polystage.engine.token_engine import TokenEngine


@dataclass
class TransferCounts:
    """Running totals, which a decode engine keeps."""

    transfers: int = 0  # that have ended, whole or not
    failures: int = 0
    tokens: int = 0
    bytes: int = 0


class Connector(ABC):
    """Background threads do all that may wait, and only post events. All else happens between steps."""

    def __init__(
        self,
        engine: TokenEngine,
        rank: TransferRank,
        size: int,
        tell_peers: Callable[[Any], None],
        wake: Callable[[], None],
    ) -> None:
        """It waits for the engine's other ranks, which make ``size`` in all. ``wake`` makes the loop call ``step``."""
        self.counts, self.endpoint = TransferCounts(), rank.member.endpoint
        self._engine, self._rank, self._tell_peers, self._wake = engine, rank, tell_peers, wake
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outputs: list[Output] = []  # they outlast a step that runs out of memory
        self._joined: queue.SimpleQueue[Member] = queue.SimpleQueue()
        rank.report, rank.handlers[Member] = self._post, self._hear
        tell_peers(Assemble(self.endpoint))
        self._members = [rank.member, *(self._joined.get() for _ in range(size - 1))]
        del rank.handlers[Member]

    @abstractmethod
    def add(self, request: Request) -> None:
        """In place of the engine's."""

    @abstractmethod
    def abort(self, request_id: str) -> None:
        """Likewise."""

    def step(self) -> list[Output]:
        """Likewise."""
        events = [self._events.get() for _ in range(self._events.qsize())]
        for event in events:
            if isinstance(event, ConnectionError):
                raise event
        self._advance(events)
        scheduler = self._engine.scheduler
        ran = scheduler.runnable
        self._outputs += self._engine.step()
        if ran and len(scheduler) and not scheduler.runnable:
            self._wake()  # it may have admitted a sequence whose transfer is yet to start
        outputs, self._outputs = self._outputs, []
        return outputs

    @abstractmethod
    def _advance(self, events: list[Any]) -> None:
        """Take these in, and do what the steps so far have made possible."""

    def _command(self, command: Command) -> None:
        self._tell_peers(command)
        self._rank.obey(command)

    def _post(self, event: Any) -> None:
        self._events.put(event)
        self._wake()

    def _hear(self, channel: Channel, member: Member) -> None:
        """Another rank's reports, for as long as it lives."""
        channel.time_out(0)
        self._joined.put(member)
        try:
            while True:
                self._post(channel.receive())
        except Exception as error:
            self._post(ConnectionError(f"The rank at {name_of(member.endpoint)} is gone: {describe(error)}"))
