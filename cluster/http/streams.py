"""Replies that are sent as they are made."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from polystage.cluster.core.errors import RequestError, unexpected
from polystage.cluster.core.request_context import current_request, log
from polystage.cluster.protocols.openai.errors import status_of


class Stream(StreamingResponse):
    """Closes its generator however the response ends, so that a client that hangs up frees its work at once.

    If it fails or is aborted, that is logged, and it ends with what ``on_error`` writes. A format that has no place
    for an error, such as plain audio, breaks the transfer instead.
    """

    def __init__(
        self,
        events: AsyncGenerator[Any, None],
        kind: str = "text/event-stream",
        headers: dict[str, str] | None = None,
        on_error: Callable[[RequestError], str] | None = None,
    ) -> None:
        super().__init__(events, media_type=kind, headers={"Cache-Control": "no-cache"} | (headers or {}))
        self._events, self._on_error = events, on_error
        self._begun = False

    async def stream_response(self, send: Send) -> None:
        self._begun = True
        await super().stream_response(send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = current_request()
        try:
            async with contextlib.aclosing(self._events):
                await super().__call__(scope, receive, send)
        except asyncio.CancelledError:
            if not (self._begun and context and context.aborted):
                raise
            await self._end_with(context.aborted, send)
        except RequestError as error:
            await self._end_with(error, send)
        except Exception as error:
            await self._end_with(unexpected(error), send)
            raise  # for its traceback in Serve's log

    async def _end_with(self, error: RequestError, send: Send) -> None:
        log(current_request(), "cut", status=status_of(error), code=error.code)
        if not self._on_error:
            raise ConnectionAbortedError(str(error))
        await send({"type": "http.response.body", "body": self._on_error(error).encode()})
