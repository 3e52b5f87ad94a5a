"""The GEMM microkernel: a few rows of inputs times one panel, ``LANES`` columns wide, summed in registers.

Each sum is one chain of multiply-adds in order of depth. That is why a row's bits do not depend on the rows beside
it, on the tile's height or on the number of threads. With packed weights a chain covers a short run of depth, and is
then scaled and added to the sum: the scale costs little, and the processor overlaps one run with the next.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from polystage.platforms.cpu.jit import routine
from polystage.platforms.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    decode,
    emit_fma,
    emit_splat,
    load,
    load_scales,
    load_zeros,
    prefetch,
    primitive,
    splat,
    store,
    vector,
)

HEIGHT = 8 if LANES == 32 else 6  # as many sums as leave registers for the operands
_LOW, _MIDDLE = 4, 6  # lesser heights, which spare a short tile the work of a whole one
_RUN = 32


@primitive
def _first(_: Any, place: Any, count: Any, height: Any) -> Any:
    """A tuple of ``height`` float pointers from a table of addresses. Past ``count``, the last one repeats."""
    kind = types.UniTuple(types.CPointer(types.float32), height.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        last = builder.sub(args[1], args[1].type(1))
        rows = [last.type(row) for row in range(kind.count)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        addresses = [builder.load(builder.gep(args[0], [row])) for row in rows]
        return cgutils.pack_array(builder, [builder.inttoptr(a, ir.FloatType().as_pointer()) for a in addresses])

    return kind(place, types.int64, height), emit


def _slots(builder: ir.IRBuilder, sums: ir.Value, height: int) -> list[ir.Value]:
    vectors = builder.bitcast(sums, ir.VectorType(ir.FloatType(), LANES).as_pointer())
    return [builder.gep(vectors, [ir.IntType(64)(row)]) for row in range(height)]


@primitive
def _take(_: Any, sums: Any, rows: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        return cgutils.pack_array(builder, [builder.load(at, align=4) for at in _slots(builder, args[0], rows.count)])

    return types.UniTuple(vector, rows.count)(sums, rows), emit


@primitive
def _put(_: Any, sums: Any, held: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        for at, value in zip(_slots(builder, args[0], held.count), cgutils.unpack_tuple(builder, args[1]), strict=True):
            builder.store(value, at, align=4)
        return context.get_dummy_value()

    return types.void(sums, held), emit


@primitive
def _step(_: Any, held: Any, rows: Any, at: Any, weights: Any) -> Any:
    """``held[r] + rows[r][at] * weights`` for every r."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        inputs = [builder.load(builder.gep(row, [args[2]])) for row in cgutils.unpack_tuple(builder, args[1])]
        pairs = zip(inputs, cgutils.unpack_tuple(builder, args[0]), strict=True)
        return cgutils.pack_array(builder, [emit_fma(builder, emit_splat(builder, x), args[3], s) for x, s in pairs])

    return held(held, rows, types.int64, vector), emit


@primitive
def _cleared(_: Any, rows: Any) -> Any:
    kind = types.UniTuple(vector, rows.count)
    return kind(rows), lambda context, *_: context.get_constant_null(kind)


@primitive
def _add_scaled(_: Any, held: Any, run: Any, scales: Any) -> Any:
    """``held[r] + run[r] * scales`` for every r."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        pairs = zip(cgutils.unpack_tuple(builder, args[1]), cgutils.unpack_tuple(builder, args[0]), strict=True)
        return cgutils.pack_array(builder, [emit_fma(builder, part, args[2], whole) for part, whole in pairs])

    return held(held, run, vector), emit


@routine
def _sweep(sums: Pointer, rows: Any, start: int, stop: int, panel: Pointer, pitch: int, ahead: int, pace: int) -> None:
    held = _take(sums, rows)
    for at in range(start, stop):
        prefetch(ahead)
        if address_of(panel + LANES) - address_of(panel) > 64:  # decided when compiling
            prefetch(ahead + 64)
        held = _step(held, rows, at, load(panel))
        panel = panel + pitch
        ahead += pace
    _put(sums, held)


@routine
def clear(sums: Pointer, count: int) -> None:
    for row in range(1 if count == 1 else HEIGHT):
        store(sums + row * LANES, splat(0))


@routine
def accumulate(
    sums: Pointer, rows: Pointer, count: int, start: int, stop: int, panel: Pointer, pitch: int, ahead: int, pace: int
) -> None:
    """``sums[r] += rows[r][k] * panel[(k - start) * pitch]`` for the first ``count`` rows and k in [start, stop).

    ``sums`` is [HEIGHT, LANES] and ``rows`` holds addresses. Meanwhile memory from the address ``ahead`` is fetched,
    ``pace`` bytes for each k.
    """
    if count == 1:
        _sweep(sums, _first(rows, count, 1), start, stop, panel, pitch, ahead, pace)
    elif count == 2:
        _sweep(sums, _first(rows, count, 2), start, stop, panel, pitch, ahead, pace)
    elif count <= _LOW:
        _sweep(sums, _first(rows, count, _LOW), start, stop, panel, pitch, ahead, pace)
    elif count <= _MIDDLE:
        _sweep(sums, _first(rows, count, _MIDDLE), start, stop, panel, pitch, ahead, pace)
    else:
        _sweep(sums, _first(rows, count, HEIGHT), start, stop, panel, pitch, ahead, pace)


@routine
def _sweep_codes(sums: Pointer, rows: Any, depth: int, panel: Any, ahead: int, pace: int) -> None:
    codes, code, pitch, scales, lanes, gain, zeros, width = panel
    for left in range(0, depth, width):
        prefetch(address_of(scales) + 512)
        scale = (splat(np.float32(scales[0])) if lanes == 1 else load_scales(scales)) * splat(gain)
        zero, right = load_zeros(zeros, code), min(left + width, depth)
        for start in range(left, right, _RUN):
            run = _cleared(rows)
            for at in range(start, min(start + _RUN, right)):
                prefetch(ahead)
                run = _step(run, rows, at, decode(codes, code, zero))
                codes += pitch
                ahead += pace
            _put(sums, _add_scaled(_take(sums, rows), run, scale))
        scales = scales + lanes
        zeros += LANES


@routine
def accumulate_codes(sums: Pointer, rows: Pointer, count: int, depth: int, panel: Any, ahead: int, pace: int) -> None:
    """As ``accumulate``, for k up to ``depth``, from a packed panel.

    That is: the codes' address, kind and bytes for each k; a pointer to the scales, how many each group has (one or
    ``LANES``) and a factor for them all; the zeros' address; and the depth of a group.
    """
    if count == 1:
        _sweep_codes(sums, _first(rows, count, 1), depth, panel, ahead, pace)
    elif count <= _LOW:
        _sweep_codes(sums, _first(rows, count, _LOW), depth, panel, ahead, pace)
    elif count <= _MIDDLE:
        _sweep_codes(sums, _first(rows, count, _MIDDLE), depth, panel, ahead, pace)
    else:
        _sweep_codes(sums, _first(rows, count, HEIGHT), depth, panel, ahead, pace)
