"""Norms, gates, rotary positions and expert routing, each as one pass over a row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polystage.platforms.cpu.jit import kernel, launch, routine
from polystage.platforms.cpu.simd import (
    F32,
    I64,
    LANES,
    Pointer,
    exp,
    fma,
    load_some,
    pointer,
    splat,
    store_some,
    total,
)
from polystage.platforms.reference.rowwise import SOFTMAX, Rotation, Scoring


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    shape = x.shape
    heads = shape[1] if len(shape) == 3 else 1
    return launch(_rms_norm, x.new_empty(shape), x, x.stride(0), shape[0], heads, shape[-1], weight, float(eps))


def add_rms_norm(residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(residual)
    return launch(_add_rms_norm, out, residual, update, float(scale), *residual.shape, weight, float(eps))


def gate(x: Tensor, logits: Tensor) -> Tensor:
    # Torch's sigmoid rounds the last few values of a tensor differently, so a row's bits would depend on its batch.
    return launch(_gate, x, *x.shape, logits, logits.stride(0), logits.shape[1] == 1)


def rotate(queries: Tensor, keys: Tensor, rotation: Rotation) -> None:
    cos, sin, interleaved = rotation
    pairs = cos.shape[1]
    launch(_rotate, queries, queries.stride(0), *queries.shape, cos, sin, pairs, interleaved)
    launch(_rotate, keys, keys.stride(0), *keys.shape, cos, sin, pairs, interleaved)


def route(
    logits: Tensor, top_k: int, normalize: bool, bias: Tensor | None, scoring: Scoring = SOFTMAX
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    ids, weights = logits.new_empty((rows, top_k), dtype=torch.int64), logits.new_empty((rows, top_k))
    scratch = logits.new_empty(2 * experts + scoring.groups)
    rule = normalize, scoring.sigmoid, scoring.groups, scoring.top_groups, float(scoring.scale)
    launch(_route, ids, weights, logits, scratch, rows, experts, top_k, 0 if bias is None else bias, rule)
    return ids, weights


@routine
def _normalize(out: Pointer, x: Pointer, width: int, weight: Pointer, eps: float) -> None:
    squares = splat(0)
    for at in range(0, width, LANES):
        part = load_some(x + at, width - at, 0)
        squares = fma(part, part, squares)
    factor = np.float32(1 / math.sqrt(total(squares) / width + eps))
    for at in range(width):
        out[at] = x[at] * factor * weight[at]


@kernel
def _rms_norm(out: int, x: int, pitch: int, rows: int, heads: int, width: int, weight: int, eps: float) -> None:
    for row in range(rows):
        for head in range(heads):
            source = pointer(x, F32) + (row * pitch + head * width)
            _normalize(pointer(out, F32) + (row * heads + head) * width, source, width, pointer(weight, F32), eps)


@kernel
def _add_rms_norm(
    out: int, residual: int, update: int, scale: float, rows: int, width: int, weight: int, eps: float
) -> None:
    for row in range(rows):
        stream, added = pointer(residual, F32) + row * width, pointer(update, F32) + row * width
        for at in range(width):
            stream[at] += added[at] * np.float32(scale)
        _normalize(pointer(out, F32) + row * width, stream, width, pointer(weight, F32), eps)


@kernel
def _gate(x: int, rows: int, width: int, logits: int, pitch: int, shared: bool) -> None:
    for row in range(rows):
        values, gates = pointer(x, F32) + row * width, pointer(logits, F32) + row * pitch
        for at in range(0, width, LANES):
            logit = splat(gates[0]) if shared else load_some(gates + at, width - at, 0)
            gated = load_some(values + at, width - at, 0) / (splat(1) + exp(splat(0) - logit))
            store_some(values + at, width - at, gated)


@kernel
def _rotate(
    x: int, pitch: int, rows: int, heads: int, size: int, cos: int, sin: int, pairs: int, adjacent: bool
) -> None:
    for row in range(rows):
        c, s = pointer(cos, F32) + row * pairs, pointer(sin, F32) + row * pairs
        for head in range(heads):
            channels = pointer(x, F32) + (row * pitch + head * size)
            if adjacent:
                for i in range(pairs):
                    a, b = channels[2 * i], channels[2 * i + 1]
                    channels[2 * i], channels[2 * i + 1] = a * c[i] - b * s[i], b * c[i] + a * s[i]
            else:
                for i in range(pairs):
                    a, b = channels[i], channels[pairs + i]
                    channels[i], channels[pairs + i] = a * c[i] - b * s[i], b * c[i] + a * s[i]


@routine
def _score(scores: Pointer, logits: Pointer, experts: int, sigmoid: bool) -> None:
    if sigmoid:
        for expert in range(experts):
            scores[expert] = 1 / (1 + math.exp(-logits[expert]))
        return
    peak, mass = logits[0], 0.0
    for expert in range(experts):
        peak = max(peak, logits[expert])
    for expert in range(experts):
        scores[expert] = math.exp(logits[expert] - peak)
        mass += scores[expert]
    for expert in range(experts):
        scores[expert] /= mass


@routine
def _take_best(values: Pointer, count: int) -> int:
    """The place of the largest, which is then struck out."""
    best = 0
    for at in range(1, count):
        if values[at] > values[best]:
            best = at
    values[best] = -np.inf
    return best


@routine
def _keep_best_groups(merits: Pointer, ranks: Pointer, size: int, groups: int, kept: int) -> None:
    for group in range(groups):
        first = second = np.float32(-np.inf)
        for at in range(group * size, (group + 1) * size):
            first, second = max(first, merits[at]), max(second, min(first, merits[at]))
        ranks[group] = first + second
    for _ in range(kept):
        _take_best(ranks, groups)
    for group in range(groups):
        if ranks[group] > -np.inf:
            for at in range(group * size, (group + 1) * size):
                merits[at] = -np.inf


@kernel
def _route(
    ids: int, weights: int, logits: int, scratch: int, rows: int, experts: int, top_k: int, bias: int, rule: Any
) -> None:
    normalize, sigmoid, groups, top_groups, scale = rule
    scores, merits = pointer(scratch, F32), pointer(scratch, F32) + experts
    for row in range(rows):
        chosen, shares = pointer(ids, I64) + row * top_k, pointer(weights, F32) + row * top_k
        _score(scores, pointer(logits, F32) + row * experts, experts, sigmoid)
        for expert in range(experts):
            merits[expert] = scores[expert] + (pointer(bias, F32)[expert] if bias else 0)
        if top_groups < groups:
            _keep_best_groups(merits, merits + experts, experts // groups, groups, top_groups)

        kept = 0.0
        for rank in range(top_k):
            chosen[rank] = _take_best(merits, experts)
            shares[rank] = scores[chosen[rank]]
            kept += shares[rank]
        divisor = max(kept, 1e-20 if sigmoid else 1e-12) if normalize else 1.0
        for rank in range(top_k):
            shares[rank] = shares[rank] / divisor * scale
