"""Getting a request's views through the encoder: each only once, and no further ahead than the decoder can use."""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polystage.actors.protocol.wire import PayloadRef
from polystage.cluster.core.fair_queue import Place, VirtualClock, Window
from polystage.engine.request import Embedding

_KEPT = 512 << 20  # bytes of results that no request is using
_MOST_KEPT = 4096


class MultimodalItem(NamedTuple):
    """A view, and where its vectors go in a prompt."""

    start: int
    tokens: int
    pixels: NDArray[np.uint8]
    digest: bytes

    @classmethod
    def of(cls, start: int, tokens: int, pixels: NDArray[np.uint8]) -> "MultimodalItem":
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(np.ascontiguousarray(pixels).data)
        return cls(start, tokens, pixels, digest.digest())


@dataclass
class _Claim:
    """What a request holds, however many of its choices are running."""

    place: Place
    pixel_bytes: int
    choices: int = 0
    encoded: bool = False


@dataclass
class _Shared:
    task: "asyncio.Future[PayloadRef]"
    users: int = 0


class EncoderCache:
    """The results stay in Ray's object store. Only their references are here."""

    def __init__(self, encode: Callable[[Any, float], Awaitable[PayloadRef]], tokens: int, requests: int) -> None:
        """So many ``tokens`` and ``requests`` may be encoded and unfinished, and for small ones half as many again.

        ``encode`` takes a view's pixels and its request's virtual finish time.
        """
        self._encode, self._least = encode, tokens // requests
        self._window, self._clock = Window(tokens, reserve=tokens // 2), VirtualClock()
        self._claims: dict[str, _Claim] = {}  # by request
        self._in_use: dict[bytes, _Shared] = {}
        self._idle: OrderedDict[bytes, _Shared] = OrderedDict()  # least recently used first
        self._idle_bytes = 0
        self.pixel_bytes = 0  # that unfinished requests hold

    @contextlib.asynccontextmanager
    async def of(self, group: str, items: list[MultimodalItem]) -> AsyncIterator[list[Embedding]]:
        """They are kept while the block lasts, for a replay. Leaving early cancels those that nobody else awaits.

        The choices of a request give the same ``group`` and ``items``, and count as one.
        """
        claim = self._claims[group] = self._claims.get(group) or self._claim(items)
        claim.choices += 1
        shared = []
        try:
            await claim.place.admitted.wait()
            shared = [self._take(item, claim.place.ticket.finish) for item in items]
            payloads = [await asyncio.shield(each.task) for each in shared]
            self._stop_clock(claim)
            yield [Embedding(item.start, payload, item.digest) for item, payload in zip(items, payloads, strict=True)]
        finally:
            for item, each in zip(items, shared, strict=False):
                self._give_back(item.digest, each)
            claim.choices -= 1
            if not claim.choices:
                self._stop_clock(self._claims.pop(group))
                self._window.leave(claim.place)
                self.pixel_bytes -= claim.pixel_bytes

    def forget(self) -> None:
        """A node has gone, and any of the results may have gone with it."""
        self._in_use = {digest: each for digest, each in self._in_use.items() if not each.task.done()}
        self._idle, self._idle_bytes = OrderedDict(), 0

    def _claim(self, items: list[MultimodalItem]) -> _Claim:
        tokens, size = sum(item.tokens for item in items), sum(item.pixels.nbytes for item in items)
        self.pixel_bytes += size
        return _Claim(self._window.join(self._clock.enter(tokens), max(self._least, tokens)), size)

    def _stop_clock(self, claim: _Claim) -> None:
        """It has no more work for the encoder."""
        if not claim.encoded:
            claim.encoded = True
            self._clock.leave(claim.place.ticket)

    def _take(self, item: MultimodalItem, finish: float) -> _Shared:
        if kept := self._idle.pop(item.digest, None):
            self._idle_bytes -= kept.task.result().size
        shared = kept or self._in_use.get(item.digest)
        shared = self._in_use[item.digest] = shared or _Shared(asyncio.ensure_future(self._encode(item.pixels, finish)))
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
