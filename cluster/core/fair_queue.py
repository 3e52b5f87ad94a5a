"""Sharing something scarce between requests, so that a small one waits for no large one and a large one still ends.

As in fair queueing, requests are served by virtual finish time: the clock when they came, plus what they cost. The
clock moves on as work is done, so a request that has waited goes before any that comes later, however small.
"""

import asyncio
import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from polystage.cluster.core.request_context import current_priority

_Made = TypeVar("_Made")
# The clock runs so many times slower than an equal share of the work. At full speed it would pass the finish times of
# the last third of a burst, and a small request would wait for all of those.
_SLOWER = 4
_RESERVE_SHARE = 4  # a request may have so small a part of what is left of a window's reserve


@dataclass(eq=False)
class Ticket:
    """One request's claim. Its ``cost`` is all of its work, in any unit that others' costs are in too."""

    cost: float
    priority: int
    finish: float
    started: bool = False


class VirtualClock:
    def __init__(self) -> None:
        self._now, self._requests = 0.0, 0

    def enter(self, cost: float) -> Ticket:
        self._requests += 1
        return Ticket(cost, current_priority(), self._now + cost)

    def leave(self, ticket: Ticket) -> None:
        """Its work is done, or given up."""
        self._now += ticket.started * ticket.cost / (_SLOWER * self._requests)
        self._requests -= 1


@dataclass(eq=False)
class Place:
    """In a window, or in the queue for it."""

    ticket: Ticket
    weight: int
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Window:
    """Admits by priority and finish time while the weights fit. Something heavier than the whole goes in alone.

    The ``reserve`` beyond its capacity is for requests that cost much less than is left of it. So however many of one
    size come, there is room for a smaller one.
    """

    def __init__(self, capacity: int, reserve: int = 0) -> None:
        self._capacity, self._reserve = capacity, reserve
        self._free = capacity
        self._queue: list[Place] = []

    def join(self, ticket: Ticket, weight: int = 1) -> Place:
        place = Place(ticket, min(weight, self._capacity))
        bisect.insort(self._queue, place, key=attrgetter("ticket.priority", "ticket.finish"))
        self._admit()
        return place

    def leave(self, place: Place) -> None:
        if place.admitted.is_set():
            self._free += place.weight
        else:
            self._queue.remove(place)
        self._admit()

    def _admit(self) -> None:
        while self._queue and self._fits(self._queue[0]):
            place = self._queue.pop(0)
            self._free -= place.weight
            place.ticket.started = True
            place.admitted.set()

    def _fits(self, place: Place) -> bool:
        small = max(place.weight, _RESERVE_SHARE * place.ticket.cost) <= self._free + self._reserve
        return small or place.weight <= self._free


class FairPool:
    """Threads, for each of which requests contend anew whenever it ends a call."""

    def __init__(self, threads: int) -> None:
        self._threads, self._window, self._clock = ThreadPoolExecutor(threads), Window(threads), VirtualClock()

    async def run(self, cost: float, call: Callable[[], _Made]) -> _Made:
        with self.running(cost, [call]) as (task,):
            return await task

    @contextlib.contextmanager
    def running(self, cost: float, calls: Iterable[Callable[[], _Made]]) -> Iterator[list["asyncio.Task[_Made]"]]:
        """One request's calls, which have this ``cost`` in all. Those that have not begun end with the block."""
        ticket = self._clock.enter(cost)
        tasks = [asyncio.create_task(self._call(ticket, call)) for call in calls]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()  # which also keeps an error that was not awaited out of the log
            self._clock.leave(ticket)

    async def _call(self, ticket: Ticket, call: Callable[[], _Made]) -> _Made:
        place = self._window.join(ticket)
        try:
            await place.admitted.wait()
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        finally:
            self._window.leave(place)
