"""Sending a large reply no faster than its client reads it."""

import asyncio
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class BackPressure:
    """Holds a reply whose length is known, such as a file, to its client's pace.

    Serve's ``send`` only adds to a queue, which would come to hold all of a slow download. It serialises a message when
    the proxy has room for it, so that is what each part waits for. A stream that is still being made is left alone: it
    holds a place, which a slow reader must not keep from others.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sized = False

        async def paced(message: Message) -> None:
            nonlocal sized
            if message["type"] == "http.response.start":
                sized = "content-length" in Headers(raw=message["headers"])
            if sized and message.get("more_body"):
                taken = asyncio.Event()
                await send(_WatchedMessage(message, taken))
                await taken.wait()
            else:
                await send(message)

        await self._app(scope, receive, paced)


class _WatchedMessage(dict[str, Any]):
    """Sets ``taken`` when it is serialised, or dropped by a server that writes to the socket itself."""

    def __init__(self, message: Message, taken: asyncio.Event) -> None:
        super().__init__(message)
        self._loop, self._taken = asyncio.get_running_loop(), taken

    def __reduce__(self) -> tuple[Any, ...]:
        self._loop.call_soon_threadsafe(self._taken.set)
        return dict, (dict(self),)

    def __del__(self) -> None:
        self._loop.call_soon_threadsafe(self._taken.set)
