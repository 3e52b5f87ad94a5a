"""The input batch: what the driver sends of a step, and what every rank keeps between steps so that it need not."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from polystage.engine.dp_coordinator import GroupSizes
from polystage.engine.kv_cache_manager import NO_COPIES
from polystage.engine.request import WARM_UP, EngineConfig
from polystage.engine.scheduler import ScheduledSequence
from polystage.models.phases import Span, Spans
from polystage.platforms.block_table import Ints, PersistentBlockTable, TableRows
from polystage.platforms.reference.paged_attention import AttentionMetadata


@dataclass
class SamplingGroup:
    """Rows with the same allowed tokens. Each group is sampled by itself, so no other row can change its bits."""

    rows: list[int]  # counted among the sampled ones
    spans: tuple[Span, ...]  # empty for the whole vocabulary


@dataclass
class PackedStep:
    """A step as flat host arrays. Its size does not depend on how long its sequences are."""

    tokens: Ints  # [rows]
    positions: Ints  # [axes, rows]
    starts: Ints  # [sequences]
    counts: Ints
    slots: Ints
    samples: Ints  # how many of each one's last rows a token is drawn for
    # For each group of the KV cache, the blocks that no earlier step has named: [3, blocks], as slot, column and block.
    new_blocks: list[Ints]
    embedded_rows: Ints | None = None
    embedded: Any = None  # a host tensor
    codes: Ints | None = None
    following: Ints | None = None  # as in ``Batch``
    choices: list[SamplingGroup] | None = None  # None if no row is restricted
    scored: Ints | None = None  # the rows whose logits give prompt logprobs
    # Rows of the recurrent state, as pairs of a source and a target.
    copies_before: list[tuple[int, int]] = field(default_factory=list)
    copies_after: list[tuple[int, int]] = field(default_factory=list)
    groups: GroupSizes | None = None  # with data-parallel attention
    dummy: bool = False  # its one row is no request's, and only keeps this group in step with the others
    warm_up: bool = False
    # The drafter's passes before this step. Each is like a step, whose sampled rows give the next draft tokens.
    draft_passes: list["PackedStep"] = field(default_factory=list)
    next_tokens: Ints | None = None  # for a drafter that is fed: the token after each sequence's rows, if it is known

    @cached_property
    def sampled(self) -> Ints:
        """The rows that a token is drawn for."""
        return runs(self.counts.cumsum(), self.samples)

    @property
    def wanted(self) -> Ints:
        """The rows that reach the LM head: those that are sampled, then those for prompt logprobs."""
        return self.sampled if self.scored is None else np.concatenate([self.sampled, self.scored])

    @property
    def agreed_rows(self) -> tuple[list[int], int | None]:
        """The arguments of ``ForwardRows.agreed``."""
        return self.groups.rows if self.groups else [], 0 if self.dummy else None

    @property
    def draft_rows(self) -> int:
        return sum(len(each.tokens) for each in self.draft_passes)

    def first_sampled(self, slots: Ints) -> Ints:
        """For the sequences in these slots, the place of each one's first among the sampled rows."""
        order = self.slots.argsort()
        return (self.samples.cumsum() - self.samples)[order[self.slots[order].searchsorted(slots)]]


