"""The input batch of a scheduled step, as flat host arrays: all that a rank needs in order to run it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from polystage.engine.kv_cache_manager import first_block
from polystage.engine.request import EngineConfig
from polystage.engine.scheduler import ScheduledSequence
from polystage.models.phases import Span, Spans
from polystage.platforms.reference.paged_attention import AttentionMetadata

Ints = NDArray[np.int64]


@dataclass
class SamplingGroup:
    """Rows with the same allowed tokens. Each group is sampled by itself, so no other row can change its bits."""

    rows: list[int]  # counted among the sampled ones
    spans: tuple[Span, ...]  # empty for the whole vocabulary


@dataclass
class WindowTables:
    """The blocks that a step reads in the layers of one sliding window."""

    starts: Ints  # [sequences], counted from the start of each one's table
    tables: Ints


@dataclass
class PackedStep:
    tokens: Ints  # [rows]
    positions: Ints  # [axes, rows]
    starts: Ints  # [sequences]
    counts: Ints
    slots: Ints
    tables: Ints  # [sequences, most blocks]
    sampled: Ints  # the rows that a token is drawn for
    embedded_rows: Ints | None = None
    embedded: Any = None  # a host tensor
    codes: Ints | None = None
    following: Ints | None = None  # as in ``Batch``
    choices: list[SamplingGroup] | None = None  # None if no row is restricted
    scored: Ints | None = None  # the rows whose logits give prompt logprobs
    windows: list[WindowTables] = field(default_factory=list)  # for each of ``EngineConfig.windows``
    # Rows of the recurrent state, as pairs of a source and a target.
    copies_before: list[tuple[int, int]] = field(default_factory=list)
    copies_after: list[tuple[int, int]] = field(default_factory=list)

    @property
    def layouts(self) -> list[AttentionMetadata]:
        """For each group of the KV cache."""
        windows = (AttentionMetadata(each.starts, self.counts, each.tables) for each in self.windows)
        return [AttentionMetadata(self.starts, self.counts, self.tables), *windows]

    @property
    def wanted(self) -> Ints:
        """The rows that reach the LM head: those that are sampled, then those for prompt logprobs."""
        return self.sampled if self.scored is None else np.concatenate([self.sampled, self.scored])


def _ints(values: Any) -> Ints:
    return np.array(values, dtype=np.int64)


def pack(step: list[ScheduledSequence], axes: int, limits: EngineConfig) -> PackedStep:
    starts, counts = _ints([entry.start for entry in step]), _ints([len(entry.tokens) for entry in step])
    firsts = counts.cumsum() - counts
    places = np.arange(counts.sum()) + np.repeat(starts - firsts, counts)
    packed = PackedStep(
        tokens=_ints([token for entry in step for token in entry.tokens]),
        positions=np.tile(places, (axes, 1)),
        starts=starts,
        counts=counts,
        slots=_ints([entry.sequence.slot for entry in step]),
        tables=_padded([entry.sequence.tables[0].blocks for entry in step]),
        sampled=_ints([]),
        windows=[_window(step, group, each.window, limits.block_size) for group, each in enumerate(limits.windows, 1)],
        copies_before=[entry.copies.before for entry in step if entry.copies.before],
        copies_after=[entry.copies.after for entry in step if entry.copies.after],
    )
    sampled: list[int] = []
    scored: list[int] = []
    embedded_rows: list[int] = []
    embedded, codes, following, restricted = [], [], [], False
    for entry, first in zip(step, firsts.tolist(), strict=True):
        sequence, start, count = entry.sequence, entry.start, len(entry.tokens)
        sampled += range(first + count - entry.samples, first + count)
        scored += (first + position - start for position in entry.scored)
        if sequence.request.phases:
            restricted = True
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
    packed.sampled, packed.scored = _ints(sampled), _ints(scored) if scored else None
    if embedded:
        packed.embedded_rows, packed.embedded = _ints(embedded_rows), torch.cat(embedded)
    if codes:
        packed.codes, packed.following = _ints(codes), _ints(following)
    if restricted:
        packed.choices = _choices(step)
    return packed


def _padded(tables: list[list[int]]) -> Ints:
    padded = np.zeros((len(tables), max(map(len, tables))), np.int64)
    for row, blocks in zip(padded, tables, strict=True):
        row[: len(blocks)] = blocks
    return padded


def _window(step: list[ScheduledSequence], group: int, window: int, block_size: int) -> WindowTables:
    """Attention depends only on distances, so a sequence can pass as one that begins with the first block it reads."""
    starts, tables = [], []
    for entry in step:
        table, first = entry.sequence.tables[group], first_block(window, entry.start, block_size)
        end = -(-(entry.start + len(entry.tokens)) // block_size)
        starts.append(entry.start - first * block_size)
        tables.append(table.blocks[first - table.first : end - table.first])
    return WindowTables(_ints(starts), _padded(tables))


def _choices(step: list[ScheduledSequence]) -> list[SamplingGroup]:
    rows: dict[Spans, list[int]] = {}
    for number, entry in enumerate(each for each in step for _ in range(each.samples)):
        spans = entry.sequence.allowed(entry.start + len(entry.tokens))
        assert spans is not None
        rows.setdefault(spans, []).append(number)
    return [SamplingGroup(numbers, spans) for spans, numbers in rows.items()]
