"""Receiving a request's body within limits: of its size, its shape, its time, and the bytes of all bodies together."""

import asyncio
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from polystage.cluster.core.errors import Overloaded, RequestError, RequestTimeout, TooLarge
from polystage.cluster.core.json_limits import MOST_BODY, JsonLimitChecker
from polystage.cluster.protocols.openai.errors import status_of

MAX_BUFFERED_BYTES = 512 << 20  # over all requests. Parsed and checked, they take about four times as much
STALL_SECONDS = 20.0
_MIN_RATE = 16 << 10  # bytes a second
_UNCOUNTED = 64 << 10  # of each body: no more than its connection's own buffers hold
_AHEAD_SECONDS = 5  # memory is reserved for this long at the rate so far
_MAX_AHEAD = 15  # and for at most this many times the bytes received
_SLICE = 1 << 18


class BodyRejected(HTTPException):
    """FastAPI lets only its own kind of error out of reading a body."""

    def __init__(self, error: RequestError) -> None:
        super().__init__(status_of(error))
        self.error = error


class ByteBudget:
    """A body must leave free three times what it takes, so that large ones never shut out smaller ones."""

    def __init__(self) -> None:
        self.used = 0

    def has_room(self, size: int, reserved: int) -> bool:
        """For a body of ``size``, of which ``reserved`` is counted already."""
        return size <= reserved or 4 * size <= MAX_BUFFERED_BYTES - (self.used - reserved)


class BodyReader:
    """An ASGI ``receive`` that raises ``BodyRejected`` beyond a limit. Its bytes are counted until it is closed.

    Serve takes in a body as fast as it comes, so memory is reserved ahead, and a body is rejected while little of it
    has arrived. The reservation follows its rate: a slow client that declares a large body holds only what it has sent.
    """

    def __init__(self, receive: Receive, headers: Headers, budget: ByteBudget, on_complete: Callable[[], None]) -> None:
        self._receive, self._budget, self._on_complete = receive, budget, on_complete
        form = headers.get("content-type", "").lower().startswith("multipart/form-data")
        self._json_limits = None if form else JsonLimitChecker()
        length = headers.get("content-length", "")
        self._declared = int(length[:18]) if length.isdecimal() else 0
        self._size = self._reserved = 0
        self._started = time.monotonic()
        self._deadline = self._started + STALL_SECONDS
        self._complete = False

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()  # which now only reports a disconnect
        try:
            return await self._next_chunk()
        except RequestError as error:
            self.close()  # now, or bodies that arrive together would each be refused for the others' bytes
            raise BodyRejected(error) from None

    def close(self) -> None:
        self._reserve(0)

    async def _next_chunk(self) -> Message:
        if not self._size:
            self._check_size(self._declared)
        try:
            message = await asyncio.wait_for(self._receive(), max(1e-3, self._deadline - time.monotonic()))
        except asyncio.TimeoutError:
            pace = f"it fell {STALL_SECONDS:.0f} s behind {_MIN_RATE >> 10} KiB a second"
            raise RequestTimeout(f"The body did not arrive in time: {pace}. Send it again.") from None
        self._size += len(data := message.get("body", b""))
        ahead = min(_MAX_AHEAD, _AHEAD_SECONDS / max(1e-3, time.monotonic() - self._started))
        self._check_size(claim := max(self._size, min(self._declared, int((1 + ahead) * self._size))))
        self._reserve(claim - _UNCOUNTED)
        # Bytes buy time, but never more than the first allowance, so a burst does not pay for a long silence.
        self._deadline = min(self._deadline + len(data) / _MIN_RATE, time.monotonic() + STALL_SECONDS)
        await self._check_json(data)
        self._complete = not message.get("more_body")
        if self._complete and message["type"] == "http.request":
            self._on_complete()
        return message

    def _check_size(self, size: int) -> None:
        if size > MOST_BODY:
            raise TooLarge(f"The body is over the limit of {MOST_BODY >> 20} MiB. Send files by URL.")
        if not self._budget.has_room(size - _UNCOUNTED, self._reserved):
            message = "The server has too many large bodies in memory for this one. Try again shortly."
            raise Overloaded(message)

    def _reserve(self, size: int) -> None:
        self._budget.used += max(0, size) - self._reserved
        self._reserved = max(0, size)

    async def _check_json(self, data: bytes) -> None:
        if self._json_limits:
            for start in range(0, len(data), _SLICE):
                self._json_limits.add(data[start : start + _SLICE])
                if self._size > _SLICE:
                    await asyncio.sleep(0)  # buffered chunks arrive without yielding to the event loop
