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

MOST_IN_HAND = 512 << 20  # over all requests. Parsed and checked, they take about four times as much
STALL_SECONDS = 20.0
_LEAST_RATE = 16 << 10  # bytes a second
_UNCOUNTED = 64 << 10  # of each body: no more than its connection's own buffers hold
_AHEAD_SECONDS = 5  # room is claimed for so long at the pace so far
_MOST_AHEAD = 15  # and for at most so many times what has come
_SLICE = 1 << 18


class Refused(HTTPException):
    """FastAPI lets only its own kind of error out of reading a body."""

    def __init__(self, error: RequestError) -> None:
        super().__init__(status_of(error))
        self.error = error


class ByteBudget:
    """A body must leave free three times what it takes, so that large ones never shut out smaller ones."""

    def __init__(self) -> None:
        self.used = 0

    def has_room(self, size: int, held: int) -> bool:
        """For a body of ``size``, of which ``held`` is counted already."""
        return size <= held or 4 * size <= MOST_IN_HAND - (self.used - held)


class BodyReader:
    """An ASGI ``receive`` that raises ``Refused`` beyond a limit. Its bytes are counted until it is closed.

    Serve takes in a body as fast as it comes, so room is claimed ahead, for one to be refused while little of it is
    here. The claim follows its pace, so a client that declares a large body and dawdles holds only what it has sent.
    """

    def __init__(self, receive: Receive, headers: Headers, budget: ByteBudget, on_complete: Callable[[], None]) -> None:
        self._receive, self._budget, self._on_complete = receive, budget, on_complete
        form = headers.get("content-type", "").lower().startswith("multipart/form-data")
        self._gauge = None if form else JsonLimitChecker()
        length = headers.get("content-length", "")
        self._declared = int(length[:18]) if length.isdecimal() else 0
        self._size = self._held = 0
        self._began = time.monotonic()
        self._deadline = self._began + STALL_SECONDS
        self._complete = False

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()  # which now only tells of a hang-up
        try:
            return await self._next_part()
        except RequestError as error:
            self.close()  # now, or bodies that arrive together would each be refused for the others' bytes
            raise Refused(error) from None

    def close(self) -> None:
        self._hold(0)

    async def _next_part(self) -> Message:
        if not self._size:
            self._check_size(self._declared)
        try:
            message = await asyncio.wait_for(self._receive(), max(1e-3, self._deadline - time.monotonic()))
        except asyncio.TimeoutError:
            pace = f"it fell {STALL_SECONDS:.0f} s behind {_LEAST_RATE >> 10} KiB a second"
            raise RequestTimeout(f"The body did not arrive in time: {pace}. Send it again.") from None
        self._size += len(data := message.get("body", b""))
        ahead = min(_MOST_AHEAD, _AHEAD_SECONDS / max(1e-3, time.monotonic() - self._began))
        self._check_size(claim := max(self._size, min(self._declared, int((1 + ahead) * self._size))))
        self._hold(claim - _UNCOUNTED)
        # Bytes buy time, but never more than the first allowance, so a burst does not pay for a long silence.
        self._deadline = min(self._deadline + len(data) / _LEAST_RATE, time.monotonic() + STALL_SECONDS)
        await self._measure(data)
        self._complete = not message.get("more_body")
        if self._complete and message["type"] == "http.request":
            self._on_complete()
        return message

    def _check_size(self, size: int) -> None:
        if size > MOST_BODY:
            raise TooLarge(f"The body is over the limit of {MOST_BODY >> 20} MiB. Send files by URL.")
        if not self._budget.has_room(size - _UNCOUNTED, self._held):
            message = "The server has too many large bodies in hand for this one. Try again shortly."
            raise Overloaded(message)

    def _hold(self, size: int) -> None:
        self._budget.used += max(0, size) - self._held
        self._held = max(0, size)

    async def _measure(self, data: bytes) -> None:
        if self._gauge:
            for start in range(0, len(data), _SLICE):
                self._gauge.add(data[start : start + _SLICE])
                if self._size > _SLICE:
                    await asyncio.sleep(0)  # parts that have piled up come without a pause
