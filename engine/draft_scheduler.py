"""The driver's side of speculative decoding with a drafter's model: who drafts, how much, and the passes that it takes.

A step's draft passes run just before its forward pass, and their tokens stay on the device. Until the step is read, the
scheduler holds placeholders for them.

MTP layers and EAGLE heads are fed the target's hidden states, so the runner keeps their cache up to date in every step.
A draft model needs only tokens. It does nothing while nothing is drafted, and catches up when it is wanted again.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from polystage.engine.data_parallel import dummy_step
from polystage.engine.dp_coordinator import GroupSizes
from polystage.engine.draft_controller import DraftController
from polystage.engine.graph_runner import regular
from polystage.engine.input_batch import PackedStep, runs
from polystage.engine.scheduler import ScheduledSequence, Scheduler
from polystage.engine.sequence import Sequence
from polystage.models.batch import TokenModel

Clock = Callable[[], float]  # in seconds
_UNKNOWN = 0  # stands for a draft token
_CAUGHT_UP = 2  # tokens that a draft model has yet to see after a step: the one sampled, and perhaps its last draft


class _Run(NamedTuple):
    """One sequence's rows in a draft pass."""

    sequence: Sequence
    start: int
    tokens: list[int]
    drafts: int  # that are still to be made, from this pass on


def pack_drafts(
    step: list[ScheduledSequence], packed: PackedStep, model: TokenModel, behind: Container[Sequence], budget: int
) -> None:
    """Add what the drafter needs. A draft model catches up on the sequences ``behind``, in at most ``budget`` rows."""
    assert model.drafter
    fed, found = model.feeds_drafter, []
    if fed:
        packed.next_tokens = np.zeros(len(step), np.int64)
        for number in (packed.samples == 0).nonzero()[0]:
            entry = step[number]
            packed.next_tokens[number] = entry.sequence.tokens[entry.start + len(entry.tokens)]
    # The longest drafts go first, so that each pass takes the leading results of the one before.
    for number in np.argsort(-packed.samples, kind="stable")[: (packed.samples > 1).sum()]:
        sequence, drafts = step[number].sequence, step[number].samples - 1
        known = len(sequence.tokens)
        start = known - 2 if fed else sequence.drafted or 0
        found.append(_Run(sequence, start, sequence.tokens[start + fed :], drafts))
        sequence.drafted, budget = known + drafts - 1, budget - len(found[-1].tokens)
    for sequence in (entry.sequence for entry in step if entry.sequence in behind) if behind else ():
        start = sequence.drafted or 0
        if tokens := sequence.tokens[start : start + max(0, budget)]:
            found.append(_Run(sequence, start, tokens, 0))
            sequence.drafted, budget = start + len(tokens), budget - len(tokens)
    while found:
        packed.draft_passes.append(_pack_pass(found, model.drafter.axes, fed))
        found = [
            _Run(sequence, start + len(tokens), [_UNKNOWN], drafts - 1)
            for sequence, start, tokens, drafts in found
            if drafts > 1
        ]


def _pack_pass(found: list[_Run], axes: int, fed: bool) -> PackedStep:
    columns = [(run.start, len(run.tokens), run.sequence.slot, run.drafts > 0, run.sequence.shift) for run in found]
    starts, counts, slots, samples, shifts = np.array(columns, np.int64).T.copy()
    # A draft model knows nothing of pictures, and counts their tokens like any others.
    positions = runs(starts + counts + shifts * fed, counts)[None].repeat(axes, 0)
    tokens = np.array([token for run in found for token in run.tokens], np.int64)
    return PackedStep(tokens, positions, starts, counts, slots, samples, [])


