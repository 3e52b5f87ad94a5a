"""The Ray actor that is one rank of a stage. Its calls only move messages; a thread of its own does the work."""

import os
import threading

import ray

from polystage.actors import wire
from polystage.actors.heap import long_lived
from polystage.actors.mailbox import Mailbox
from polystage.actors.reservation import given_card


class Rank:
    def __init__(self) -> None:
        self._inbox, self._outbox = Mailbox(), Mailbox()

    def identify(self, resource: str | None) -> tuple[int, str]:
        """Its process id, and the card it was given."""
        return os.getpid(), given_card(resource)

    def start(self, assignment: bytes) -> None:
        with long_lived():
            from polystage.actors.worker import Worker  # here, since those who only call a rank need not import torch

        worker = Worker(wire.decode(assignment), ray.util.get_node_ip_address(), self._inbox, self._outbox)
        threading.Thread(target=worker.run, name="engine", daemon=True).start()

    def send(self, messages: bytes) -> None:
        self._inbox.put(*wire.decode(messages))

    def receive(self, wait: float) -> bytes:
        """Everything said since the last call, as soon as there is anything."""
        return wire.encode(self._outbox.take(wait))


RankActor = ray.remote(max_concurrency=3, enable_task_events=False)(Rank)
