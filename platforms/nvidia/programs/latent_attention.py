"""Latent attention and the indexer's scores. A row's heads share one key, so they are the lines of one product.

Each row is a tile of its own, as ``attention.py`` defines them.
"""

import triton
import triton.language as tl


@triton.jit
def _rows(starts: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    """A row of ``SIZE`` values from each of these addresses, padded with zeros."""
    channel = tl.arange(0, CHANNELS)[None, :]
    return tl.load(starts[:, None] + channel, wanted[:, None] & (channel < SIZE), 0.0)


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    queries: tl.tensor,
    query_ropes: tl.tensor,
    pages: tl.tensor,
    selected: tl.tensor,  # or None
    out: tl.tensor,
    shares: tl.tensor,  # or None. This and the next are as ``attention.join`` takes them
    masses: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    query_stride: tl.tensor,
    rope_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,  # for powers of two
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROPE_CHANNELS: tl.constexpr,
) -> None:
    """Grid: rows, blocks of heads, splits of the context."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    table, seen = tables + tl.load(tiles + 4 * row).to(tl.int64) * table_stride, tl.load(tiles + 4 * row + 3) + 1
    if selected is not None:
        seen = tl.minimum(seen, TOP_K)
    span, real = tl.cdiv(seen, tl.num_programs(2) * BLOCK) * BLOCK, head < HEADS
    low = tl.program_id(2) * span
    high = tl.minimum(seen, low + span)
    q = _rows(queries + row * query_stride + head * RANK, real, RANK, CHANNELS)
    q_rope = _rows(query_ropes + row * rope_stride + head * ROPE, real, ROPE, ROPE_CHANNELS)

    peak, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    mean = tl.zeros([BLOCK, CHANNELS], tl.float32)
    for begin in range(low, high, BLOCK):
        position = begin + tl.arange(0, BLOCK)
        inside = position < high
        if selected is not None:
            position = tl.load(selected + row * TOP_K + position, inside, 0)
            inside &= position >= 0
        slot = tl.load(table + position // PAGE, inside, 0).to(tl.int64) * PAGE + position % PAGE
        latents = _rows(pages + slot * (RANK + ROPE), inside, RANK, CHANNELS)
        ropes = _rows(pages + slot * (RANK + ROPE) + RANK, inside, ROPE, ROPE_CHANNELS)
        scores = tl.dot(q_rope, tl.trans(ropes), input_precision="ieee")
        scores = tl.dot(q, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(inside[None, :], scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
        mean = tl.dot(weights.to(latents.dtype), latents, mean * decay[:, None], input_precision="ieee")

    channel, line = tl.arange(0, CHANNELS)[None, :], row * HEADS + head
    if shares is None:
        tl.store(out + line[:, None] * RANK + channel, mean / total[:, None], real[:, None] & (channel < RANK))
    else:
        line = line * tl.num_programs(2) + tl.program_id(2)
        tl.store(shares + line[:, None] * RANK + channel, mean, real[:, None] & (channel < RANK))
        tl.store(masses + 2 * line, peak, real)
        tl.store(masses + 2 * line + 1, total, real)


@triton.jit(do_not_specialize=["reach", "table_stride"])
def score(
    queries: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,  # [rows, reach]. What lies beyond a row's own position is not written
    tiles: tl.tensor,
    tables: tl.tensor,
    reach: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Grid: rows, blocks of positions."""
    row, first, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * KEYS, tl.arange(0, LINES)
    table, own = tables + tl.load(tiles + 4 * row).to(tl.int64) * table_stride, tl.load(tiles + 4 * row + 3)
    if first > own:
        return
    position = first + tl.arange(0, KEYS)
    slot = tl.load(table + position // PAGE, position <= own, 0).to(tl.int64) * PAGE + position % PAGE
    keys = _rows(pages + slot * SIZE, position <= own, SIZE, CHANNELS)
    q = _rows(queries + (row * HEADS + head) * SIZE, head < HEADS, SIZE, CHANNELS)
    products = tl.maximum(tl.dot(q, tl.trans(keys), input_precision="ieee"), 0.0)
    factors = tl.load(weights + row * HEADS + head, head < HEADS, 0.0).to(tl.float32)
    tl.store(out + row * reach + position, tl.sum(products * factors[:, None], 0), position <= own)
