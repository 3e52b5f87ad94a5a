"""Bounding the requests that are running or queued."""

import contextlib
from collections.abc import Iterator

from polystage.cluster.core.errors import Overloaded
from polystage.cluster.core.request_context import current_request


class Admission:
    def __init__(self, limit: int) -> None:
        self.limit = self.share = limit  # for the whole deployment, and for this ingress
        self.count = 0

    def check(self) -> None:
        # The streams of an ingress that has died come back before the others know that they have its share.
        if self.count >= (self.limit if (context := current_request()) and context.resuming else self.share):
            raise Overloaded(f"The server has its limit of {self.limit} open requests. Try again shortly.")

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """Raises if there is no room."""
        self.check()
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1
