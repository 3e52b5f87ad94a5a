"""Getting a request's views through the tower: each only once, and no further ahead than the decoder can use."""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polystage.actors.wire import Parcel
from polystage.engine.request import Embedding

_KEPT = 512 << 20  # bytes of results that no request is using
_MOST_KEPT = 4096


class Run(NamedTuple):
    """A view, and where its vectors go in a prompt."""

    start: int
    tokens: int
    pixels: NDArray[np.uint8]
    digest: bytes

    @classmethod
    def of(cls, start: int, tokens: int, pixels: NDArray[np.uint8]) -> "Run":
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(np.ascontiguousarray(pixels).data)
        return cls(start, tokens, pixels, digest.digest())


class Window:
    """Admits work in order of arrival while its weights fit. Something heavier than the whole goes in alone."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._free = capacity
        self._queue: deque[tuple[int, asyncio.Event]] = deque()

    @contextlib.asynccontextmanager
    async def holding(self, weight: int) -> AsyncIterator[None]:
        ticket = weight, admitted = min(weight, self.capacity), asyncio.Event()
        self._queue.append(ticket)
        self._admit()
        try:
            await admitted.wait()
            yield
        finally:
            if admitted.is_set():
                self._free += weight
            else:
                self._queue.remove(ticket)
            self._admit()

    def _admit(self) -> None:
        while self._queue and self._queue[0][0] <= self._free:
            weight, admitted = self._queue.popleft()
            self._free -= weight
            admitted.set()


@dataclass
class _Shared:
    task: "asyncio.Future[Parcel]"
    users: int = 0


class Encodings:
    """The results stay in Ray's object store. Only their references are here."""

    def __init__(self, encode: Callable[[Any], Awaitable[Parcel]], tokens: int, requests: int) -> None:
        """So many ``tokens`` and ``requests`` at most are past the tower and unfinished."""
        self._encode, self._window, self._least = encode, Window(tokens), tokens // requests
        self._in_use: dict[bytes, _Shared] = {}
        self._idle: OrderedDict[bytes, _Shared] = OrderedDict()  # least recently used first
        self._idle_bytes = 0
        self.pixel_bytes = 0  # that unfinished requests hold

    @contextlib.asynccontextmanager
    async def of(self, runs: list[Run]) -> AsyncIterator[list[Embedding]]:
        """They are kept while the block lasts, for a replay. Leaving early cancels those that nobody else awaits."""
        self.pixel_bytes += (size := sum(run.pixels.nbytes for run in runs))
        shared = []
        try:
            async with self._window.holding(max(self._least, sum(run.tokens for run in runs))):
                shared = [self._take(run) for run in runs]
                parcels = [await asyncio.shield(each.task) for each in shared]
                yield [Embedding(run.start, parcel, run.digest) for run, parcel in zip(runs, parcels, strict=True)]
        finally:
            self.pixel_bytes -= size
            for run, each in zip(runs, shared, strict=False):
                self._give_back(run.digest, each)

    def forget(self) -> None:
        """A node has gone, and any of the results may have gone with it."""
        self._in_use = {digest: each for digest, each in self._in_use.items() if not each.task.done()}
        self._idle, self._idle_bytes = OrderedDict(), 0

    def _take(self, run: Run) -> _Shared:
        if kept := self._idle.pop(run.digest, None):
            self._idle_bytes -= kept.task.result().size
        shared = kept or self._in_use.get(run.digest) or _Shared(asyncio.ensure_future(self._encode(run.pixels)))
        self._in_use[run.digest] = shared
        shared.users += 1
        return shared

    def _give_back(self, digest: bytes, shared: _Shared) -> None:
        shared.users -= 1
        if shared.users or self._in_use.get(digest) is not shared:
            return
        del self._in_use[digest]
        if shared.task.cancel() or shared.task.cancelled() or shared.task.exception():
            return
        self._idle[digest] = shared
        self._idle_bytes += shared.task.result().size
        while self._idle_bytes > _KEPT or len(self._idle) > _MOST_KEPT:
            self._idle_bytes -= self._idle.popitem(last=False)[1].task.result().size
