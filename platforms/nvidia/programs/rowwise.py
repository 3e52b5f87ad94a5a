"""Norms, rotary positions and the gated activation."""

import triton
import triton.language as tl


@triton.jit
def norm(
    x: tl.tensor,
    update: tl.tensor,  # or None. It is added to ``x`` in place first
    weight: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, heads."""
    row, head, across = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    inside = across < WIDTH
    given = x + row * row_stride + head * head_stride + across
    packed = (row * tl.num_programs(1) + head) * WIDTH + across
    values = tl.load(given, inside, 0.0).to(tl.float32)
    if update is not None:
        summed = (values + tl.load(update + packed, inside, 0.0).to(tl.float32) * scale).to(x.dtype.element_ty)
        tl.store(given, summed, inside)
        values = summed.to(tl.float32)
    normed = (values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)).to(weight.dtype.element_ty)
    tl.store(out + packed, normed.to(tl.float32) * tl.load(weight + across, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _turn(firsts: tl.tensor, apart: tl.constexpr, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor) -> None:
    first, second = tl.load(firsts, inside).to(tl.float32), tl.load(firsts + apart, inside).to(tl.float32)
    tl.store(firsts, first * cos - second * sin, inside)
    tl.store(firsts + apart, second * cos + first * sin, inside)


@triton.jit
def rotate(
    queries: tl.tensor,
    keys: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,  # from one pair to the next
    APART: tl.constexpr,  # from a pair's first channel to its second
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, runs of heads."""
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = (tl.program_id(1).to(tl.int64) * RUN + tl.arange(0, RUN))[:, None]
    turning = pair < PAIRS
    cos, sin = tl.load(cosines + row * PAIRS + pair, turning), tl.load(sines + row * PAIRS + pair, turning)
    query = queries + row * query_row_stride + head * query_head_stride
    _turn(query + pair * STEP, APART, cos, sin, turning & (head < HEADS))
    key = keys + row * key_row_stride + head * key_head_stride
    _turn(key + pair * STEP, APART, cos, sin, turning & (head < KV_HEADS))


@triton.jit
def activate(halves: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Grid: rows, blocks of a row."""
    row, across = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = across < WIDTH, halves + row * (2 * WIDTH) + across
    gate, up = tl.load(gates, inside, 0.0).to(tl.float32), tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + across, gate * tl.sigmoid(gate) * up, inside)
