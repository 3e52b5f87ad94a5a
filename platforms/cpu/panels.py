"""Packing matrices into GEMM panels, each of which holds ``LANES`` rows side by side, and unpacking them.

A panel's last axis is ``LANES`` long, or half that for 4-bit codes, or one for a value that all its rows share.
"""

from typing import Any

import torch
from torch import Tensor

from polystage.platforms.cpu.jit import kernel, launch
from polystage.platforms.cpu.simd import BF16, F16, F32, I64, LANES, U8, pointer

ELEMENTS = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32, torch.uint8: U8}
HALF = LANES // 2
_IN_ORDER = torch.arange(LANES)
_PAIRED = _IN_ORDER % HALF * 2 + _IN_ORDER // HALF  # where each lane of bfloat16 goes
_STRIP = 64  # so much of a panel's depth fits the first-level cache


def put_rows(panels: Tensor, row: int, values: Tensor) -> None:
    """Store ``values``, [n, depth] with any strides, in [panels, depth, lanes] from ``row`` on."""
    places = (panels.stride(0), row, values, *values.shape, *values.stride())
    if panels.shape[-1] == 1:
        firsts = values[-row % LANES :: LANES]
        panels[..., 0].narrow(0, -(-row // LANES), len(firsts)).copy_(firsts)
    elif panels.shape[-1] == HALF:
        launch(_put_nibbles, panels, *places)
    else:
        launch(_put, panels, *places, ELEMENTS[panels.dtype], _PAIRED if panels.dtype == torch.bfloat16 else _IN_ORDER)


def take_rows(table: Tensor, panels: Tensor, lanes: Tensor) -> Tensor:
    """Rows of the first matrix in [groups, panels, halves, depth, lanes], as [n, depth]."""
    if table.shape[-1] == 1:
        return table[0, panels, 0, :, 0]
    if table.shape[-1] == HALF:
        return (table[0, panels, 0, :, lanes % HALF] >> (lanes // HALF * 4).to(torch.uint8)[:, None]) & 15
    return table[0, panels, 0, :, _PAIRED.to(lanes.device)[lanes] if table.dtype == torch.bfloat16 else lanes]


@kernel
def _put(
    out: int,
    pitch: int,
    first: int,
    values: int,
    rows: int,
    depth: int,
    down: int,
    across: int,
    element: Any,
    order: int,
) -> None:
    for left in range(0, depth, _STRIP):
        for row in range(first, first + rows):
            source = pointer(values, element) + (row - first) * down
            lane = pointer(out, element) + (row // LANES * pitch + pointer(order, I64)[row % LANES])
            for at in range(left, min(left + _STRIP, depth)):
                lane[at * LANES] = source[at * across]


@kernel
def _put_nibbles(out: int, pitch: int, first: int, values: int, rows: int, depth: int, down: int, across: int) -> None:
    for left in range(0, depth, _STRIP):
        for row in range(first, first + rows):
            source = pointer(values, U8) + (row - first) * down
            lane, shift = pointer(out, U8) + (row // LANES * pitch + row % HALF), row % LANES // HALF * 4
            for at in range(left, min(left + _STRIP, depth)):
                lane[at * HALF] = lane[at * HALF] & (0xF0 >> shift) | source[at * across] << shift
