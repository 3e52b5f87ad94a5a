"""The Ray actor that is one rank of a stage. Its calls only move messages; a thread of its own does the work."""

import importlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from polystage.actors import wire
from polystage.actors.heap import long_lived
from polystage.actors.mailbox import Mailbox
from polystage.actors.messages import Abort, Done, Failed, Lost, Packed
from polystage.engine.request import Request
from polystage.platforms.cards import Card

if TYPE_CHECKING:
    from polystage.actors.worker import Worker

_FETCH = 120.0  # seconds; Ray gives up a lost object's node well within this


class Rank:
    """Torch is imported inside the calls, since those who only make the calls can do without it."""

    def __init__(self) -> None:
        self._inbox, self._outbox = Mailbox(), Mailbox()
        self._worker: Worker | None = None
        self._importing = threading.Lock()
        self._results: dict[str, bytes] = {}  # by job, until they are collected
        self._fetcher = ThreadPoolExecutor(4)
        self._fetching: set[str] = set()
        self._arrival = threading.Lock()

    def pid(self) -> int:
        return os.getpid()

    def warm(self, card: Card) -> None:
        """Do the part of starting that needs no card."""
        with self._importing, long_lived():
            importlib.import_module("polystage.actors.worker").warm(card)

    def start(self, assignment: bytes) -> None:
        with self._importing, long_lived():
            from polystage.actors.worker import Worker

        node: Any = ray._private.worker.global_worker.node
        folder = Path(node.get_session_dir_path())
        self._worker = Worker(
            wire.decode(assignment), ray.util.get_node_ip_address(), folder, self._inbox, self._outbox
        )
        threading.Thread(target=self._worker.run, name="engine", daemon=True).start()

    def send(self, letters: list[bytes]) -> None:
        messages = list(map(wire.decode, letters))
        with self._arrival:
            self._fetching -= {each.id for each in messages if isinstance(each, Abort)}
            self._inbox.put(*messages)

    def send_with_parcels(self, request_id: str, data: bytes, parcels: list[Any]) -> None:
        """It joins the others when its parcels are here. They may be on a slow node, so nothing waits behind it."""
        self._fetching.add(request_id)
        self._fetcher.submit(self._fetch, request_id, data, parcels)

    def receive(self, wait: float) -> bytes:
        """Everything said since the last call, as soon as there is anything."""
        messages = self._outbox.take(wait)
        if not messages and self._worker and (seconds := self._worker.watchdog.overdue()):
            cause = f"A step has not finished in {seconds:.0f} s, so this rank or one of its peers is stuck."
            messages = [Failed(cause, "If steps really take so long, raise --hang-timeout.")]
        messages += self._worker.usage() if self._worker else []
        self._results |= {each.id: each.result for each in messages if isinstance(each, Packed)}
        return wire.encode([Done(each.id, len(each.result)) if isinstance(each, Packed) else each for each in messages])

    @ray.method(num_returns=2)
    def collect(self, job_id: str) -> tuple[None, bytes]:
        """The caller waits for the first value and owns the second, which so outlives this rank and never moves."""
        return None, self._results.pop(job_id)

    def _fetch(self, request_id: str, data: bytes, parcels: list[Any]) -> None:
        try:
            box, message = self._inbox, wire.decode(data, ray.get(parcels, timeout=_FETCH))
            if isinstance(message, Request) and message.grammar and request_id in self._fetching:
                # Compiled here, so that no step waits for it.
                message = importlib.import_module("polystage.engine.token_engine").guided(message)
        except RayError:
            box, message = self._outbox, Lost(request_id)
        except Exception as error:
            box, message = self._outbox, Failed(f"It could not read another stage's result: {error}", raised=True)
        with self._arrival:
            if request_id in self._fetching:
                self._fetching.remove(request_id)
                box.put(message)


RankActor: Any = ray.remote(Rank)
