"""Replies that are sent as they are made."""

import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

KEEP_ALIVE = ": keep-alive\n\n"


class Stream(StreamingResponse):
    """Closes its generator however the response ends, so that a client that hangs up frees its work at once."""

    def __init__(
        self, events: AsyncGenerator[Any, None], kind: str = "text/event-stream", headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(events, media_type=kind, headers={"Cache-Control": "no-cache"} | (headers or {}))
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            await super().__call__(scope, receive, send)


def compact(value: Any) -> str:
    """JSON in ASCII: some clients split lines at Unicode separators too."""
    return json.dumps(value, separators=(",", ":"))


def event(data: dict[str, Any], write: Callable[[Any], str] = compact) -> str:
    return f"data: {write(data)}\n\n"
