"""Matmuls and grouped experts, in float32, from weights kept as narrow as the checkpoint has them.

A matrix is cut into panels of ``LANES`` outputs, each stored input by input, so a product reads its weights once and
in address order. In a gated matrix, each panel of gates is followed by its panel of ups. Scales and zeros are
laid out likewise, with a group of inputs in place of each input.
"""

import math
from typing import Any

import torch
from torch import Tensor

from polystage.platforms.cpu.jit import by_types, kernel, launch, routine, threaded
from polystage.platforms.cpu.memory import for_weights
from polystage.platforms.cpu.microkernel import HEIGHT, accumulate, accumulate_codes, clear
from polystage.platforms.cpu.panels import ELEMENTS, HALF, put_rows, take_rows
from polystage.platforms.cpu.simd import (
    CODES,
    F32,
    I64,
    LANES,
    Pointer,
    Vector,
    address_of,
    exp,
    fma,
    larger,
    load,
    load_some,
    pointer,
    splat,
    stack,
    store_some,
)
from polystage.platforms.cpu.work_stealing import COUNTERS, MOST_THREADS, claim, reset
from polystage.platforms.reference.matrix import Matrix, MatrixSpec
from polystage.platforms.reference.quantization import GAINS, QuantizedRows

_SUMS = HEIGHT * LANES
_BOTH_SUMS = 2 * _SUMS
_INPUT_BYTES = 1 << 18  # inputs that stay in even a small second-level cache while the panels stream past
_AHEAD = 1024  # how far in front of a lone tile its weights are fetched