class DraftScheduler:
    """For each step: ``prepare``, schedule, ``pack`` and, once it has been committed, ``observe``."""

    def __init__(self, scheduler: Scheduler, model: TokenModel, clock: Clock) -> None:
        assert model.drafter
        self._scheduler, self._model, self._drafter, self._clock = scheduler, model, model.drafter, clock
        self._most = scheduler.limits.max_draft_tokens
        self._controller = DraftController(self._most) if scheduler.limits.adaptive_drafts and self._most else None
        scheduler.drafts_under_load = True
        self.count = self._wish = self._most  # drafts for each sequence
        self._agreed: int | None = None  # with the other attention groups
        self._sequences = 0  # in the latest step
        self._behind: set[Sequence] = set()
        self._filled: dict[int, bytes] = {}  # the key of each full block that the draft model has computed
        self._observed: float | None = None  # when the last step was, unless the engine may have been idle since
        self._accepted = [0] * self._most

    def prepare(self) -> None:
        """Choose the number of drafts for the steps that are scheduled next."""
        scheduler = self._scheduler
        if self._controller:
            self._wish = self._controller.choose(self._sequences)
        self.count = self._wish if self._agreed is None else self._agreed
        scheduler.proposer = self._propose if self.count else None
        if not scheduler.may_draft():
            self.count, scheduler.proposer = 0, None

    def pack(self, step: list[ScheduledSequence], packed: PackedStep) -> None:
        pack_drafts(step, packed, self._model, self._behind, self._scheduler.budget)
        self._behind.clear()
        self._sequences = len(step)
        if all(entry.sequence.drafted is None for entry in step):  # none has decoded, so the engine may have been idle
            self._observed = None
        lazy = not self._model.feeds_drafter and self._scheduler.limits.prefix_caching
        if lazy and packed.draft_passes:
            self._note_blocks(step, packed.draft_passes[0])
        for entry in step:
            if entry.sequence.drafted is None and entry.samples:
                entry.sequence.drafted = self._cached(entry.sequence) if lazy else 0

    def observe(self, step: list[ScheduledSequence], packed: PackedStep, count: int) -> None:
        """``count`` is what it was when the step was scheduled."""
        for sequence in (entry.sequence for entry in step) if packed.draft_passes else ():
            if sequence.drafted:  # it was given drafts that have been rejected
                sequence.drafted = min(sequence.drafted, len(sequence.tokens) - 1)
        if not self._controller:
            return
        totals = [self._scheduler.num_accepted_per_position[place] for place in range(self._most)]
        now, before = self._clock(), self._observed
        if before is not None and step and packed.samples.all() and packed.counts.max() <= 2 * (1 + self._most):
            accepted = [new - old for new, old in zip(totals[:count], self._accepted, strict=False)]
            steady = all(each.dummy or each.samples.all() for each in packed.draft_passes)
            self._controller.observe(len(step), accepted, now - before, steady)
        self._observed, self._accepted = now, totals

    def restart(self) -> None:
        """After a step has failed, perhaps before its draft passes."""
        self._filled.clear()

    def offer(self, packed: PackedStep | None) -> list[int]:
        """What the other attention groups must know of this one's step. It is always as long."""
        passes = packed.draft_passes if packed else []
        irregular = bool(passes) and not regular(passes[0], self._drafter)
        rows = [len(each.tokens) for each in passes] + [0] * (self._most - len(passes))
        return [len(packed.slots) if packed else 0, self._wish, irregular, *rows]

    def keep_step(self, packed: PackedStep) -> None:
        """Given every group's ``offer``, add a dummy pass for each that only others have.

        A step takes as long as its slowest group does, so all draft as much as the busiest one wants.
        """
        assert packed.groups
        sequences, wishes, irregular, *passes = packed.groups.extra.T
        self._agreed = int(wishes[sequences.argmax()])
        for number, rows in enumerate(each for each in passes if each.any() and self._drafter.has_experts):
            if number == len(packed.draft_passes):
                packed.draft_passes.append(dummy_step(self._drafter, self._scheduler.limits))
            sizes = GroupSizes(rows.clip(1).tolist(), [], not number and bool(irregular.any()), np.zeros(0))
            packed.draft_passes[number].groups = sizes

    def _propose(self, sequence: Sequence) -> list[int]:
        known = len(sequence.tokens)
        if sequence.drafted is None or sequence.synchronous or known + self.count > self._drafter.context:
            return []
        if known - sequence.scheduled > 1 + self.count:  # rows that a recurrent model runs again must not pile up
            return []
        if not self._model.feeds_drafter and known - sequence.drafted > _CAUGHT_UP:
            self._behind.add(sequence)
            return []
        return [_UNKNOWN] * self.count

    def _note_blocks(self, step: list[ScheduledSequence], first: PackedStep) -> None:
        """Which blocks this step's passes complete, and which they spoil."""
        size, by_slot = self._scheduler.limits.block_size, {entry.sequence.slot: entry.sequence for entry in step}
        for slot, start, count in zip(first.slots.tolist(), first.starts.tolist(), first.counts.tolist(), strict=True):
            sequence = by_slot[slot]
            for number in range(max(0, start - self._most) // size, -(-(sequence.drafted or 0) // size)):
                block = sequence.tables[0].blocks[number]
                if number < (start + count) // size:
                    self._filled[block] = sequence.key(number)
                else:
                    self._filled.pop(block, None)

    def _cached(self, sequence: Sequence) -> int:
        """The positions of its cached prefix that the draft model has computed too."""
        blocks = sequence.tables[0].blocks[: sequence.full_blocks]
        missing = (number for number, block in enumerate(blocks) if self._filled.get(block) != sequence.key(number))
        return next(missing, len(blocks)) * self._scheduler.limits.block_size
