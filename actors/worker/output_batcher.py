"""Gathering a request's tokens into fewer deliveries.

A delivery wakes the ingress, Serve's proxy and the client, which costs milliseconds of processor time. Where the
ranks need every core, that comes straight out of the decode loop.
"""

from polystage.engine.request import Output


class OutputBatcher:
    """Holds outputs for up to ``interval`` seconds. A request's first and last are never held."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._started: set[str] = set()
        self._held: dict[str, Output] = {}
        self._sent = self._stepped = 0.0

    def add(self, outputs: list[Output], now: float) -> list[Output]:
        """Take one step's outputs, and return those that should leave now."""
        urgent = any(output.finish or output.id not in self._started for output in outputs)
        for output in outputs:
            if earlier := self._held.get(output.id):
                output.prepend(earlier)
            self._held[output.id] = output
            (self._started.discard if output.finish else self._started.add)(output.id)
        # The next chance comes after another step, which may well take as long as this one did.
        next_chance, self._stepped = 2 * now - self._stepped, now
        if not urgent and next_chance - self._sent < self._interval:
            return []
        due, self._held, self._sent = list(self._held.values()), {}, now
        return due

    def forget(self, request_id: str) -> None:
        self._started.discard(request_id)
        self._held.pop(request_id, None)
