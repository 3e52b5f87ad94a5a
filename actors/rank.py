"""The Ray actor that is one rank of a stage. Its calls only move messages; a thread of its own does the work."""

import os
import threading

import ray

from polystage.actors import wire
from polystage.actors.heap import long_lived
from polystage.actors.mailbox import Mailbox


class Rank:
    def __init__(self) -> None:
        self._inbox, self._outbox = Mailbox(), Mailbox()

    def start(self, assignment: bytes) -> int:
        """Begin loading. Returns the process id."""
        with long_lived():
            from polystage.actors.worker import work  # here, since those who only call a rank need not import torch

        arguments = (wire.decode(assignment), self._inbox, self._outbox)
        threading.Thread(target=work, args=arguments, name="engine", daemon=True).start()
        return os.getpid()

    def send(self, messages: bytes) -> None:
        self._inbox.put(*wire.decode(messages))

    def receive(self, wait: float) -> bytes:
        """Everything said since the last call, as soon as there is anything."""
        return wire.encode(self._outbox.take(wait))


RankActor = ray.remote(max_concurrency=3, enable_task_events=False)(Rank)
