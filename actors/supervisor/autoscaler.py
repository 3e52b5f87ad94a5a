"""How many replicas a stage should have, from how many its work has called for lately."""

_SURGE = 2.0  # seconds that a need must last


class Autoscaler:
    def __init__(self, least: int, most: int, delay: float) -> None:
        self.count = self._least = least
        self.delay = delay
        # For each replica beyond the least, in order: since when it has been needed, or has not.
        self._needed = [False] * (most - least)
        self._since = [0.0] * (most - least)

    def start_at(self, count: int, now: float) -> None:
        """For a stage that takes over from one with so many replicas."""
        self.count = max(self._least, min(count, self._least + len(self._needed)))
        self._since = [now] * len(self._since)

    def see(self, need: int, now: float) -> int:
        """A replica comes once it has been needed for a moment, and goes once it has not for the whole delay."""
        count = self._least
        for at, before in enumerate(self._needed):
            number = self._least + at + 1
            if (needed := need >= number) != before:
                self._needed[at], self._since[at] = needed, now
            lasted = now - self._since[at]
            if (needed or lasted < self.delay) if number <= self.count else (needed and lasted >= _SURGE):
                count = number
        self.count = count
        return count
