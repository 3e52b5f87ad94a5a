"""How many tokens to draft: the number that gives most tokens a second, from measured acceptance and step times.

What is not in use is not measured, so now and then another number is tried for a few steps. The time that a trial loses
must be earned back before the next, which bounds what trials cost.
"""

import itertools
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

_TRIAL_SHARE = 0.02  # of the time
_TRIAL_STEPS = 4  # that are timed. The first after a change does not count, since it may overlap the one before
_LONGEST_TRIAL = 16  # steps, timed or not
_REST = 32  # steps between trials, at the least
_MARGIN = 1.03  # drafts must win by so much
_MEMORY = 0.98  # the weight that past acceptance keeps after a step


@dataclass
class _Timings:
    """Of batches of about one size: for each number of drafts, the latest steps' seconds for a sequence."""

    seconds: dict[int, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=5)))
    medians: dict[int, float] = field(default_factory=dict)
    tried: bool = False

    @property
    def comparable(self) -> bool:
        return 0 in self.medians and len(self.medians) > 1

    def add(self, drafts: int, seconds: float) -> None:
        self.seconds[drafts].append(seconds)
        if len(self.seconds[drafts]) >= _TRIAL_STEPS - 1:
            self.medians[drafts] = statistics.median(self.seconds[drafts])

    def estimate(self, drafts: int) -> float:
        """A number that has not been timed lies on a line through those that have."""
        if drafts in self.medians:
            return self.medians[drafts]
        timed = sorted(self.medians)
        if drafts < timed[-1]:
            return float(np.interp(drafts, timed, [self.medians[each] for each in timed]))
        last = self.medians[timed[-1]]
        return last + (drafts - timed[-1]) * max(0, last - self.medians[0]) / timed[-1]


def _size_class(sequences: int) -> int:
    return round(2 * math.log2(max(1, sequences)))


class DraftController:
    """It begins with the ``most`` drafts."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._timings: dict[int, _Timings] = defaultdict(_Timings)
        # For each place in a draft: the sequences that came so far, and those whose token there was accepted.
        self._reached, self._accepted, self._age = np.zeros(most), np.zeros(most), 0
        self._latest = -1  # the drafts of the last step that was observed
        self._pace = 0.0  # seconds a token, before the trial
        self._debt, self._rested, self._turns = 0.0, 0, itertools.count()
        self._trial = self._trial_size = self._trial_steps = self._trial_timed = 0

    def choose(self, sequences: int) -> int:
        """For the next step of a batch of this size."""
        size = _size_class(sequences)
        # A trial that began as a batch drained would cost far more in the next burst, and say nothing of its own size.
        if self._trial_steps and self._trial_timed < _TRIAL_STEPS and abs(size - self._trial_size) <= 1:
            self._trial_steps -= 1
            return self._trial
        self._trial_steps = 0
        speeds, timings = self._speeds(size), self._timings[size]
        best = speeds.index(max(speeds))
        first = not timings.tried and best in timings.medians and self._rested >= _TRIAL_STEPS
        if not first and (self._debt > 0 or self._rested < _REST):
            return best
        if best:
            others = [each for each in (0, best + 1, best - 1) if each <= self._most]
            self._trial = others[next(self._turns) % len(others)] if timings.comparable else 0
        else:
            self._trial = speeds.index(max(speeds[1:]), 1)
        self._trial_steps, self._trial_timed, self._rested, timings.tried = _LONGEST_TRIAL, 0, 0, True
        self._trial_size = size
        return self._trial

    def observe(self, sequences: int, accepted: Sequence[int], seconds: float, steady: bool = True) -> None:
        """A step in which every sequence decoded. ``accepted`` counts tokens for each place in the drafts.

        It is not ``steady`` if the drafter had to catch up.
        """
        drafts, tokens = len(accepted), sequences + sum(accepted)
        if self._trial_steps and drafts == self._trial:
            self._debt = max(0, self._debt + seconds - tokens * self._pace)
            self._trial_timed += steady
        else:
            self._debt, self._rested = max(0, self._debt - _TRIAL_SHARE * seconds), self._rested + 1
            if steady:
                self._pace += (seconds / tokens - self._pace) / min(self._rested, _TRIAL_STEPS)
        self._age += 1
        if steady and drafts == self._latest:
            self._timings[_size_class(sequences)].add(drafts, seconds / sequences)
        self._latest = drafts if steady else -1
        if steady and drafts:
            kept, self._age = _MEMORY**self._age, 0
            self._reached *= kept
            self._accepted *= kept
            self._reached[:drafts] += [sequences, *accepted[:-1]]
            self._accepted[:drafts] += accepted

    def _speeds(self, size: int) -> list[float]:
        """For each number of drafts, in any one unit. The nearest size that has been timed stands in for another."""
        known = [each for each, timings in self._timings.items() if timings.comparable]
        if not known:
            return [float(drafts) for drafts in range(self._most + 1)]
        timings = self._timings[min(known, key=lambda each: abs(each - size))]
        speeds, tokens, chance = [_MARGIN / timings.medians[0]], 1.0, 1.0
        for drafts, rate in enumerate(self._rates(), 1):
            chance *= rate
            tokens += chance
            speeds.append(tokens / timings.estimate(drafts))
        return speeds

    def _rates(self) -> list[float]:
        """Each place's acceptance, if those before it were accepted. One that is seldom reached is like the last."""
        reached, accepted = self._reached.tolist(), self._accepted.tolist()
        rates = [accepted[0] / reached[0]]
        for count, right in zip(reached[1:], accepted[1:], strict=True):
            rates.append((right + rates[-1]) / (count + 1))
        return rates
