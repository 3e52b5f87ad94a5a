"""Replies that are sent a part at a time."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from polystage.cluster.core.errors import RequestError, unexpected
from polystage.cluster.core.request_context import current_request, log
from polystage.cluster.protocols.openai.errors import status_of

_EVENTS = "text/event-stream"
_KEEP_ALIVE_SECONDS, _MAX_KEEP_ALIVE_SECONDS = 2.0, 15.0
_KEEP_ALIVE_RATE = 50  # a second, over all streams. Each costs as much as a token, and a full queue is all silent


class AbortableResponse(Response):
    """If it fails or is aborted once it has begun, that is logged, and it ends with what ``on_error`` writes.

    A format that has no place for an error, such as plain audio, breaks the transfer instead.
    """

    on_error: Callable[[RequestError], str] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, begun = current_request(), False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await super().__call__(scope, receive, noting)
        except asyncio.CancelledError:
            if not (begun and context and context.aborted):
                raise
            await self._end_with(context.aborted, send)
        except RequestError as error:
            await self._end_with(error, send)
        except Exception as error:
            await self._end_with(unexpected(error), send)
            raise  # for its traceback in Serve's log

    async def _end_with(self, error: RequestError, send: Send) -> None:
        log(current_request(), "cut", status=status_of(error), code=error.code)
        if not self.on_error:
            raise ConnectionAbortedError(str(error))
        await send({"type": "http.response.body", "body": self.on_error(error).encode()})


class Stream(AbortableResponse, StreamingResponse):
    """Closes its generator however the response ends, so that a client that hangs up frees its work at once."""

    def __init__(
        self,
        chunks: AsyncGenerator[Any, None],
        media_type: str = _EVENTS,
        headers: dict[str, str] | None = None,
        on_error: Callable[[RequestError], str] | None = None,
    ) -> None:
        headers = {"Cache-Control": "no-cache"} | (headers or {})
        StreamingResponse.__init__(self, chunks, headers=headers, media_type=media_type)
        self._chunks, self.on_error = chunks, on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._chunks):
            await super().__call__(scope, receive, send)

    async def stream_response(self, send: Send) -> None:
        if self.media_type == _EVENTS:
            with contextlib.closing(_KeepAlive(send)) as keep_alive:
                await super().stream_response(keep_alive.send)
        else:
            await super().stream_response(send)


class _KeepAlive:
    """Sends a comment whenever a stream of events has been silent for a while, so that no proxy takes it for dead."""

    _open = 0  # streams in this process

    def __init__(self, send: Send) -> None:
        _KeepAlive._open += 1
        self._send, self._sending = send, asyncio.Lock()
        self._last_sent, self._has_ids = time.monotonic(), False
        self._task = asyncio.create_task(self._run())

    async def send(self, message: Message) -> None:
        self._has_ids = self._has_ids or b"\nid: " in message.get("body", b"")
        async with self._sending:
            await self._send(message)
        self._last_sent = time.monotonic()

    def close(self) -> None:
        _KeepAlive._open -= 1
        self._task.cancel()

    @property
    def _interval(self) -> float:
        return min(max(_KEEP_ALIVE_SECONDS, self._open / _KEEP_ALIVE_RATE), _MAX_KEEP_ALIVE_SECONDS)

    async def _run(self) -> None:
        while True:
            while (left := self._last_sent + self._interval - time.monotonic()) > 0:
                await asyncio.sleep(left)
            # Once OpenAI's Python client has seen an id, it takes any blank line for the end of an event with JSON.
            comment = b": keep-alive\n" if self._has_ids else b": keep-alive\n\n"
            await self.send({"type": "http.response.body", "body": comment, "more_body": True})
