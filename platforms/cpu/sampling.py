"""Sampling without a sort: the floor that top-k or top-p sets is found by bisection."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from polystage.platforms.cpu.jit import kernel, launch, routine, threaded
from polystage.platforms.cpu.simd import (
    F32,
    I64,
    LANES,
    Pointer,
    exp,
    larger,
    largest,
    load,
    load_some,
    pointer,
    splat,
    store,
    total,
    where_at_least,
)
from polystage.platforms.reference.sampling import SamplingMetadata

_ONE = int(np.float32(1).view(np.int32))  # positive floats are ordered as their bits are


def sample(logits: Tensor, draws: SamplingMetadata) -> Tensor:
    rows, size = logits.shape
    threads, padded = min(rows, torch.get_num_threads()), -(-size // LANES) * LANES
    tokens, scratch = logits.new_empty(rows, dtype=torch.int64), logits.new_empty((threads, padded))
    fields = tuple(field.ctypes.data for field in draws)
    return launch(_sample, tokens, logits, logits.stride(0), rows, size, scratch, fields, threads)


@kernel
def _sample(tokens: int, logits: int, pitch: int, rows: int, size: int, scratch: int, draws: Any, threads: int) -> None:
    _sample_rows(threads, pointer(tokens, I64), pointer(logits, F32), pitch, rows, size, pointer(scratch, F32), draws)


@threaded
def _sample_rows(
    share: int,
    shares: int,
    tokens: Pointer,
    logits: Pointer,
    pitch: int,
    rows: int,
    size: int,
    room: Pointer,
    draws: Any,
) -> None:
    padded = -(-size // LANES) * LANES
    weights = room + share * padded
    for row in range(share, rows, shares):
        temperature, top_k = pointer(draws[0], F32)[row], pointer(draws[1], I64)[row]
        top_p, floor, uniform = pointer(draws[2], F32)[row], pointer(draws[3], F32)[row], pointer(draws[4], F32)[row]
        scores = logits + row * pitch
        tokens[row] = _argmax(scores, size)
        if temperature == 0:
            continue
        peak = splat(scores[tokens[row]])
        for at in range(0, size, LANES):
            store(weights + at, exp((load_some(scores + at, size - at, -np.inf) - peak) / splat(temperature)))
        kth = _highest_floor(weights, padded, True, float(top_k)) if 0 < top_k < size else np.float32(0)
        if top_p < 1:
            floor = max(floor, _highest_floor(weights, padded, False, top_p * _measure(weights, padded, kth, False)))
        floor = max(floor, kth)
        tokens[row] = _draw(weights, padded, floor, uniform * _measure(weights, padded, floor, False), tokens[row])


@routine
def _argmax(scores: Pointer, size: int) -> int:
    best, where = np.float32(-np.inf), 0
    for at in range(0, size, 16 * LANES):
        peaks = splat(-np.inf)
        for part in range(at, min(size, at + 16 * LANES), LANES):
            peaks = larger(load_some(scores + part, size - part, -np.inf), peaks)
        if largest(peaks) > best:
            best, where = largest(peaks), at
    while where < size - 1 and scores[where] != best:
        where += 1
    return where


@routine
def _measure(weights: Pointer, size: int, floor: float, counting: bool) -> float:
    """The sum, or the number, of the weights that reach ``floor``."""
    running = splat(0)
    for at in range(0, size, LANES):
        part = load(weights + at)
        running = running + where_at_least(part, splat(floor), splat(1) if counting else part)
    return total(running)


@routine
def _highest_floor(weights: Pointer, size: int, counting: bool, needed: float) -> Any:
    low, high = 0, _ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _measure(weights, size, np.int32(middle).view(np.float32), counting) >= needed:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@routine
def _draw(weights: Pointer, size: int, floor: float, target: float, otherwise: int) -> int:
    running = 0.0
    for at in range(0, size, LANES):
        part = load(weights + at)
        mass = total(where_at_least(part, splat(floor), part))
        if running + mass <= target:
            running += mass
            continue
        for token in range(at, at + LANES):
            if weights[token] >= floor and weights[token] > 0:
                running += weights[token]
                if running > target:
                    return token
    return otherwise
