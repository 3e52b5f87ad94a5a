"""Bounding the requests that a service has in hand, and letting them finish before it stops."""

import asyncio
import contextlib
from collections.abc import Iterator

from polystage.cluster.api.errors import ApiError

_FLUSH = 0.5  # seconds for Serve's proxy to pass on the last replies


class Admission:
    def __init__(self, most: int) -> None:
        self.draining = False
        self.most = most
        self._count = 0

    def refusal(self) -> ApiError | None:
        if self.draining:
            return ApiError("The server is shutting down. Try again on another, or when it is back.", status=503)
        if self._count >= self.most:
            return ApiError(f"The server has its limit of {self.most} requests in hand. Try again shortly.", status=429)
        return None

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1

    async def drain(self) -> None:
        """Refuse new requests, and return when those in hand have ended."""
        self.draining = True
        while self._count:
            await asyncio.sleep(_FLUSH)
        await asyncio.sleep(_FLUSH)
