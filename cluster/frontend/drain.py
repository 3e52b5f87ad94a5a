"""Stopping a server: requests in flight may finish until a deadline, and are then aborted with an error."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from polystage.cluster.core.errors import RequestError, Unavailable
from polystage.cluster.core.request_context import RequestContext

_FLUSH = 0.5  # seconds for Serve's proxy to pass on the last replies
_POLL = 0.1


class Drain:
    def __init__(self) -> None:
        self.refusing = False  # the whole deployment is stopping, so no other ingress would take a request either
        self._deadline = math.inf
        self._in_flight: dict[asyncio.Task[Any], RequestContext] = {}
        self._last_reply = -math.inf

    def check(self) -> None:
        if self.refusing:
            raise _shutting_down()

    @contextlib.contextmanager
    def tracking(self, context: RequestContext) -> Iterator[None]:
        """A drain waits for the block. At the deadline it sets ``context.aborted`` and cancels the block's task."""
        task = asyncio.current_task()
        assert task
        self._in_flight[task] = context
        try:
            yield
        finally:
            del self._in_flight[task]
            self._last_reply = time.monotonic()

    def shorten(self, seconds: float) -> None:
        """The earliest deadline holds."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    async def run(self, seconds: float) -> None:
        """Return once every reply has ended."""
        self.shorten(seconds)
        while self._in_flight:
            for task, context in self._in_flight.items():
                if time.monotonic() >= self._deadline and not context.aborted:
                    context.aborted = _shutting_down()
                    task.cancel()
            await asyncio.sleep(_POLL)
        await asyncio.sleep(max(0, self._last_reply + _FLUSH - time.monotonic()))


def _shutting_down() -> RequestError:
    message = "The server is shutting down. Try again on another, or when it is back."
    return Unavailable(message, code="server_shutdown")
