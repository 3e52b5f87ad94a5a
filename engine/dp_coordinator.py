"""How the drivers of a replica's attention groups tell each other what their next step holds.

They form a tree of sockets: numbers go up it, and the table of everybody's comes down. That needs no device, so it
overlaps the step before, and no driver has more than a few neighbours however many groups there are.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

import numpy as np

_FAN_OUT = 8


@dataclass
class GroupSizes:
    """One step, in every attention group. Each list has an entry for each group."""

    rows: list[int]  # an idle group's dummy row counts
    attended: list[int]  # pairs of a row and a position of its sequence
    irregular: bool  # some group's step has a shape that no graph takes
    extra: np.ndarray  # [groups, any]: whatever else the engines must agree on, such as their drafters' passes
    draft_rows: Sequence[int] = ()  # in all the draft passes before it


def parent_of(group: int) -> int:
    """The first group has none."""
    return (group - 1) // _FAN_OUT


def children_of(group: int, groups: int) -> range:
    return range(groups)[group * _FAN_OUT + 1 : (group + 1) * _FAN_OUT + 1]


class Coordinator:
    """One driver's end. After an exchange in which no group had rows, all may sleep until one begins another."""

    def __init__(self, group: int, parent: Connection | None, children: Sequence[Connection]) -> None:
        self._group, self._parent, self._children = group, parent, children
        self._neighbours = [*children, parent] if parent else list(children)
        self.around_exchange: Callable[[], AbstractContextManager[None]] = nullcontext
        self._asleep = True
        self._watching = threading.Event()

    @property
    def due(self) -> bool:
        """Whether another driver waits for this one's next exchange, or is sure to."""
        return not self._asleep or bool(wait(self._neighbours, 0))

    def exchange(self, rows: int, *others: int) -> np.ndarray:
        """Every driver's arguments, [groups, arguments]. It returns once all have called it."""
        own = np.array([self._group, rows, *others], np.int64)
        with self.around_exchange():
            table = np.frombuffer(self._all_gather(own.tobytes()), np.int64).reshape(-1, len(own))
        self._asleep = not table[:, 1].any()
        return table[table[:, 0].argsort(), 1:]

    def _all_gather(self, own: bytes) -> bytes:
        if self._asleep:
            # Each that wakes does the same, so this reaches every driver.
            for neighbour in self._neighbours:
                neighbour.send_bytes(b"")
            for neighbour in self._neighbours:
                neighbour.recv_bytes()
        data = b"".join([own, *(child.recv_bytes() for child in self._children)])
        if self._parent:
            self._parent.send_bytes(data)
            data = self._parent.recv_bytes()
        for child in self._children:
            child.send_bytes(data)
        return data

    def alarm(self, wake: Callable[[], None]) -> Callable[[], None]:
        """A function to call before sleeping. ``wake`` is called once ``due`` is true, and at times when it is not."""

        def watch() -> None:
            while self._watching.wait():
                wait(self._neighbours)
                self._watching.clear()
                wake()

        threading.Thread(target=watch, name="coordinator", daemon=True).start()
        return self._watching.set
