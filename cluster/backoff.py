"""How long to wait before restarting a replica, and when to stop trying."""

GIVE_UP_AFTER = 6  # failures in a row; isolating a bad request takes up to four
_STEADY = 60.0  # seconds of service that count as progress even with no requests


class Backoff:
    def __init__(self) -> None:
        self.failures = 0
        self.first_cause: str | None = None

    def progress(self) -> None:
        self.failures, self.first_cause = 0, None

    def fail(self, cause: str, served_for: float = 0) -> float | None:
        """The seconds to wait, or None to give up. The first restart is immediate."""
        if served_for >= _STEADY:
            self.progress()
        self.failures, self.first_cause = self.failures + 1, self.first_cause or cause
        if self.failures >= GIVE_UP_AFTER:
            return None
        return 0 if self.failures == 1 else 2.0 ** (self.failures - 3)
