"""Matmuls with quantised weights or with experts' weights, in the reference's layout.

Codes are decoded with integer operations, so that a card needs no 8-bit float type. A choice is a row and one of the
experts that it goes to, numbered row after row.
"""

import triton
import triton.language as tl

from polystage.platforms.reference import quantization

_E4M3_GAIN = tl.constexpr(quantization.E4M3_GAIN)
_E2M1_GAIN = tl.constexpr(quantization.GAINS["mxfp4"])
_ZERO_STEP = tl.constexpr(1 / quantization.ZERO_STEPS)


@triton.jit
def _weights(
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,  # each is in the matrix
    left: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,  # divides DEPTH, and so many columns always share a scale
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH] weights from column ``left`` on. Those past the last column are finite."""
    line = (group.to(tl.int64) * ROWS + row)[:, None]
    if FORMAT == "int4" or FORMAT == "mxfp4":
        byte = left // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(data + line * ((COLUMNS + 1) // 2) + byte, byte < (COLUMNS + 1) // 2, 0)
        values = tl.interleave(pairs & 15, pairs >> 4)
        if FORMAT == "mxfp4":
            bits = values.to(tl.uint16)
            values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True)
        values = values.to(tl.float32)
    else:
        column = left + tl.arange(0, DEPTH)[None, :]
        values = tl.load(data + line * COLUMNS + column, column < COLUMNS, 0)
        if FORMAT == "int8":
            values = values.to(tl.int8, bitcast=True).to(tl.float32)
        elif FORMAT == "fp8":
            bits = values.to(tl.uint16)
            values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32)
    if scales is not None:
        first = left + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        band = (group.to(tl.int64) * ((ROWS + HEIGHT - 1) // HEIGHT) + row // HEIGHT)[:, None]
        place = band * ((COLUMNS + WIDTH - 1) // WIDTH) + first // WIDTH
        scale = tl.load(scales + place, first < COLUMNS, 0)
        if FORMAT == "mxfp4":
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) * _E2M1_GAIN
        scale = scale.to(tl.float32)
        runs = tl.reshape(values, [row.shape[0], DEPTH // RUN, RUN])
        if FORMAT == "int4":
            runs -= (tl.load(zeros + place, first < COLUMNS, 0).to(tl.float32) * _ZERO_STEP)[:, :, None]
        elif FORMAT == "fp8":
            scale *= _E4M3_GAIN
        values = tl.reshape(runs * scale[:, :, None], [row.shape[0], DEPTH])
    return values


@triton.jit(do_not_specialize=["top", "outputs"])
def expand(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    top: tl.tensor,
    outputs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Decode ``outputs`` rows from ``top`` on. Grid: blocks of rows, blocks of columns."""
    output, left = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1) * DEPTH
    row, column = top + tl.minimum(output, outputs - 1), left + tl.arange(0, DEPTH)[None, :]
    w = _weights(
        data, scales, zeros, tl.zeros([], tl.int32), row, left, ROWS, COLUMNS, FORMAT, HEIGHT, WIDTH, RUN, DEPTH
    )
    tl.store(out + output[:, None].to(tl.int64) * COLUMNS + column, w, (output < outputs)[:, None] & (column < COLUMNS))


@triton.jit(do_not_specialize=["count", "top"])
def multiply(
    x: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    queues: tl.tensor,  # None, or what ``sort_by_expert`` made: then ``out`` has a row for each choice
    lengths: tl.tensor,
    count: tl.tensor,  # rows of ``out``
    top: tl.tensor,
    outputs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LINES: tl.constexpr,
    EXPERTS: tl.constexpr,  # the size of ``lengths``
    SHARING: tl.constexpr,  # so many choices in a run have the same row of ``x``
) -> None:
    """``x`` times ``outputs`` rows from ``top`` on. Grid: blocks of lines, blocks of outputs."""
    block = tl.program_id(0)
    if queues is None:
        group, line = tl.zeros([], tl.int32), block * LINES + tl.arange(0, LINES)
        real = line < count
    else:
        # Each expert's queue takes whole blocks, one after another, and the grid has enough for the worst case.
        needed = tl.cdiv(tl.load(lengths + tl.arange(0, EXPERTS)), LINES)
        before = tl.cumsum(needed, 0) <= block
        group = tl.sum(before.to(tl.int32))
        if group == EXPERTS:
            return
        turn = (block - tl.sum(tl.where(before, needed, 0))) * LINES + tl.arange(0, LINES)
        real = turn < tl.load(lengths + group)
        line = tl.load(queues + group.to(tl.int64) * count + turn, real, 0)

    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row, sources = top + tl.minimum(output, outputs - 1), x + (line // SHARING).to(tl.int64)[:, None] * COLUMNS
    total = tl.zeros([LINES, OUTPUTS], tl.float32)
    for left in range(0, COLUMNS, DEPTH):
        column = left + tl.arange(0, DEPTH)[None, :]
        given = tl.load(sources + column, real[:, None] & (column < COLUMNS), 0.0)
        w = _weights(data, scales, zeros, group, row, left, ROWS, COLUMNS, FORMAT, HEIGHT, WIDTH, RUN, DEPTH)
        total = tl.dot(given, tl.trans(w.to(given.dtype)), total, input_precision="ieee")
    places = out + line.to(tl.int64)[:, None] * outputs + output[None, :]
    tl.store(places, total, real[:, None] & (output < outputs)[None, :])
