"""The record of one request in flight: what was asked, and what has been emitted for it so far."""

import asyncio
from collections.abc import AsyncIterator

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

    async def read(self) -> AsyncIterator[tuple[list[int], str | None]]:
        """New tokens, and with the last of them why they ended. A slow reader gets more at a time."""
        taken, finish = 0, None
        while finish is None:
            await self._news.wait()
            self._news.clear()
            tokens, finish = self.request.answer[taken:], self.finish
            taken += len(tokens)
            yield tokens, finish
