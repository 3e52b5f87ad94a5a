"""How long a replica waits before it restarts, and before it tries larger steps again."""

import dataclasses

from polystage.engine.request import EngineConfig

_CRASH_LOOP = 6  # failures in a row; isolating a bad request takes up to four
_PAUSES = (0, 0.5, 1, 2, 4, 8, 15, 30, 60)  # seconds; the last repeats for ever
_STEADY = 60.0  # seconds of service that count as progress even with no requests
_REGROW = 600.0  # seconds


class Backoff:
    def __init__(self) -> None:
        self.failures = 0
        self._first = self._latest = ""

    @property
    def crash_loop(self) -> bool:
        return self.failures >= _CRASH_LOOP

    @property
    def causes(self) -> str:
        """Of this run of failures. The first is usually the reason, and the latest is what stands in the way now."""
        if self._first == self._latest:
            return self._first
        return f"The first time:\n{self._first}\nThe last time:\n{self._latest}"

    def progress(self) -> None:
        self.failures = 0

    def fail(self, cause: str, served_for: float = 0) -> float:
        """The seconds to wait. The first restart is immediate."""
        if served_for >= _STEADY:
            self.progress()
        self._first, self._latest = self._first if self.failures else cause, cause
        self.failures += 1
        return _PAUSES[min(self.failures, len(_PAUSES)) - 1]


class StepBackoff:
    """The size of a group's steps, which halves when one runs out of memory and doubles again after a wait.

    Trying a size that does not fit costs a restart, so each such try makes the wait four times as long.
    """

    def __init__(self) -> None:
        self.halvings = 0
        self.wait = _REGROW
        self._grown = False

    def limits(self, planned: EngineConfig) -> EngineConfig:
        rows = -(-planned.max_num_batched_tokens // 2**self.halvings)
        return dataclasses.replace(planned, max_num_batched_tokens=rows)

    def shrink(self) -> None:
        if self._grown:
            self.wait *= 4
        self.halvings, self._grown = self.halvings + 1, False

    def grow(self) -> None:
        self.halvings, self._grown = self.halvings - 1, True
