"""One session with rank 0 of a replica: work goes out in order, and a standing call brings back what comes of it."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from ray.exceptions import RayError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Done, Expired, Load, Transcript

POLL = 2.0  # seconds


class Result(NamedTuple):
    """What came of a job."""

    id: str
    payload: wire.PayloadRef


class _Encoded(NamedTuple):
    id: str
    data: bytes
    payloads: list[Any]


class Connection:
    def __init__(self, actor: Any, epoch: str, deliver: Callable[[Any], None], changed: Callable[[], None]) -> None:
        """``changed`` is called when its ``state`` has: from "connecting" to "open", and to "broken" or "expired"."""
        self.epoch, self.state = epoch, "connecting"
        self.opened_at = time.monotonic()
        self.load = Load()
        self.silence = 0.0  # seconds since the rank's last reply. The owner counts them
        self._actor, self._deliver, self._changed = actor, deliver, changed
        self._session, self._numbers = uuid.uuid4().hex[:16], itertools.count()
        self._outgoing: asyncio.Queue[_Encoded] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._receive())

    def new_id(self) -> str:
        """Each attempt at a request has its own, so that nothing late from an earlier one is taken for it."""
        return f"{self._session}/{next(self._numbers)}"

    def send(self, message: Any) -> None:
        """Messages arrive in order, except that one with payloads waits for those."""
        payloads: list[Any] = []
        self._outgoing.put_nowait(_Encoded(message.id, wire.encode(message, payloads), payloads))

    async def transcripts(self, keys: list[str]) -> list[Transcript | None]:
        return wire.decode(await self._actor.transcripts.remote(keys))

    def close(self) -> None:
        """The rank aborts the session's work, and nothing more is delivered."""
        for task in self._tasks:
            task.cancel()
        self._actor.disconnect.remote(self._session)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._become("broken")
                if not isinstance(error, RayError):
                    raise error  # for its traceback in the log

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    def _become(self, state: str) -> None:
        self.state, self.silence = state, 0
        self._changed()

    async def _receive(self) -> None:
        await self._actor.connect.remote(self._session)
        self._spawn(self._send())
        self._become("open")
        while self.state == "open":
            self.load, *messages = wire.decode(await self._actor.receive.remote(self._session, POLL))
            self.silence = 0
            for message in messages:
                if isinstance(message, Done):
                    self._spawn(self._collect(message))
                elif isinstance(message, Expired):
                    self._become("expired")
                else:
                    self._deliver(message)

    async def _send(self) -> None:
        while True:
            queued = [await self._outgoing.get()]
            queued += [self._outgoing.get_nowait() for _ in range(self._outgoing.qsize())]
            for has_payloads, alike in itertools.groupby(queued, lambda each: bool(each.payloads)):
                if not has_payloads:
                    await self._actor.send.remote([each.data for each in alike])
                for each in alike if has_payloads else ():
                    await self._actor.send_with_payloads.remote(*each)

    async def _collect(self, done: Done) -> None:
        found, result = self._actor.collect.remote(done.id)
        if await found:
            self._deliver(Result(done.id, wire.PayloadRef(result, done.size)))
