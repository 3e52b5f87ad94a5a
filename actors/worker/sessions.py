"""Sharing one engine among several ingresses. Each has a session with its driver, and hears only of its own work."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from polystage.actors.protocol.messages import Abort, Done, Evicted, Expired, Isolate, Isolated, JobResult, Transcript
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.transcripts import Transcripts
from polystage.engine.request import Output, Request

SILENCE = 6  # calls of ``tick``, a second apart, after which a session that has not polled is closed


@dataclass
class _Session:
    outbox: MessageQueue = field(default_factory=MessageQueue)
    results: dict[str, bytes] = field(default_factory=dict)  # by job, until they are collected
    silent: int = 0


class Sessions:
    """Any thread may call it. Work goes straight to the engine's ``inbox``, unless a request is being isolated."""

    def __init__(self, inbox: MessageQueue) -> None:
        self._inbox = inbox
        self._lock = threading.Lock()
        self._sessions: dict[str, _Session] = {}
        self._running: dict[str, bool] = {}  # the ids that the engine has, and whether each is a request, not a job
        self._held: deque[Any] = deque()  # from the first ``Isolate`` that has not been granted
        self._isolated: str | None = None
        self._blocked = 0  # ticks for which that one has waited for the engine to empty
        self._transcripts = Transcripts()

    def open(self, session: str) -> None:
        with self._lock:
            self._sessions.setdefault(session, _Session())

    def close(self, session: str) -> None:
        """Abort all of its work."""
        with self._lock:
            self._sessions.pop(session, None)
            known = {*self._running, *(each.id for each in self._held), self._isolated or ""}
            self._abort({each for each in known if _session_of(each) == session})

    def tick(self) -> None:
        """Silence is counted in calls, so that a stall of this process is not held against an ingress."""
        with self._lock:
            self._transcripts.expire(time.monotonic())
            for each in self._sessions.values():
                each.silent += 1
            self._make_way()
            dead = [name for name, each in self._sessions.items() if each.silent > SILENCE]
        for name in dead:
            self.close(name)

    def submit(self, *messages: Any) -> None:
        """Requests, jobs, ``Isolate`` and ``Abort``."""
        with self._lock:
            for message in (each for each in messages if _session_of(each.id) in self._sessions):
                if isinstance(message, Abort):
                    self._abort({message.id})
                elif message.id == self._isolated:
                    self._start([message])
                else:
                    self._held.append(message)
            self._release()

    def deliver(self, messages: list[Any]) -> None:
        """From the engine, each to the session that it is for."""
        batches: dict[str, list[Any]] = {}
        with self._lock:
            for message in messages:
                session = self._sessions.get(name := _session_of(message.id))
                if isinstance(message, Output):
                    self._transcripts.add(message)
                elif isinstance(message, JobResult) and session and message.id in self._running:
                    session.results[message.id], message = message.result, Done(message.id, len(message.result))
                elif isinstance(message, JobResult):
                    continue  # it was aborted during its step
                if isinstance(message, Done) or (isinstance(message, Output) and message.finish):
                    self._ended(message.id)
                if session:
                    batches.setdefault(name, []).append(message)
            for name, batch in batches.items():
                self._sessions[name].outbox.put(*batch)
            self._release()

    def receive(self, name: str, wait: float) -> list[Any]:
        if (session := self._sessions.get(name)) is None:
            return [Expired()]
        session.silent = 0
        return session.outbox.take(wait)

    def collect(self, job_id: str) -> bytes | None:
        """None if it has been aborted meanwhile."""
        session = self._sessions.get(_session_of(job_id))
        return session.results.pop(job_id, None) if session else None

    def transcripts(self, keys: list[str]) -> list[Transcript | None]:
        with self._lock:
            return list(map(self._transcripts.get, keys))

    def _make_way(self) -> None:
        """Long answers must not hold up an isolation, and all that waits behind it. Their ingresses send them again."""
        self._blocked = self._blocked + 1 if self._held and not self._isolated else 0
        if self._blocked > 1:
            answers = {each for each, is_request in self._running.items() if is_request}
            for each in answers:
                self._sessions[_session_of(each)].outbox.put(Evicted(each))
            self._abort(answers)

    def _release(self) -> None:
        due = []
        while self._held and not self._isolated:
            if not isinstance(first := self._held[0], Isolate):
                due.append(self._held.popleft())
            elif self._running or due:
                break
            else:
                self._isolated = self._held.popleft().id
                self._sessions[_session_of(first.id)].outbox.put(Isolated(first.id))
        self._start(due)

    def _start(self, messages: list[Any]) -> None:
        for message in messages:
            self._running[message.id] = isinstance(message, Request)
            if isinstance(message, Request):
                self._transcripts.begin(message)
        if messages:
            self._inbox.put(*messages)

    def _abort(self, ids: set[str]) -> None:
        if running := ids & self._running.keys():
            self._inbox.put(*map(Abort, running))
        self._held = deque(each for each in self._held if each.id not in ids)
        for each in ids:
            self.collect(each)
            self._ended(each)
        self._release()

    def _ended(self, request_id: str) -> None:
        self._running.pop(request_id, None)
        self._transcripts.end(request_id, time.monotonic())
        if request_id == self._isolated:
            self._isolated = None


def _session_of(request_id: str) -> str:
    return request_id.partition("/")[0]
