"""One session with a replica: work goes to each engine in order, and a standing call brings back what comes of it."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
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
    def __init__(
        self, actors: Sequence[Any], epoch: str, deliver: Callable[[Any], None], changed: Callable[[], None]
    ) -> None:
        """``actors`` are the drivers of the replica's engines. They fail together, so it has one ``state``.

        ``changed`` is called when that has: from "connecting" to "open", and to "broken" or "expired".
        """
        self.epoch, self.state = epoch, "connecting"
        self.opened_at = time.monotonic()
        self.loads = [Load() for _ in actors]
        self._silences = [0.0] * len(actors)
        self._actors, self._deliver, self._changed = actors, deliver, changed
        self._session, self._numbers = uuid.uuid4().hex[:16], itertools.count()
        self._outgoing = [asyncio.Queue[_Encoded]() for _ in actors]
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._open())

    def silence(self, more: float) -> float:
        """The seconds since the last reply of the quietest driver, once so many more have passed."""
        self._silences = [each + more for each in self._silences]
        return max(self._silences)

    def new_id(self) -> str:
        """Each attempt at a request has its own, so that nothing late from an earlier one is taken for it."""
        return f"{self._session}/{next(self._numbers)}"

    def send(self, message: Any, engine: int) -> None:
        """Messages arrive in order, except that one with payloads waits for those."""
        payloads: list[Any] = []
        self._outgoing[engine].put_nowait(_Encoded(message.id, wire.encode(message, payloads), payloads))

    async def transcripts(self, keys: list[str], engine: int) -> list[Transcript | None]:
        return wire.decode(await self._actors[engine].transcripts.remote(keys))

    def close(self) -> None:
        """The engines abort the session's work, and nothing more is delivered."""
        for task in self._tasks:
            task.cancel()
        for actor in self._actors:
            actor.disconnect.remote(self._session)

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
        self.state, self._silences = state, [0.0] * len(self._actors)
        self._changed()

    async def _open(self) -> None:
        await asyncio.gather(*(actor.connect.remote(self._session) for actor in self._actors))
        for engine, actor in enumerate(self._actors):
            self._spawn(self._send(actor, self._outgoing[engine]))
            self._spawn(self._receive(actor, engine))
        self._become("open")

    async def _receive(self, actor: Any, engine: int) -> None:
        while self.state == "open":
            self.loads[engine], *messages = wire.decode(await actor.receive.remote(self._session, POLL))
            self._silences[engine] = 0
            for message in messages:
                if isinstance(message, Done):
                    self._spawn(self._collect(actor, message))
                elif isinstance(message, Expired):
                    self._become("expired")
                else:
                    self._deliver(message)

    async def _send(self, actor: Any, outgoing: "asyncio.Queue[_Encoded]") -> None:
        while True:
            queued = [await outgoing.get()]
            queued += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
            for has_payloads, alike in itertools.groupby(queued, lambda each: bool(each.payloads)):
                if not has_payloads:
                    await actor.send.remote([each.data for each in alike])
                for each in alike if has_payloads else ():
                    await actor.send_with_payloads.remote(*each)

    async def _collect(self, actor: Any, done: Done) -> None:
        found, result = actor.collect.remote(done.id)
        if await found:
            self._deliver(Result(done.id, wire.PayloadRef(result, done.size)))
