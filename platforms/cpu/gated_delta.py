"""The gated delta rule, one row after another, so that where a sequence is cut changes no bit.

A head's memory is stored in panels of ``LANES`` values, key channel by key channel. Panels do not interact, so each
stays in the first-level cache while all of a sequence's rows pass over it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.platforms.cpu.jit import kernel, launch, routine, threaded
from polystage.platforms.cpu.simd import (
    F32,
    I64,
    LANES,
    Pointer,
    Vector,
    exp,
    fma,
    load,
    load_some,
    pointer,
    splat,
    store,
    store_some,
    total,
)
from polystage.platforms.reference.gated_delta import UNIT_EPS, DeltaRule, DeltaShape, DeltaWeights
from polystage.platforms.reference.paged_attention import AttentionMetadata


class _Index(NamedTuple):
    starts: Tensor
    counts: Tensor
    slots: Tensor
    sequences: int


class PanelDeltaRule(DeltaRule):
    def __init__(self, shape: DeltaShape, weights: DeltaWeights) -> None:
        super().__init__(shape, weights)
        self._sizes = shape.key_heads, shape.value_heads, shape.key_size, shape.value_size, shape.taps, shape.channels
        self._weights = (*(each.data_ptr() for each in weights[:4]), float(weights.eps))

    @property
    def memory_shape(self) -> tuple[int, ...]:
        return self.shape.value_heads, -(-self.shape.value_size // LANES), self.shape.key_size, LANES

    def split_memories(self, memories: Tensor) -> list[Tensor]:
        return [memories.transpose(2, 3).flatten(3)[..., : self.shape.value_size]]

    def join_memories(self, parts: list[Tensor]) -> Tensor:
        return F.pad(parts[0], (0, -self.shape.value_size % LANES)).unflatten(3, (-1, LANES)).transpose(2, 3)

    def index(self, layout: AttentionMetadata, slots: Tensor) -> _Index:
        starts, counts = (torch.from_numpy(np.ascontiguousarray(array)).to(slots.device) for array in layout[:2])
        return _Index(starts, counts, slots, len(counts))

    def __call__(self, x: Tensor, controls: Tensor, tails: Tensor, memories: Tensor, index: _Index) -> Tensor:
        _, heads, _, size, _, channels = self._sizes
        rows, threads = x.shape[0], torch.get_num_threads()
        out, scratch = x.new_empty((rows, heads * size)), (x.new_empty((rows, channels)), x.new_empty(rows * heads * 3))
        return launch(
            _advance, out, x, controls, *scratch, tails, memories, *index, self._weights, self._sizes, threads
        )


@kernel
def _advance(
    out: int,
    x: int,
    controls: int,
    mixed: int,
    factors: int,
    tails: int,
    memories: int,
    starts: int,
    counts: int,
    slots: int,
    sequences: int,
    weights: Any,
    sizes: Any,
    threads: int,
) -> None:
    batch = (pointer(starts, I64), pointer(counts, I64), pointer(slots, I64), sequences)
    _convolve(
        threads, pointer(mixed, F32), pointer(x, F32), pointer(tails, F32), pointer(weights[0], F32), sizes, batch
    )
    rows = (pointer(out, F32), pointer(x, F32), pointer(controls, F32), pointer(mixed, F32), pointer(factors, F32))
    _recur(threads, rows, pointer(memories, F32), weights, sizes, batch)


@routine
def _silu(x: Vector) -> Vector:
    return x / (splat(1) + exp(splat(0) - x))


@routine
def _dot(a: Pointer, b: Pointer, size: int) -> float:
    sums = splat(0)
    for at in range(0, size, LANES):
        sums = fma(load_some(a + at, size - at, 0), load_some(b + at, size - at, 0), sums)
    return total(sums)


@threaded
def _convolve(
    share: int, shares: int, mixed: Pointer, x: Pointer, tails: Pointer, filters: Pointer, sizes: Any, batch: Any
) -> None:
    """Threads take one sequence's query, key or value head at a time. Queries and keys come out normalised."""
    key_heads, value_heads, key_size, value_size, taps, channels = sizes
    starts, counts, slots, sequences = batch
    pitch, kept = channels + value_heads * value_size, taps - 1
    first = turn = 0
    for sequence in range(sequences):
        count, column = counts[sequence], 0
        for head in range(2 * key_heads + value_heads):
            size = key_size if head < 2 * key_heads else value_size
            inputs, tail = x + (first * pitch + column), tails + (slots[sequence] * kept * channels + column)
            outputs, mine = mixed + (first * channels + column), filters + column
            column += size
            turn += 1
            if turn % shares != share:
                continue
            for place in range(kept if starts[sequence] == 0 else 0):
                for at in range(size):
                    tail[place * channels + at] = 0
            for row in range(count):
                y = outputs + row * channels
                for at in range(0, size, LANES):
                    sums = splat(0)
                    for tap in range(taps):
                        source = (
                            inputs + (row + tap - kept) * pitch if row + tap >= kept else tail + (row + tap) * channels
                        )
                        weight = load_some(mine + (tap * channels + at), size - at, 0)
                        sums = fma(load_some(source + at, size - at, 0), weight, sums)
                    store_some(y + at, size - at, _silu(sums))
                if head < 2 * key_heads:
                    factor = np.float32(
                        1 / math.sqrt((_dot(y, y, size) + UNIT_EPS) * (size if head < key_heads else 1))
                    )
                    for at in range(size):
                        y[at] *= factor
            for place in range(kept):
                old = count + place
                source = inputs + (old - kept) * pitch if old >= kept else tail + old * channels
                for at in range(size):
                    tail[place * channels + at] = source[at]
        first += count


