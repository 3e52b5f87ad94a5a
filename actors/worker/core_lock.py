"""Stages on one CPU taking turns with its cores. Their threads would otherwise spin against each other."""

import fcntl
import time
from pathlib import Path

_KEPT = 0.05  # of the time it waited. Steps of milliseconds then still get a share beside steps of seconds


class CoreLock:
    """A lock between processes, which the system frees if its holder dies. Without a ``path`` there is no waiting."""

    def __init__(self, path: Path | None) -> None:
        self._files = [path.with_suffix(suffix).open("a") for suffix in (".next", ".turn")] if path else []
        self._until: float | None = None

    def acquire(self) -> None:
        if self._until is None and self._files:
            queue, turn = self._files
            asked = time.monotonic()
            # A waiter holds the queue, so that whoever has just had a turn cannot take the next one too.
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(turn, fcntl.LOCK_EX)
            fcntl.flock(queue, fcntl.LOCK_UN)
            self._until = time.monotonic() + _KEPT * (time.monotonic() - asked)

    def maybe_release(self, busy: bool) -> None:
        """After a step: give the turn up, unless there is more to do and time left."""
        if self._until is not None and (not busy or time.monotonic() >= self._until):
            fcntl.flock(self._files[1], fcntl.LOCK_UN)
            self._until = None
