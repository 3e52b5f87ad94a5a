"""The Ray actor that is one rank of a stage. Its calls only move messages; a thread of its own does the work."""

import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

import ray

from polystage.actors import wire
from polystage.actors.heap import long_lived
from polystage.actors.mailbox import Mailbox
from polystage.actors.messages import Failed
from polystage.actors.reservation import given_card
from polystage.platforms.cards import Card

if TYPE_CHECKING:
    from polystage.actors.worker import Worker


class Rank:
    """Torch is imported inside the calls, since those who only make the calls can do without it."""

    def __init__(self) -> None:
        self._inbox, self._outbox = Mailbox(), Mailbox()
        self._worker: Worker | None = None
        self._importing = threading.Lock()

    def identify(self, resource: str | None) -> tuple[int, str]:
        """Its process id, and the card it was given."""
        return os.getpid(), given_card(resource)

    def warm(self, card: Card) -> None:
        """Do the part of starting that needs no card."""
        with self._importing, long_lived():
            importlib.import_module("polystage.actors.worker").warm(card)

    def start(self, assignment: bytes) -> None:
        with self._importing, long_lived():
            from polystage.actors.worker import Worker

        self._worker = Worker(wire.decode(assignment), ray.util.get_node_ip_address(), self._inbox, self._outbox)
        threading.Thread(target=self._worker.run, name="engine", daemon=True).start()

    def send(self, messages: bytes) -> None:
        self._inbox.put(*wire.decode(messages))

    def receive(self, wait: float) -> bytes:
        """Everything said since the last call, as soon as there is anything."""
        messages = self._outbox.take(wait)
        if not messages and self._worker and (seconds := self._worker.watchdog.overdue()):
            cause = f"A step has not finished in {seconds:.0f} s, so this rank or one of its peers is stuck."
            messages = [Failed(cause, "If steps really take so long, raise --hang-timeout.")]
        return wire.encode(messages)


RankActor: Any = ray.remote(Rank)
