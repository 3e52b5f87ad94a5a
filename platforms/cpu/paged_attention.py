"""Paged attention on the CPU, which reads the KV cache in place.

Within a block, a head's keys are stored channel by channel and its values position by position. Both are then
panels, and scoring and mixing are the same inner loop as a matrix product.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.platforms.cpu.jit import kernel, launch, routine, threaded
from polystage.platforms.cpu.memory import in_huge_pages
from polystage.platforms.cpu.microkernel import HEIGHT, accumulate, clear
from polystage.platforms.cpu.simd import (
    F32,
    I64,
    LANES,
    Pointer,
    address_of,
    exp,
    larger,
    largest,
    load,
    pointer,
    splat,
    stack,
    store,
    store_some,
    total,
)
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec, PagedKVCache

_SUMS = HEIGHT * LANES
_LARGEST_HEAD = 1024
_ALL_SUMS = HEIGHT * _LARGEST_HEAD


class _Index(NamedTuple):
    starts: Tensor
    counts: Tensor
    tables: Tensor
    scores: Tensor  # [threads, HEIGHT, longest context]: each thread's scratch
    sizes: tuple[int, int, int, int]  # sequences, blocks in a table, threads, a row of scratch


class PanelKVCache(PagedKVCache):
    """The block size must be a multiple of ``LANES``. Memory is touched only as blocks are first written."""

    def __init__(
        self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        assert block_size % LANES == 0 and spec.head_size <= _LARGEST_HEAD
        super().__init__(spec, blocks, block_size, dtype, device)
        in_huge_pages(self.keys)
        in_huge_pages(self.values)

    def _shapes(self, blocks: int) -> list[tuple[int, ...]]:
        heads, size = self.spec.kv_heads, self.spec.head_size
        return [(blocks, heads, size, self.block_size), (blocks, heads, self.block_size, -(-size // LANES) * LANES)]

    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> _Index:
        starts, counts, tables = (torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in layout)
        # One more vector than is needed, or rows whose length is a power of two would share a set of the cache.
        threads, pitch = torch.get_num_threads(), tables.shape[1] * block_size + LANES
        scores = torch.empty(threads, HEIGHT, pitch, device=device)
        return _Index(starts, counts, tables, scores, (len(tables), tables.shape[1], threads, pitch))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, index: _Index, scale: float, window: int) -> Tensor:
        rows, heads, size = queries.shape
        inputs = (queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0))
        shape = (heads, self.spec.kv_heads, size, self.block_size)
        out = queries.new_empty((rows, heads * size))
        return launch(_attend, out, *inputs, self.keys, self.values, shape, *index, float(scale), window)


@kernel
def _attend(
    out: int,
    q: int,
    q_pitch: int,
    k: int,
    k_pitch: int,
    v: int,
    v_pitch: int,
    keys: int,
    values: int,
    shape: Any,
    starts: int,
    counts: int,
    tables: int,
    scores: int,
    sizes: Any,
    scale: float,
    window: int,
) -> None:
    sequences, table_size, threads, pitch = sizes
    cache = (pointer(keys, F32), pointer(values, F32))
    batch = (pointer(starts, I64), pointer(counts, I64), pointer(tables, I64), sequences, table_size)
    _store(threads, pointer(k, F32), k_pitch, pointer(v, F32), v_pitch, cache, shape, batch)
    scratch = (pointer(scores, F32), pitch)
    _attend_all(threads, pointer(out, F32), pointer(q, F32), q_pitch, cache, shape, batch, scratch, scale, window)


@threaded
def _store(
    share: int, shares: int, k: Pointer, k_pitch: int, v: Pointer, v_pitch: int, cache: Any, shape: Any, batch: Any
) -> None:
    _, kv_heads, size, block_size = shape
    starts, counts, tables, sequences, table_size = batch
    padded = -(-size // LANES) * LANES
    row = 0
    for sequence in range(sequences):
        for position in range(starts[sequence], starts[sequence] + counts[sequence]):
            block, slot = tables[sequence * table_size + position // block_size], position % block_size
            for head in range(kv_heads):
                # Threads take whole pages, since the keys of neighbouring positions share cache lines.
                page = block * kv_heads + head
                if page % shares == share:
                    for channel in range(size):
                        cache[0][(page * size + channel) * block_size + slot] = k[row * k_pitch + head * size + channel]
                    for channel in range(size):
                        cache[1][(page * block_size + slot) * padded + channel] = v[
                            row * v_pitch + head * size + channel
                        ]
            row += 1


@threaded
def _attend_all(
    share: int,
    shares: int,
    out: Pointer,
    q: Pointer,
    q_pitch: int,
    cache: Any,
    shape: Any,
    batch: Any,
    scratch: Any,
    scale: float,
    window: int,
) -> None:
    """Cut the queries that share a key head into tiles, which the threads take round-robin."""
    heads, kv_heads, size, _ = shape
    starts, counts, tables, sequences, table_size = batch
    group = heads // kv_heads
    scores = scratch[0] + share * HEIGHT * scratch[1]
    queries, outs, ends = stack(HEIGHT, I64), stack(HEIGHT, I64), stack(HEIGHT, I64)
    first_row = turn = 0
    for sequence in range(sequences):
        table = tables + sequence * table_size
        for kv_head in range(kv_heads):
            for first in range(0, counts[sequence] * group, HEIGHT):
                turn += 1
                if turn % shares != share:
                    continue
                count = min(HEIGHT, counts[sequence] * group - first)
                for r in range(count):
                    row, head = (first + r) // group, kv_head * group + (first + r) % group
                    queries[r] = address_of(q + ((first_row + row) * q_pitch + head * size))
                    outs[r] = address_of(out + ((first_row + row) * heads + head) * size)
                    ends[r] = starts[sequence] + row + 1
                _tile(outs, queries, ends, count, table, kv_head, cache, shape, scores, scratch[1], scale, window)
        first_row += counts[sequence]


@routine
def _tile(
    outs: Pointer,
    queries: Pointer,
    ends: Pointer,
    count: int,
    table: Pointer,
    kv_head: int,
    cache: Any,
    shape: Any,
    scores: Pointer,
    pitch: int,
    scale: float,
    window: int,
) -> None:
    """Up to ``HEIGHT`` queries, each of which sees the positions before its entry in ``ends``."""
    _, kv_heads, size, block_size = shape
    padded = -(-size // LANES) * LANES
    begin, end = max(0, ends[0] - window) if window else 0, ends[count - 1]
    low, high = begin // LANES * LANES, -(-end // LANES) * LANES
    last = (end - 1) // block_size
    keys, values = cache[0] + kv_head * size * block_size, cache[1] + kv_head * block_size * padded
    sums, weights, totals = stack(_ALL_SUMS, F32), stack(HEIGHT, I64), stack(HEIGHT, F32)

    for at in range(low, high, LANES):
        block = at // block_size
        page = keys + (table[block] * kv_heads * size * block_size + at % block_size)
        if block < last:
            ahead = address_of(keys + table[block + 1] * kv_heads * size * block_size)
        else:
            ahead = address_of(values + table[begin // block_size] * kv_heads * block_size * padded)
        clear(sums, count)
        accumulate(sums, queries, count, 0, size, page, block_size, ahead + 4 * size * (at % block_size), 4 * LANES)
        for r in range(count):
            store(scores + (r * pitch + at), load(sums + r * LANES) * splat(scale))

    for r in range(count):
        weights[r] = address_of(scores + r * pitch)
        totals[r] = _softmax(scores + r * pitch, low, max(0, ends[r] - window) if window else 0, ends[r], high)

    # A hidden position has weight zero and adds exactly nothing, so it does not matter where a tile starts or ends.
    for panel in range(padded // LANES):
        clear(sums + panel * _SUMS, count)
    for block in range(begin // block_size, last + 1):
        start, stop = max(begin, block * block_size), min(end, (block + 1) * block_size)
        page = values + (table[block] * kv_heads * block_size + start % block_size) * padded
        ahead = address_of(values + table[min(block + 1, last)] * kv_heads * block_size * padded)
        for panel in range(padded // LANES):
            accumulate(
                sums + panel * _SUMS, weights, count, start, stop, page + panel * LANES, padded, ahead, 4 * LANES
            )
            ahead += 4 * LANES * block_size
    for r in range(count):
        for channel in range(0, size, LANES):
            mixed = load(sums + (channel * HEIGHT + r * LANES)) / splat(totals[r])
            store_some(pointer(outs[r], F32) + channel, size - channel, mixed)


@routine
def _softmax(scores: Pointer, low: int, begin: int, end: int, high: int) -> float:
    """Turn [begin, end) into unnormalised weights and the rest of [low, high) into zeros. Returns their sum."""
    for at in range(low, begin):
        scores[at] = -np.inf
    for at in range(end, high):
        scores[at] = -np.inf
    peaks = splat(-np.inf)
    for at in range(low, high, LANES):
        peaks = larger(load(scores + at), peaks)
    peak, running = splat(largest(peaks)), splat(0)
    for at in range(low, high, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        running = running + weights
    return total(running)
