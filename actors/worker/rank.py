"""The Ray actor that is one rank of a stage. Its calls only move messages; a thread of its own does the work."""

import importlib
import os
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Abort, Done, Failed, JobResult, Lost
from polystage.actors.ray_env.gc_freeze import long_lived
from polystage.actors.ray_env.nodes import session_folder
from polystage.actors.worker.message_queue import MessageQueue
from polystage.engine.request import Request
from polystage.platforms.cards import Card

if TYPE_CHECKING:
    from polystage.actors.worker.worker import Worker

_FETCH = 120.0  # seconds; Ray gives up a lost object's node well within this


class Rank:
    """Torch is imported inside the calls, since those who only make the calls can do without it."""

    def __init__(self) -> None:
        self._inbox, self._outbox = MessageQueue(), MessageQueue()
        self._worker: Worker | None = None
        self._importing = threading.Lock()
        self._results: dict[str, bytes] = {}  # by job, until they are collected
        self._fetcher, self._compiler = ThreadPoolExecutor(4), ThreadPoolExecutor(4)
        self._opened: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()  # parcels in use
        self._uncompiled: dict[str, deque[Request]] = {}  # by group
        self._fetching: set[str] = set()
        self._arrival = threading.Lock()

    def pid(self) -> int:
        return os.getpid()

    def warm(self, card: Card) -> None:
        """Do the part of starting that needs no card."""
        with self._importing, long_lived():
            importlib.import_module("polystage.actors.worker.worker").warm(card)

    def start(self, assignment: bytes) -> None:
        with self._importing, long_lived():
            from polystage.actors.worker.worker import Worker

        self._worker = Worker(
            wire.decode(assignment), ray.util.get_node_ip_address(), session_folder(), self._inbox, self._outbox
        )
        threading.Thread(target=self._worker.run, name="engine", daemon=True).start()

    def send(self, letters: list[bytes]) -> None:
        messages = list(map(wire.decode, letters))
        with self._arrival:
            self._fetching -= {each.id for each in messages if isinstance(each, Abort)}
            self._inbox.put(*messages)

    def send_with_payloads(self, request_id: str, data: bytes, payloads: list[Any]) -> None:
        """It joins the others when its parcels are here. They may be on a slow node, so nothing waits behind it."""
        self._fetching.add(request_id)
        self._fetcher.submit(self._fetch, request_id, data, payloads)

    def receive(self, wait: float) -> bytes:
        """Everything said since the last call, as soon as there is anything."""
        messages = self._outbox.take(wait)
        if not messages and self._worker and (seconds := self._worker.watchdog.overdue()):
            cause = f"A step has not finished in {seconds:.0f} s, so this rank or one of its peers is stuck."
            messages = [Failed(cause, "If steps really take so long, raise --hang-timeout.")]
        messages += self._worker.usage() if self._worker else []
        self._results |= {each.id: each.result for each in messages if isinstance(each, JobResult)}
        return wire.encode(
            [Done(each.id, len(each.result)) if isinstance(each, JobResult) else each for each in messages]
        )

    @ray.method(num_returns=2)
    def collect(self, job_id: str) -> tuple[None, bytes]:
        """The caller waits for the first value and owns the second, which so outlives this rank and never moves."""
        return None, self._results.pop(job_id)

    def _fetch(self, request_id: str, data: bytes, payloads: list[Any]) -> None:
        try:
            message = wire.decode(data, self._open(payloads))
        except RayError:
            self._deliver(request_id, self._outbox, Lost(request_id))
        except Exception as error:
            failed = Failed(f"It could not read another stage's result: {error}", raised=True)
            self._deliver(request_id, self._outbox, failed)
        else:
            if isinstance(message, Request) and message.grammar:
                self._queue_grammar(message)
            else:
                self._deliver(request_id, self._inbox, message)

    def _open(self, payloads: list[Any]) -> list[Any]:
        """Their values, a tensor or a record each. The choices of a request share one copy."""
        values = {each: self._opened.get(each) for each in payloads}
        missing = [each for each, value in values.items() if value is None]
        for each, data in zip(missing, ray.get(missing, timeout=_FETCH), strict=True):
            values[each] = self._opened.setdefault(each, wire.decode(data))
        return [values[each] for each in payloads]

    def _queue_grammar(self, request: Request) -> None:
        """Grammars are compiled on threads that no step or picture waits for. A group has one of them at a time."""
        with self._arrival:
            if (group := request.group or request.id) not in self._uncompiled:
                self._compiler.submit(self._compile_next, group)
            self._uncompiled.setdefault(group, deque()).append(request)

    def _compile_next(self, group: str) -> None:
        with self._arrival:
            request = self._uncompiled[group].popleft()
        try:
            if request.id in self._fetching:
                compile_grammar = importlib.import_module("polystage.engine.token_engine").compile_grammar
                self._deliver(request.id, self._inbox, compile_grammar(request))
        except Exception as error:
            self._deliver(request.id, self._outbox, Failed(f"It could not compile a grammar: {error}", raised=True))
        with self._arrival:
            if self._uncompiled[group]:
                self._compiler.submit(self._compile_next, group)
            else:
                del self._uncompiled[group]

    def _deliver(self, request_id: str, box: MessageQueue, message: Any) -> None:
        """Unless it has been aborted meanwhile."""
        with self._arrival:
            if request_id in self._fetching:
                self._fetching.remove(request_id)
                box.put(message)


RankActor: Any = ray.remote(Rank)
