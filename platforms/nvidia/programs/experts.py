"""MoE dispatch and combine: sorting rows by expert, and summing the results. Other ranks' experts are skipped."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def sort_by_expert(
    ids: tl.tensor, queues: tl.tensor, lengths: tl.tensor, count: tl.tensor, GROUPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """List each expert's choices, in order. Grid: ``lengths``, whose entries beyond the groups become 0."""
    expert, length = tl.program_id(0), tl.zeros([], tl.int32)
    for begin in range(0, count, BLOCK):
        choice = begin + tl.arange(0, BLOCK)
        mine = (tl.load(ids + choice, choice < count, -1) == expert) & (expert < GROUPS)
        turn = length + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(queues + expert.to(tl.int64) * count + turn, choice, mine)
        length += tl.sum(mine.to(tl.int32))
    tl.store(lengths + expert, length)


@triton.jit
def mix(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of a row."""
    row, across = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = row * TOP_K + rank
        expert = tl.load(ids + choice)
        result = tl.load(results + choice * WIDTH + across, (across < WIDTH) & (expert >= 0) & (expert < GROUPS), 0.0)
        total += result.to(tl.float32) * tl.load(weights + choice).to(tl.float32)
    tl.store(out + row * WIDTH + across, total, across < WIDTH)
