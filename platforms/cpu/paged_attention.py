"""Paged attention on the CPU, which reads the KV cache in place.

Within a block, a head's keys are stored channel by channel and its values position by position. Both are then
panels, and scoring and mixing are the same inner loop as a matrix product. Eight-bit codes are widened in that loop,
and their scales, which lie position by position for each block and head, multiply the scores and the weights.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import types
from torch import Tensor

from polystage.platforms.cpu.jit import by_types, kernel, launch, routine, threaded
from polystage.platforms.cpu.memory import in_huge_pages
from polystage.platforms.cpu.microkernel import HEIGHT, accumulate, clear
from polystage.platforms.cpu.simd import (
    CODES,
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
from polystage.platforms.reference.kv_quantization import E4M3_LEAST_EXPONENT, LARGEST_CODE, LEAST_SCALE
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec, PagedKVCache
from polystage.platforms.reference.quantization import E4M3_GAIN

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

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        index: _Index,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, heads, size = queries.shape
        inputs = (queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0))
        shape = (heads, self.spec.kv_heads, size, self.block_size)
        out = queries.new_empty((rows, heads * size))
        element, *optional = CODES.get(self.spec.dtype, F32), self.key_scales, self.value_scales, sinks
        tensors = (self.keys, self.values, *(0 if each is None else each for each in optional))
        scoring = (float(scale), float(softcap), self.spec.window)
        return launch(_attend, out, *inputs, element, *tensors, shape, *index, scoring)

    def gather(self, slots: Tensor) -> list[Tensor]:
        parts = super().gather(slots)
        return parts[:2] + [scales / self._gain for scales in parts[2:]]

    def scatter(self, slots: Tensor, parts: list[Tensor]) -> None:
        super().scatter(slots, parts[:2] + [scales * self._gain for scales in parts[2:]])

    @property
    def _gain(self) -> float:
        return E4M3_GAIN if self.spec.dtype == "fp8" else 1

    def _cells_of(self, slots: Tensor) -> list[tuple[Tensor, Any]]:
        views = [self.keys.permute(0, 3, 1, 2), self.values.transpose(1, 2)[..., : self.spec.head_size]]
        views += [scales.view(len(self.keys), -1, self.block_size).mT for scales in self.tensors[2:]]
        index = slots // self.block_size, slots % self.block_size
        return [(view, index) for view in views]


@kernel
def _attend(
    out: int,
    q: int,
    q_pitch: int,
    k: int,
    k_pitch: int,
    v: int,
    v_pitch: int,
    element: Any,
    keys: int,
    values: int,
    key_scales: int,  # this and the next two may be 0
    value_scales: int,
    sinks: int,
    shape: Any,
    starts: int,
    counts: int,
    tables: int,
    scores: int,
    sizes: Any,
    scoring: Any,
) -> None:
    sequences, table_size, threads, pitch = sizes
    cache = (pointer(keys, element), pointer(values, element), pointer(key_scales, F32), pointer(value_scales, F32))
    batch = (pointer(starts, I64), pointer(counts, I64), pointer(tables, I64), sequences, table_size)
    _store(threads, pointer(k, F32), k_pitch, pointer(v, F32), v_pitch, cache, shape, batch)
    scratch = (pointer(scores, F32), pitch)
    _attend_all(threads, pointer(out, F32), pointer(q, F32), q_pitch, cache, shape, batch, scratch, scoring, sinks)


@by_types
def _write(place: Any, pitch: Any, scale: Any, x: Any, size: Any) -> Any:
    """Store a head's channels ``pitch`` apart: as they are, or as the reference's codes, with their ``scale``."""

    def copy(place: Pointer, pitch: int, scale: Pointer, x: Pointer, size: int) -> None:
        for channel in range(size):
            place[channel * pitch] = x[channel]

    fp8 = place.dtype == types.uint8
    largest_code, gain = np.float32(LARGEST_CODE["fp8" if fp8 else "int8"]), E4M3_GAIN if fp8 else 1

    def quantize(place: Pointer, pitch: int, scale: Pointer, x: Pointer, size: int) -> None:
        most = np.float32(0)
        for channel in range(size):
            most = np.maximum(most, abs(x[channel]))
        step = np.maximum(most / largest_code, np.float32(LEAST_SCALE))
        scale[0] = step * gain  # ``load`` gives fp8 codes too small by that
        for channel in range(size):
            scaled = x[channel] / step
            place[channel * pitch] = _e4m3(scaled) if fp8 else np.int64(np.rint(scaled))

    return copy if place.dtype == types.float32 else quantize


@routine
def _e4m3(x: float) -> int:
    exponent = math.frexp(max(abs(x), 2.0**E4M3_LEAST_EXPONENT))[1] - 1
    return int(np.rint(math.ldexp(abs(x), 3 - exponent))) + 8 * (exponent - E4M3_LEAST_EXPONENT) + 128 * (x < 0)


@threaded
def _store(
    share: int, shares: int, k: Pointer, k_pitch: int, v: Pointer, v_pitch: int, cache: Any, shape: Any, batch: Any
) -> None:
    _, kv_heads, size, block_size = shape
    starts, counts, tables, sequences, table_size = batch
    keys, values, key_scales, value_scales = cache
    padded = -(-size // LANES) * LANES
    row = 0
    for sequence in range(sequences):
        for position in range(starts[sequence], starts[sequence] + counts[sequence]):
            block, slot = tables[sequence * table_size + position // block_size], position % block_size
            for head in range(kv_heads):
                # Threads take whole pages, since the keys of neighbouring positions share cache lines.
                page = block * kv_heads + head
                if page % shares == share:
                    key, value = k + (row * k_pitch + head * size), v + (row * v_pitch + head * size)
                    at = page * block_size + slot
                    _write(keys + (page * size * block_size + slot), block_size, key_scales + at, key, size)
                    _write(values + at * padded, 1, value_scales + at, value, size)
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
    scoring: Any,
    sinks: int,
) -> None:
    """Cut the queries that share a key head into tiles, which the threads take round-robin."""
    heads, kv_heads, size, _ = shape
    starts, counts, tables, sequences, table_size = batch
    group = heads // kv_heads
    scores = scratch[0] + share * HEIGHT * scratch[1]
    queries, outs, ends, own_sinks = stack(HEIGHT, I64), stack(HEIGHT, I64), stack(HEIGHT, I64), stack(HEIGHT, F32)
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
                    own_sinks[r] = pointer(sinks, F32)[head] if sinks else -np.inf
                _tile(outs, queries, ends, own_sinks, count, table, kv_head, cache, shape, scores, scratch[1], scoring)
        first_row += counts[sequence]


@routine
def _tile(
    outs: Pointer,
    queries: Pointer,
    ends: Pointer,
    sinks: Pointer,
    count: int,
    table: Pointer,
    kv_head: int,
    cache: Any,
    shape: Any,
    scores: Pointer,
    pitch: int,
    scoring: Any,
) -> None:
    """Up to ``HEIGHT`` queries, each of which sees the positions before its entry in ``ends``."""
    _, kv_heads, size, block_size = shape
    scale, softcap, window = scoring
    padded = -(-size // LANES) * LANES
    begin, end = max(0, ends[0] - window) if window else 0, ends[count - 1]
    low, high = begin // LANES * LANES, -(-end // LANES) * LANES
    last = (end - 1) // block_size
    keys, values = cache[0] + kv_head * size * block_size, cache[1] + kv_head * block_size * padded
    key_scales, value_scales = cache[2] + kv_head * block_size, cache[3] + kv_head * block_size
    itemsize = address_of(keys + 1) - address_of(keys)  # this and the next two are decided when compiling
    pace, quantized = itemsize * LANES, itemsize == 1
    sums, weights, totals = stack(_ALL_SUMS, F32), stack(HEIGHT, I64), stack(HEIGHT, F32)

    for at in range(low, high, LANES):
        block = at // block_size
        page = keys + (table[block] * kv_heads * size * block_size + at % block_size)
        if block < last:
            ahead = address_of(keys + table[block + 1] * kv_heads * size * block_size)
        else:
            ahead = address_of(values + table[begin // block_size] * kv_heads * block_size * padded)
        clear(sums, count)
        accumulate(sums, queries, count, 0, size, page, block_size, ahead + itemsize * size * (at % block_size), pace)
        factor = splat(scale)
        if quantized:
            factor = factor * load(key_scales + (table[block] * kv_heads * block_size + at % block_size))
        for r in range(count):
            score = load(sums + r * LANES) * factor
            if softcap:
                score = splat(softcap) - splat(2 * softcap) / (exp(score * splat(2 / softcap)) + splat(1))
            store(scores + (r * pitch + at), score)

    for r in range(count):
        weights[r] = address_of(scores + r * pitch)
        totals[r] = _softmax(
            scores + r * pitch, low, max(0, ends[r] - window) if window else 0, ends[r], high, sinks[r]
        )

    # A hidden position has weight zero and adds exactly nothing, so it does not matter where a tile starts or ends.
    for panel in range(padded // LANES):
        clear(sums + panel * _SUMS, count)
    for block in range(begin // block_size, last + 1):
        start, stop = max(begin, block * block_size), min(end, (block + 1) * block_size)
        page = values + (table[block] * kv_heads * block_size + start % block_size) * padded
        ahead = address_of(values + table[min(block + 1, last)] * kv_heads * block_size * padded)
        if quantized:
            scales = value_scales + (table[block] * kv_heads - block) * block_size
            for r in range(count):
                for at in range(start, stop):
                    scores[r * pitch + at] *= scales[at]
        for panel in range(padded // LANES):
            accumulate(sums + panel * _SUMS, weights, count, start, stop, page + panel * LANES, padded, ahead, pace)
            ahead += pace * block_size
    for r in range(count):
        for channel in range(0, size, LANES):
            mixed = load(sums + (channel * HEIGHT + r * LANES)) / splat(totals[r])
            store_some(pointer(outs[r], F32) + channel, size - channel, mixed)


@routine
def _softmax(scores: Pointer, low: int, begin: int, end: int, high: int, sink: float) -> float:
    """Turn [begin, end) into unnormalised weights and the rest of [low, high) into zeros.

    Returns the sum of those weights and the sink's.
    """
    for at in range(low, begin):
        scores[at] = -np.inf
    for at in range(end, high):
        scores[at] = -np.inf
    peaks = splat(sink)
    for at in range(low, high, LANES):
        peaks = larger(load(scores + at), peaks)
    peak, running = splat(largest(peaks)), splat(0)
    for at in range(low, high, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        running = running + weights
    return total(running) + largest(exp(splat(sink) - peak))
