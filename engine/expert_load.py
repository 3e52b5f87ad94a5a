"""The rows that each expert has been chosen for, as the host keeps and reports them."""

import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_BUCKETS = 16  # the window moves on by this part of itself at a time


@dataclass
class ExpertLoad:
    """Of the layers of one pipeline stage, over all attention groups."""

    rows: dict[str, list[int]]  # by layer: each expert's running total
    # These two are for the recent load, as the experts are placed now.
    shares: list[float]  # of each rank that they are spread over
    balancedness: float  # the mean rank's rows over the busiest rank's, each summed over the layers
    moves: int  # slots that have been rewritten
    failures: int  # rebalancings that were given up


class LoadWindow:
    """Running totals, and those of the latest ``length`` readings. Any thread may read them."""

    def __init__(self, shape: tuple[int, int], length: int) -> None:
        self._total = np.zeros(shape, np.int64)
        self._stride, self._readings = -(-length // _BUCKETS), 0
        self._marks = deque([self._total], maxlen=1 + -(-length // self._stride))  # the total as each bucket began
        self._lock = threading.Lock()

    def add(self, counts: NDArray[np.int64]) -> None:
        with self._lock:
            self._total, self._readings = self._total + counts, self._readings + 1
            if self._readings % self._stride == 0:
                self._marks.append(self._total)

    def read(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """All rows, and the recent ones."""
        with self._lock:
            return self._total, self._total - self._marks[0]
