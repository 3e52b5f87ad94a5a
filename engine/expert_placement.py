"""Choosing the expert in each of a layer's slots, so that the busiest rank has as few rows as it can.

A layer takes as long as its busiest rank. An expert's copies share its rows evenly. All arithmetic is in whole numbers,
so every rank reaches the same placement by itself.
"""

from typing import Any

import numpy as np

from polystage.platforms.block_table import Ints
from polystage.platforms.eplb_config import MOST_MOVES

_LEAST_GAIN = 3  # percent of the busiest rank's rows
_EVEN = 1  # percent, within which two loads count as equal
_SCALE = 1 << 10  # parts of a row
_Changes = dict[Any, Any]  # the new expert for each of some slots


def rank_loads(load: Ints, placement: Ints, firsts: Ints) -> Ints:
    """Each rank's load, in parts of a row. ``load`` is each expert's, and ``firsts`` has each rank's first slot."""
    per_copy = load * _SCALE // np.bincount(placement, minlength=len(load))
    return np.add.reduceat(per_copy[placement], firsts)


def rebalance(load: Ints, placement: Ints, firsts: Ints) -> Ints | None:
    """A better placement that is near this one, or None if none is worth its moves. No rank gets an expert twice."""
    searches = [_Search(load, placement, firsts) for _ in range(2 if len(placement) > len(load) else 1)]
    before = searches[0].peak
    for search in searches[1:]:
        search.replicate()
    for search in searches:
        search.improve()
    best = min(searches, key=lambda each: (each.peak, each.moved.sum()))
    return best.placement if 100 * (before - best.peak) > _LEAST_GAIN * before else None


class _Search:
    def __init__(self, load: Ints, placement: Ints, firsts: Ints) -> None:
        self._load, self._start, self._firsts = load, placement, firsts
        self._owners = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(placement)))
        self._set(placement)

    @property
    def peak(self) -> int:
        return int(self._totals.max())

    def replicate(self) -> None:
        """Take copies from experts that need them less, and give them to those with most rows for each copy."""
        load, stuck = self._load * _SCALE, np.zeros(len(self._load), bool)
        while True:
            needs = np.where(stuck | (self._copies == len(self._firsts)), 0, self._per_copy)
            hot, copies = needs.argmax(), self._copies[self.placement]
            left = load[self.placement] // np.maximum(copies - 1, 1)  # for each of its other copies, if a slot went
            spare = (copies > 1) & (100 * left < (100 - _LEAST_GAIN) * needs[hot])
            if not spare.any():
                return
            slots = np.flatnonzero(spare & self._writable & ~self._holds[self._owners, hot])
            if not len(slots):
                stuck[hot] = True
                continue
            rest = self._totals[self._owners[slots]] - self._per_copy[self.placement[slots]]
            self._change({slots[np.lexsort((rest, left[slots]))[0]]: hot})

    def improve(self) -> None:
        """Relieve the busiest rank while that is possible, by one exchange of experts or one changed copy at a time."""
        best, least = self.placement, self.peak
        while 100 * self.peak * len(self._firsts) > (100 + _EVEN) * int(self._totals.sum()):
            if not (changes := self._best_swap() or self._best_copy()):
                break
            self._change(changes)
            if self.peak < least:
                best, least = self.placement, self.peak
        self._set(best)  # the last swaps may have relieved only some of several equally busy ranks

    def _best_swap(self) -> _Changes:
        busiest, experts, owners = self._totals.argmax(), self.placement, self._owners
        ours = np.flatnonzero(self._writable & (owners == busiest))
        theirs = np.flatnonzero(self._writable & ~self._holds[busiest, experts])
        shed = self._per_copy[experts[ours], None] - self._per_copy[experts[theirs]]
        # By how much the busier of the two ranks would be below the peak.
        gains = np.minimum(shed, self.peak - self._totals[owners[theirs]] - shed)
        gains[self._holds[owners[theirs], experts[ours, None]]] = 0
        if gains.max(initial=0) <= 0:
            return {}
        one, other = divmod(int(gains.argmax()), len(theirs))
        return {ours[one]: experts[theirs[other]], theirs[other]: experts[ours[one]]}

    def _best_copy(self) -> _Changes:
        """A redundant slot elsewhere takes one of the busiest rank's experts, or one of its own takes another."""
        busiest, load, copies = self._totals.argmax(), self._load * _SCALE, self._copies
        spare = np.flatnonzero(self._writable & (copies[self.placement] > 1))
        slots, takers = np.nonzero(
            ~self._holds[self._owners[spare]] & (self._holds[busiest] | (self._owners[spare, None] == busiest))
        )
        slots = spare[slots]
        givers = self.placement[slots]
        fewer, more = load[givers] // (copies[givers] - 1), load[takers] // (copies[takers] + 1)
        totals = self._totals[:, None] + self._holds[:, givers] * (fewer - self._per_copy[givers])
        totals += self._holds[:, takers] * (more - self._per_copy[takers])
        totals[self._owners[slots], np.arange(len(slots))] += more - fewer
        peaks = totals.max(0)
        if (100 + _EVEN) * peaks.min(initial=self.peak) >= 100 * self.peak:
            return {}
        return {slots[peaks.argmin()]: takers[peaks.argmin()]}

    def _change(self, changes: _Changes) -> None:
        placement = self.placement.copy()
        placement[list(changes)] = list(changes.values())
        self._set(placement)

    def _set(self, placement: Ints) -> None:
        self.placement, self.moved = placement, placement != self._start
        self._copies = np.bincount(placement, minlength=len(self._load))
        self._per_copy = self._load * _SCALE // self._copies
        self._totals = np.add.reduceat(self._per_copy[placement], self._firsts)
        self._holds = np.zeros((len(self._firsts), len(self._load)), bool)
        self._holds[self._owners, placement] = True
        moves = np.bincount(self._owners[self.moved], minlength=len(self._firsts))
        self._writable = self.moved | (moves < MOST_MOVES)[self._owners]
