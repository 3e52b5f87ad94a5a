"""Bounding the requests that a service has in hand."""

import contextlib
from collections.abc import Iterator

from polystage.cluster.core.errors import Overloaded


class Admission:
    def __init__(self, most: int) -> None:
        self.most = most
        self._count = 0

    def check(self) -> None:
        if self._count >= self.most:
            raise Overloaded(f"The server has its limit of {self.most} requests in hand. Try again shortly.")

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """Raises if there is no room."""
        self.check()
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1