class PersistentBatch:
    """What a rank knows of the sequence in each slot. It must be given every step, in order."""

    def __init__(self, limits: EngineConfig, device: torch.device) -> None:
        self._block_size, self._windows = limits.block_size, limits.group_windows
        width = -(-limits.max_model_len // limits.block_size)
        self._tables = [PersistentBlockTable(limits.max_num_seqs, width, device) for _ in self._windows]
        # Async scheduling: the token that each sampled last, which the host may not know yet.
        self.last_tokens = torch.zeros(limits.max_num_seqs, dtype=torch.int64, device=device)

    @property
    def nbytes(self) -> int:
        """On the device."""
        return self.last_tokens.nbytes + sum(table.device.nbytes for table in self._tables)

    def update(self, step: PackedStep) -> list[AttentionMetadata]:
        """Take in a step's new blocks. Returns its metadata for each group, which lasts until the next update."""
        for table, new in zip(self._tables, step.new_blocks, strict=True):
            if new.size:
                table.write(*new)
        return self.layouts(step)

    def layouts(self, step: PackedStep) -> list[AttentionMetadata]:
        """The same for rows whose blocks it has."""
        layouts, size = [], self._block_size
        for table, window in zip(self._tables, self._windows, strict=True):
            # Attention depends only on distances, so a sequence can seem to begin with the first block that it reads.
            firsts = np.maximum(step.starts - window + 1, 0) // size if window else None
            starts = step.starts if firsts is None else step.starts - firsts * size
            width = -(-int((starts + step.counts).max()) // size)
            layouts.append(AttentionMetadata(starts, step.counts, TableRows(table, step.slots, width, firsts)))
        return layouts


def runs(stops: Ints, lengths: Ints) -> Ints:
    """The ranges that have these ends and lengths, joined."""
    shifts = (stops - lengths.cumsum()).repeat(lengths)
    return shifts + np.arange(len(shifts))


def _ints(values: Any) -> Ints:
    return np.array(values, dtype=np.int64)


def pack(step: list[ScheduledSequence], axes: int) -> PackedStep:
    """Call it once for each step, in order: it marks blocks as sent."""
    tokens: list[int] = []
    starts, counts, slots, samples, extras = [], [], [], [], []
    for number, (sequence, _, start, inputs, sampled, _, copies) in enumerate(step):
        tokens += inputs
        starts.append(start)
        counts.append(len(inputs))
        slots.append(sequence.slot)
        samples.append(sampled)
        if not sequence.plain or copies is not NO_COPIES:
            extras.append(number)
    columns = _ints([starts, counts, slots, samples])
    positions = runs(columns[0] + columns[1], columns[1])[None].repeat(axes, 0)
    new_blocks = [_new_blocks(step, group) for group in range(len(step[0].sequence.tables))]
    packed = PackedStep(_ints(tokens), positions, columns[0], columns[1], columns[2], columns[3], new_blocks)
    packed.warm_up = step[0].sequence.request.id == WARM_UP
    if extras:
        _pack_extras(step, extras, packed)
    return packed


def _new_blocks(step: list[ScheduledSequence], group: int) -> Ints:
    owners: list[int] = []
    columns: list[int] = []
    blocks: list[int] = []
    for entry in step:
        if count := (table := entry.sequence.tables[group]).unsent:
            end, table.unsent = table.first + len(table.blocks), 0
            owners += [entry.sequence.slot] * count
            columns += range(end - count, end)
            blocks += table.blocks[-count:]
    return _ints([owners, columns, blocks])


def _pack_extras(step: list[ScheduledSequence], numbers: list[int], packed: PackedStep) -> None:
    """Add what only these sequences have: state copies, prompt logprobs, positions, embeddings, codes and phases."""
    firsts = (packed.counts.cumsum() - packed.counts).tolist()
    scored: list[int] = []
    embedded_rows: list[int] = []
    embedded, codes, following = [], [], []
    for number in numbers:
        entry, first = step[number], firsts[number]
        sequence, start, count = entry.sequence, entry.start, len(entry.tokens)
        if entry.copies.before:
            packed.copies_before.append(entry.copies.before)
        if entry.copies.after:
            packed.copies_after.append(entry.copies.after)
        scored += (first + position - start for position in entry.scored)
        if sequence.request.positions is not None:
            packed.positions[:, first : first + count] += sequence.shift
            if given := sequence.request.positions[start : start + count]:
                packed.positions[:, first : first + len(given)] = _ints(given).T
        for each in sequence.request.embeddings:
            low, high = max(start, each.start), min(start + count, each.start + len(each.values))
            if low < high:
                embedded_rows += range(first + low - start, first + high - start)
                embedded.append(each.values[low - each.start : high - each.start])
        if sequence.codes is not None:
            codes += sequence.codes[start : start + count]
            after = slice(start + 1, start + count + 1)
            following += [
                [token, *row] for token, row in zip(sequence.tokens[after], sequence.codes[after], strict=True)
            ]
            following += [[0] * (1 + len(codes[0]))] * entry.samples
    if scored:
        packed.scored = _ints(scored)
    if embedded:
        packed.embedded_rows, packed.embedded = _ints(embedded_rows), torch.cat(embedded)
    if codes:
        packed.codes, packed.following = _ints(codes), _ints(following)
    if any(entry.sequence.request.phases for entry in step):
        packed.choices = _choices(step)


def _choices(step: list[ScheduledSequence]) -> list[SamplingGroup]:
    rows: dict[Spans, list[int]] = {}
    for number, entry in enumerate(each for each in step for _ in range(each.samples)):
        spans = entry.sequence.allowed(entry.start + len(entry.tokens))
        assert spans is not None
        rows.setdefault(spans, []).append(number)
    return [SamplingGroup(numbers, spans) for spans, numbers in rows.items()]
