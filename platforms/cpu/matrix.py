"""Matrix products and grouped experts, in float32, from weights kept as narrow as the checkpoint has them.

A matrix is cut into panels of ``LANES`` outputs, each stored input by input, so a product reads its weights once and
in address order. In a gated matrix, each panel of gates is followed by its panel of ups.
"""

from typing import Any

import torch
from torch import Tensor

from polystage.platforms.cpu.jit import kernel, launch, routine, threaded
from polystage.platforms.cpu.memory import in_huge_pages
from polystage.platforms.cpu.simd import (
    BF16,
    F16,
    F32,
    I64,
    LANES,
    Pointer,
    address_of,
    exp,
    fma,
    load,
    load_some,
    pointer,
    splat,
    stack,
    store_some,
)
from polystage.platforms.cpu.tile import HEIGHT, accumulate, clear
from polystage.platforms.reference.matrix import Matrix, MatrixSpec

_ELEMENTS = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}
_SUMS = HEIGHT * LANES
_BOTH_SUMS = 2 * _SUMS
_INPUT_BYTES = 1 << 19  # inputs that stay in the second-level cache while the panels stream past
_AHEAD = 4096  # how far in front of a lone tile its weights are fetched


class PanelMatrix(Matrix):
    decodes_natively = True

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(spec, dtype, device)
        element = _ELEMENTS[self.data.dtype]
        self._shape = (self.data.data_ptr(), element, spec.outputs, spec.columns, 1 + spec.gated)
        self._outputs = spec.outputs
        lanes = torch.arange(LANES)
        self._lane_of = lanes % (LANES // 2) * 2 + lanes // (LANES // 2) if element is BF16 else lanes

    def _allocate(self, device: torch.device) -> Tensor:
        spec = self.spec
        shape = (spec.groups, -(-spec.outputs // LANES), 1 + spec.gated, spec.columns, LANES)
        data = in_huge_pages(torch.empty(shape, dtype=spec.stored, device=device))
        if spec.outputs % LANES:
            data[:, -1] = 0
        return data

    def write(self, group: int, row: int, block: Tensor) -> None:
        half, row = divmod(row, self._outputs)
        panels, block = self.data[group, :, half], block.to(self.data.dtype).contiguous()
        launch(_pack, panels, panels.stride(0), block, self._shape[1], row, *block.shape, self._lane_of)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.data[0, ids // LANES, 0, :, self._lane_of.to(ids.device)[ids % LANES]].to(self.dtype)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        count = x.shape[0]
        out = x.new_empty((count, self._outputs))
        return launch(_linear, out, x, count, 0 if bias is None else bias, self._shape, torch.get_num_threads())

    def experts(self, down: Matrix, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        assert isinstance(down, PanelMatrix)
        count, top_k = ids.shape
        groups, pairs = self.spec.groups, count * top_k
        middle, results = x.new_empty((pairs, self._outputs)), x.new_empty((pairs, down._outputs))
        tables = ids.new_empty(groups + 1 + 2 * pairs)
        routing = (ids, weights, count, top_k, groups, tables)
        out = x.new_empty((count, down._outputs))
        return launch(_experts, out, x, middle, results, *routing, self._shape, down._shape, torch.get_num_threads())


@kernel
def _pack(out: int, pitch: int, block: int, element: Any, first: int, rows: int, columns: int, lane_of: int) -> None:
    for left in range(0, columns, 64):  # a strip of a panel fits the first-level cache
        for row in range(first, first + rows):
            source = pointer(block, element) + (row - first) * columns
            lane = pointer(out, element) + (row // LANES * pitch + pointer(lane_of, I64)[row % LANES])
            for column in range(left, min(left + 64, columns)):
                lane[column * LANES] = source[column]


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
    down: Any,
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

    _product(threads, middle, x, address_of(sources), bounds, groups, 0, up)
    _product(threads, results, middle, 0, bounds, groups, 0, down)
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
def _cost(rows: int) -> int:
    """The time one panel takes, in rows: reading it from memory costs about as much as multiplying a few."""
    return rows + 3 if rows else 0


@threaded
def _product(
    share: int, shares: int, out: int, x: int, sources: int, bounds: Pointer, groups: int, bias: int, matrix: Any
) -> None:
    """Rows ``bounds[g]`` to ``bounds[g + 1]`` times group g. Each thread takes a run of panels of equal cost."""
    data, element, outputs, columns, halves = matrix
    panels = -(-outputs // LANES)
    row_bytes = address_of(pointer(0, element) + LANES)
    panel_bytes = columns * row_bytes
    work = 0
    for group in range(groups):
        work += _cost(bounds[group + 1] - bounds[group]) * panels
    begin, end = work * share // shares, work * (share + 1) // shares
    band = max(1, _INPUT_BYTES // (4 * columns * HEIGHT)) * HEIGHT
    sums, rows = stack(_BOTH_SUMS, F32), stack(HEIGHT, I64)

    done = 0
    for group in range(groups):
        cost = _cost(bounds[group + 1] - bounds[group])
        if cost == 0:
            continue
        mine = range(max(0, -((done - begin) // cost)), min(panels, -((done - end) // cost)))
        done += cost * panels
        for top in range(bounds[group], bounds[group + 1], band):
            bottom = min(top + band, bounds[group + 1])
            tiles = -(-(bottom - top) // HEIGHT)
            for panel in mine:
                at = data + (group * panels + panel) * halves * panel_bytes
                # Several tiles share out the fetching of the next panel, so memory is busy while they compute.
                pace = row_bytes // tiles
                ahead = at + (_AHEAD if tiles == 1 else halves * panel_bytes)
                for row in range(top, bottom, HEIGHT):
                    count = min(HEIGHT, bottom - row)
                    for r in range(count):
                        rows[r] = x + 4 * columns * (pointer(sources, I64)[row + r] if sources else row + r)
                    for half in range(halves):
                        weights = pointer(at + half * panel_bytes, element)
                        clear(sums + half * _SUMS)
                        accumulate(sums + half * _SUMS, rows, count, 0, columns, weights, LANES, ahead, pace)
                        ahead += pace * columns
                    _finish(pointer(out, F32) + row * outputs, sums, count, panel * LANES, outputs, halves, bias)


@routine
def _finish(out: Pointer, sums: Pointer, count: int, column: int, outputs: int, halves: int, bias: int) -> None:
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
            y = y / (splat(1) + exp(splat(0) - y)) * up
        store_some(out + (row * outputs + column), width, y)
