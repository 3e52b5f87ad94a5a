"""Telling a step that is stuck from one that is merely large."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from statistics import fmean

from polystage.engine.input_batch import PackedStep

_MARGIN = 5
_FIRST_STEP = 10  # times the least deadline: nothing has been timed yet, and kernels may still be compiling
_CONTEXT = 2048  # a row with this much context costs about twice what one without does


def step_cost(step: PackedStep) -> float:
    """An attention group waits for the one that has most to do, and its experts take a share of every group's rows."""
    if groups := step.groups:
        slowest = max(rows + pairs / _CONTEXT for rows, pairs in zip(groups.rows, groups.attended, strict=True))
        return slowest + fmean(groups.rows)
    return float(step.counts @ (1 + (step.starts + step.counts) / _CONTEXT))


def draft_cost(step: PackedStep) -> float:
    """At the most, since a drafter's row costs less than the model's."""
    return max(step.groups.draft_rows) if step.groups else step.draft_rows


class Watchdog:
    """The engine's thread reports its steps, and another thread asks whether it is overdue.

    A step may take several times as long as the largest one so far did, in proportion if it is larger still.
    """

    def __init__(self, least: float, steps_in_flight: int) -> None:
        self._least = least
        self._costs: deque[float] = deque(maxlen=steps_in_flight)
        self._cost = 0.0  # of the largest step in flight
        self._extras: deque[float] = deque(maxlen=steps_in_flight)
        self._extra = 0.0
        self._largest: tuple[float, float] | None = None  # cost, seconds
        self._since: float | None = None
        self._started = False  # a step that starts nothing says nothing about how long one takes

    def begin(self) -> None:
        self._since, self._started = time.monotonic(), False

    def expect(self, cost: float, extra: float = 0) -> None:
        """``extra`` may be far too high. It extends this step's deadline, and must not shorten a later one's."""
        self._costs.append(cost)
        self._extras.append(extra)
        self._cost, self._extra, self._started = max(self._costs), max(self._extras), True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """This time is not the step's."""
        since, self._since, began = self._since, None, time.monotonic()
        try:
            yield
        finally:
            self._since = None if since is None else since + time.monotonic() - began

    def end(self) -> None:
        since, self._since = self._since, None
        if since is not None and self._started and (self._largest is None or self._cost >= self._largest[0]):
            self._largest = self._cost, time.monotonic() - since

    def overdue(self) -> float | None:
        """How many seconds the current step has taken, if that is too long."""
        since, largest, cost = self._since, self._largest, self._cost + self._extra
        if since is None:
            return None
        expected = largest[1] * max(1, cost / largest[0]) if largest else self._least * _FIRST_STEP / _MARGIN
        taken = time.monotonic() - since
        return taken if taken > max(self._least, _MARGIN * expected) else None
