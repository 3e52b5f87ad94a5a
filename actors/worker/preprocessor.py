"""Readying a request that refers to payloads, off the engine's thread: fetching them, and compiling its grammar."""

import importlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Failed, Lost
from polystage.engine.request import Request

_FETCH_TIMEOUT = 120.0  # seconds; Ray gives up a lost object's node well within this


class Preprocessor:
    def __init__(self, submit: Callable[[Any], None], emit: Callable[[Any], None]) -> None:
        """A request goes to ``submit`` when it is ready, or ``emit`` hears why it never will be."""
        self._submit, self._emit = submit, emit
        self._fetcher, self._compiler = ThreadPoolExecutor(4), ThreadPoolExecutor(4)
        self._opened: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()  # payloads in use
        self._uncompiled: dict[str, deque[Request]] = {}  # by group
        self._pending: set[str] = set()
        self._lock = threading.Lock()

    def add(self, request_id: str, data: bytes, payloads: list[Any]) -> None:
        """Its payloads may be on a slow node, so nothing waits behind it."""
        self._pending.add(request_id)
        self._fetcher.submit(self._fetch, request_id, data, payloads)

    def abort(self, ids: Iterable[str]) -> None:
        with self._lock:
            self._pending.difference_update(ids)

    def _fetch(self, request_id: str, data: bytes, payloads: list[Any]) -> None:
        try:
            message = wire.decode(data, self._open(payloads))
        except RayError:
            self._finish(request_id, self._emit, Lost(request_id))
        except Exception as error:
            failed = Failed(f"It could not read another stage's result: {error}", raised=True)
            self._finish(request_id, self._emit, failed)
        else:
            if isinstance(message, Request) and message.grammar:
                self._queue_grammar(message)
            else:
                self._finish(request_id, self._submit, message)

    def _open(self, payloads: list[Any]) -> list[Any]:
        """Their values, a tensor or a record each. The choices of a request share one copy."""
        values = {each: self._opened.get(each) for each in payloads}
        missing = [each for each, value in values.items() if value is None]
        for each, data in zip(missing, ray.get(missing, timeout=_FETCH_TIMEOUT), strict=True):
            values[each] = self._opened.setdefault(each, wire.decode(data))
        return [values[each] for each in payloads]

    def _queue_grammar(self, request: Request) -> None:
        """Grammars are compiled on threads that no step or picture waits for. A group has one of them at a time."""
        with self._lock:
            if (group := request.group or request.id) not in self._uncompiled:
                self._compiler.submit(self._compile_next, group)
            self._uncompiled.setdefault(group, deque()).append(request)

    def _compile_next(self, group: str) -> None:
        with self._lock:
            request = self._uncompiled[group].popleft()
        try:
            if request.id in self._pending:
                compile_grammar = importlib.import_module("polystage.engine.token_engine").compile_grammar
                self._finish(request.id, self._submit, compile_grammar(request))
        except Exception as error:
            self._finish(request.id, self._emit, Failed(f"It could not compile a grammar: {error}", raised=True))
        with self._lock:
            if self._uncompiled[group]:
                self._compiler.submit(self._compile_next, group)
            else:
                del self._uncompiled[group]

    def _finish(self, request_id: str, send: Callable[[Any], None], message: Any) -> None:
        """Unless it has been aborted meanwhile."""
        with self._lock:
            if request_id in self._pending:
                self._pending.remove(request_id)
                send(message)
