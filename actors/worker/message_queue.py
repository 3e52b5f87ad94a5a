"""A queue between a rank's working thread and the threads that answer Ray's calls."""

import queue
from typing import Any


class MessageQueue:
    """Putting never blocks, and taking takes everything, so messages batch themselves when the reader is slow."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()

    def put(self, *messages: Any) -> None:
        self._queue.put(list(messages))

    def take(self, wait: float | None) -> list[Any]:
        """All that is here, after waiting up to ``wait`` seconds for anything to be."""
        try:
            messages = self._queue.get(wait != 0, wait)
        except queue.Empty:
            return []
        while not self._queue.empty():
            messages += self._queue.get()
        return messages
