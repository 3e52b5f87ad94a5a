"""The record of one request in flight: what was asked, and what has been emitted for it so far."""

import asyncio

from polystage.engine.request import Output, Request


class JournalEntry:
    """The request's ``answer`` grows as tokens arrive, so sending it again resumes it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.finish: str | None = None
        self.error: str | None = None
        self.cached = 0
        self._news = asyncio.Event()

    def record(self, output: Output) -> None:
        self.request.answer += output.tokens
        self.finish, self.error, self.cached = output.finish, output.error, output.cached
        self._news.set()

    async def after(self, count: int) -> list[int]:
        """The tokens after the first ``count``, once there are any or it has finished. A slow reader gets more."""
        while len(self.request.answer) <= count and self.finish is None:
            self._news.clear()
            await self._news.wait()
        return self.request.answer[count:]