class PanelMatrix(Matrix):
    native = exact = True

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(spec, dtype, device)
        self._shape = self._describe(0, spec.outputs)
        self._outputs = spec.outputs

    def _describe(self, panel: int, outputs: int) -> tuple[Any, ...]:
        """As the kernels take it: the matrix that starts at this panel and has so many outputs."""

        def address(table: Tensor | None) -> int:
            return 0 if table is None else table.data_ptr() + panel * table.stride(1) * table.itemsize

        element: Any = ELEMENTS[self.data.dtype]
        packing: tuple[Any, ...] = ()
        if self.packing and self.scales is not None:
            element, gain = CODES[self.format], float(GAINS.get(self.format, 1))
            scales = (address(self.scales), ELEMENTS[self.scales.dtype], self.scales.shape[-1], gain)
            packing = (*scales, address(self.zeros), self.packing.width)
        row_bytes = self.data.shape[-1] * self.data.itemsize
        halves, activation = 1 + self.spec.gated, tuple(map(float, self.spec.activation))
        return address(self.data), element, outputs, self.spec.columns, halves, row_bytes, activation, packing

    def _allocate(self, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor | None]:
        spec, stored = self.spec, self.spec.stored

        def panels(depth: int, lanes: int, dtype: torch.dtype) -> Tensor:
            shape = (spec.groups, -(-spec.outputs // LANES), 1 + spec.gated, depth, lanes)
            table = for_weights(shape, dtype, device)
            if spec.outputs % LANES:
                table[:, -1] = 0
            return table

        if isinstance(stored, torch.dtype):
            return panels(spec.columns, LANES, stored), None, None
        groups = -(-spec.columns // stored.width)
        shared = stored.height % LANES == 0 and stored.scales == torch.float32  # one scale serves a whole panel
        return (
            panels(spec.columns, HALF if stored.narrow else LANES, torch.uint8),
            panels(groups, 1 if shared else LANES, stored.scales),
            panels(groups, LANES, torch.uint8) if stored.has_zeros else None,
        )

    def write(self, group: int, row: int, block: Tensor | QuantizedRows) -> None:
        half, row = divmod(row, self._outputs)
        given = (block.codes, block.scales, block.zeros) if isinstance(block, QuantizedRows) else (block, None, None)
        for table, values in zip((self.data, self.scales, self.zeros), given, strict=True):
            if table is not None and values is not None:
                put_rows(table[group, :, half], row, values.to(table.dtype))

    def lookup(self, ids: Tensor) -> Tensor:
        panels, lanes = ids // LANES, ids % LANES
        found = take_rows(self.data, panels, lanes)
        if self.packing and self.scales is not None:
            zeros = None if self.zeros is None else take_rows(self.zeros, panels, lanes)
            found = QuantizedRows(
                self.format, self.packing.width, found, take_rows(self.scales, panels, lanes), zeros
            ).decode()
        return found.to(self.dtype).contiguous()

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        count = x.shape[0]
        out = x.new_empty((count, self._outputs))
        return launch(_linear, out, x, count, 0 if bias is None else bias, self._shape, torch.get_num_threads())

    def only(self, rows: range, x: Tensor) -> Tensor:
        (panel, skip), count = divmod(rows.start, LANES), x.shape[0]
        out, shape = x.new_empty((count, skip + len(rows))), self._describe(panel, skip + len(rows))
        return launch(_linear, out, x, count, 0, shape, torch.get_num_threads())[:, skip:]

    def experts(self, down: Matrix, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        assert isinstance(down, PanelMatrix)
        count, top_k = ids.shape
        groups, pairs = self.spec.groups, count * top_k
        middle, results = x.new_empty((pairs, self._outputs)), x.new_empty((pairs, down._outputs))
        tables = ids.new_empty(groups + 1 + 2 * pairs)
        routing = (ids, weights, count, top_k, groups, tables)
        up_bias, down_bias = (0 if each.bias is None else each.bias for each in (self, down))
        matrices = (self._shape, up_bias, down._shape, down_bias)
        out = x.new_empty((count, down._outputs))
        return launch(_experts, out, x, middle, results, *routing, *matrices, torch.get_num_threads())


@kernel
def _linear(out: int, x: int, count: int, bias: int, matrix: Any, threads: int) -> None:
    bounds = stack(2, I64)
    bounds[0], bounds[1] = 0, count
    _product(threads, out, x, 0, bounds, 1, bias, matrix)


@kernel
def _experts(
    out: int,
    x: int,
    middle: int,
    results: int,
    ids_at: int,
    weights_at: int,
    count: int,
    top_k: int,
    groups: int,
    tables: int,
    up: Any,
    up_bias: int,
    down: Any,
    down_bias: int,
    threads: int,
) -> None:
    ids, pairs = pointer(ids_at, I64), count * top_k
    # A counting sort by expert: rows bounds[e] to bounds[e + 1] are e's, and sources says whose they are.
    bounds = pointer(tables, I64)
    sources, places = bounds + (groups + 1), bounds + (groups + 1 + pairs)
    for group in range(groups + 1):
        bounds[group] = 0
    for pair in range(pairs):
        if 0 <= ids[pair] < groups:
            bounds[ids[pair]] += 1
    for group in range(groups):
        bounds[group + 1] += bounds[group]
    for pair in range(pairs - 1, -1, -1):
        places[pair] = -1
        if 0 <= ids[pair] < groups:
            bounds[ids[pair]] -= 1
            places[pair] = bounds[ids[pair]]
            sources[places[pair]] = pair // top_k

    _product(threads, middle, x, address_of(sources), bounds, groups, up_bias, up)
    _product(threads, results, middle, 0, bounds, groups, down_bias, down)
    _mix(threads, out, results, places, pointer(weights_at, F32), count, top_k, down[2])


@threaded
def _mix(
    share: int,
    shares: int,
    out: int,
    results: int,
    places: Pointer,
    weights: Pointer,
    count: int,
    top_k: int,
    width: int,
) -> None:
    for row in range(count * share // shares, count * (share + 1) // shares):
        for column in range(0, width, LANES):
            mixed = splat(0)
            for pair in range(row * top_k, (row + 1) * top_k):
                if places[pair] >= 0:
                    result = load_some(pointer(results, F32) + (places[pair] * width + column), width - column, 0)
                    mixed = fma(splat(weights[pair]), result, mixed)
            store_some(pointer(out, F32) + (row * width + column), width - column, mixed)


@routine
def _product(
    threads: int, out: int, x: int, sources: int, bounds: Pointer, groups: int, bias: int, matrix: Any
) -> None:
    """Rows ``bounds[g]`` to ``bounds[g + 1]`` times group g."""
    counters, threads = stack(COUNTERS, I64), min(threads, MOST_THREADS)
    reset(counters, threads)
    _take_pieces(threads, counters, (out, x, sources, bias), bounds, groups, matrix)


@threaded
def _take_pieces(
    share: int, shares: int, counters: Pointer, places: Any, bounds: Pointer, groups: int, matrix: Any
) -> None:
    """A piece is a band of one group's rows times one panel. They are numbered by group, then band, then panel."""
    _, _, outputs, columns, _, _, _, _ = matrix
    panels, band = -(-outputs // LANES), max(1, _INPUT_BYTES // (4 * columns * HEIGHT)) * HEIGHT
    pieces = 0
    for group in range(groups):
        pieces += _bands(bounds + group, band) * panels

    group = before = 0
    for turn in range(shares):
        while True:
            piece = claim(counters, pieces, shares, (share + turn) % shares, turn == 0)
            if piece < 0:
                break
            while piece < before:
                group -= 1
                before -= _bands(bounds + group, band) * panels
            while piece >= before + _bands(bounds + group, band) * panels:
                before += _bands(bounds + group, band) * panels
                group += 1
            top, panel = bounds[group] + (piece - before) // panels * band, piece % panels
            bottom = min(top + band, bounds[group + 1])
            _piece(places, top, bottom, matrix, group * panels + panel, panel * LANES, -1 if turn else 1)


@routine
def _bands(bounds: Pointer, band: int) -> int:
    return -((bounds[0] - bounds[1]) // band)


@routine
def _piece(places: Any, top: int, bottom: int, matrix: Any, panel: int, column: int, heading: int) -> None:
    """``heading`` says on which side the thread's next panel lies."""
    (out, x, sources, bias), (data, _, outputs, columns, halves, row_bytes, activation, _) = places, matrix
    if bias:
        bias += 4 * halves * outputs * (panel // -(-outputs // LANES))  # on to its group's
    sums, rows = stack(_BOTH_SUMS, F32), stack(HEIGHT, I64)
    tiles, panel_bytes = -((top - bottom) // HEIGHT), halves * columns * row_bytes
    # Several tiles share out the fetching of the next panel, so memory is busy while they compute.
    pace = max(1, row_bytes // tiles)
    ahead = data + panel * panel_bytes + (_AHEAD if tiles == 1 else heading * panel_bytes)
    for row in range(top, bottom, HEIGHT):
        count = min(HEIGHT, bottom - row)
        for r in range(count):
            rows[r] = x + 4 * columns * (pointer(sources, I64)[row + r] if sources else row + r)
        for half in range(halves):
            clear(sums + half * _SUMS, count)
            _multiply(sums + half * _SUMS, rows, count, matrix, panel * halves + half, ahead, pace)
            ahead += pace * columns
        _finish(pointer(out, F32) + row * outputs, sums, count, column, outputs, halves, bias, activation)


def _multiply_floats(sums: Pointer, rows: Pointer, count: int, matrix: Any, panel: int, ahead: int, pace: int) -> None:
    data, element, _, columns, _, _, _, _ = matrix
    accumulate(sums, rows, count, 0, columns, pointer(data, element) + panel * columns * LANES, LANES, ahead, pace)


def _multiply_codes(sums: Pointer, rows: Pointer, count: int, matrix: Any, panel: int, ahead: int, pace: int) -> None:
    data, code, _, columns, _, row_bytes, _, packing = matrix
    scales, element, lanes, gain, zeros, width = packing
    codes, before = data + panel * columns * row_bytes, panel * -(-columns // width)
    packed = (
        codes,
        code,
        row_bytes,
        pointer(scales, element) + before * lanes,
        lanes,
        gain,
        zeros + before * LANES,
        width,
    )
    accumulate_codes(sums, rows, count, columns, packed, ahead, pace)


@by_types
def _multiply(sums: Any, rows: Any, count: Any, matrix: Any, panel: Any, ahead: Any, pace: Any) -> Any:
    """Add a tile of rows times the matrix's panel of that number to ``sums``."""
    return _multiply_codes if len(matrix[-1]) else _multiply_floats


@routine
def _finish(
    out: Pointer, sums: Pointer, count: int, column: int, outputs: int, halves: int, bias: int, activation: Any
) -> None:
    """Add the bias, apply the gate and write a tile out."""
    width = outputs - column
    for row in range(count):
        y = load(sums + row * LANES)
        if bias:
            y = y + load_some(pointer(bias, F32) + column, width, 0)
        if halves == 2:
            up = load(sums + (_SUMS + row * LANES))
            if bias:
                up = up + load_some(pointer(bias, F32) + (outputs + column), width, 0)
            y = _activate(y, up, activation)
        store_some(out + (row * outputs + column), width, y)


@routine
def _activate(gate: Vector, up: Vector, activation: Any) -> Vector:
    slope, cubic, limit, shift = activation
    zero = splat(0)
    if limit < math.inf:  # in this order of operands, NaN stays NaN
        floor = splat(-limit)
        gate, up = zero - larger(floor, zero - gate), larger(floor, zero - larger(floor, zero - up))
    logit = gate * fma(splat(cubic) * gate, gate, splat(slope))
    return gate / (splat(1) + exp(zero - logit)) * (up + splat(shift))