@threaded
def _recur(share: int, shares: int, rows: Any, memories: Pointer, weights: Any, sizes: Any, batch: Any) -> None:
    """Threads take one sequence's value head at a time."""
    key_heads, heads, key_size, size, _, channels = sizes
    out, x, controls, mixed, factors = rows
    starts, counts, slots, sequences = batch
    log_rates, step_biases, norm = pointer(weights[1], F32), pointer(weights[2], F32), pointer(weights[3], F32)
    width, area = heads * size, -(-size // LANES) * LANES * key_size
    first = 0
    for sequence in range(sequences):
        count = counts[sequence]
        for head in range(heads):
            if (sequence * heads + head) % shares != share:
                continue
            memory, mine = (
                memories + (slots[sequence] * heads + head) * area,
                factors + 3 * (first * heads + head * count),
            )
            for at in range(area if starts[sequence] == 0 else 0):
                memory[at] = 0
            q = mixed + (first * channels + head // (heads // key_heads) * key_size)
            k, v = q + key_heads * key_size, mixed + ((first + 1) * channels - width + head * size)
            y = out + (first * width + head * size)
            for row in range(count):
                control = controls + (2 * heads * (first + row) + head)
                step = np.float64(control[heads] + step_biases[head])
                softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
                mine[3 * row] = math.exp(-math.exp(log_rates[head]) * softplus)
                mine[3 * row + 1] = 1 / (1 + math.exp(-control[0]))
                mine[3 * row + 2] = _dot(q + row * channels, k + row * channels, key_size)
            for at in range(0, size, LANES):
                for row in range(count):
                    value = load_some(v + (row * channels + at), size - at, 0)
                    answer = _correct(
                        memory + at * key_size, q + row * channels, k + row * channels, key_size, value, mine + 3 * row
                    )
                    store_some(y + (row * width + at), size - at, answer)
            for row in range(count):
                gates = x + ((first + row) * (channels + width) + channels + head * size)
                _normalize_and_gate(y + row * width, size, norm, weights[4], gates)
        first += count


@routine
def _correct(panel: Pointer, q: Pointer, k: Pointer, key_size: int, value: Vector, factors: Pointer) -> Vector:
    """Pass one row over a panel, and return its answer. ``factors`` are its decay, its strength and q . k."""
    recalled, answered, decay = splat(0), splat(0), splat(factors[0])
    for channel in range(key_size):
        held = load(panel + channel * LANES)
        recalled, answered = fma(splat(k[channel]), held, recalled), fma(splat(q[channel]), held, answered)
    correction = (value - recalled * decay) * splat(factors[1])
    for channel in range(key_size):
        store(panel + channel * LANES, fma(splat(k[channel]), correction, load(panel + channel * LANES) * decay))
    return fma(splat(factors[2]), correction, answered * decay)


@routine
def _normalize_and_gate(y: Pointer, size: int, weight: Pointer, eps: float, gates: Pointer) -> None:
    factor = splat(np.float32(1 / math.sqrt(_dot(y, y, size) / size + eps)))
    for at in range(0, size, LANES):
        normed = load_some(y + at, size - at, 0) * factor * load_some(weight + at, size - at, 0)
        store_some(y + at, size - at, normed * _silu(load_some(gates + at, size - at, 0)))
