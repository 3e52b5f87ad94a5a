"""The record of one request in flight: what was asked, and what has been emitted for it so far."""

import asyncio
import dataclasses
import time

from polystage.cluster.api.errors import ApiError
from polystage.engine.request import Output, Request


class JournalEntry:
    """The request's ``answer`` grows as tokens arrive, so sending it again resumes it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.finish: str | None = None
        self.error: ApiError | None = None
        self.cached = 0
        self.waiting_since = time.monotonic()
        # Since its last token: the workers that have died under it, and those of them that it had to itself.
        self._crashes = self._alone = 0
        self._news = asyncio.Event()

    @property
    def suspect(self) -> bool:
        """Whether it must run by itself until it makes progress. One crash says nothing about those it caught."""
        return self._crashes >= 2

    @property
    def guilty(self) -> bool:
        return self._alone >= 2

    @property
    def attempt(self) -> Request:
        """What to send to a replica. A suspect asks for one token only, so that it has the replica only that long."""
        request = self.request
        return dataclasses.replace(request, max_tokens=len(request.answer) + 1) if self.suspect else request

    def record(self, output: Output) -> None:
        if output.error:
            self.fail(ApiError(output.error, status=500))
            return
        if not self.request.answer:
            self.cached = output.cached
        self.request.answer += output.tokens
        cut_short = output.finish == "length" and len(self.request.answer) < self.request.max_tokens
        self.finish, self._crashes, self._alone = None if cut_short else output.finish, 0, 0
        self._news.set()

    def interrupt(self, alone: bool, proven_at: float) -> None:
        """Its worker has died. That worker last proved itself at ``proven_at``, on the monotonic clock.

        One that has not done so since this request's previous crash may have been lost with the same node.
        """
        self._alone += alone and (self._crashes == 0 or proven_at >= self.waiting_since)
        self._crashes, self.waiting_since = self._crashes + 1, time.monotonic()

    def fail(self, error: ApiError) -> None:
        self.finish, self.error = "error", error
        self._news.set()

    async def after(self, count: int, patience: float) -> list[int]:
        """The tokens after the first ``count``, once there are any, it has finished or ``patience`` has run out."""
        if len(self.request.answer) <= count and self.finish is None:
            self._news.clear()
            timer = asyncio.get_running_loop().call_later(patience, self._news.set)
            try:
                await self._news.wait()
            finally:
                timer.cancel()
        return self.request.answer[count:]
