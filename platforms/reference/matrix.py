"""A weight matrix, or a stack of them, in the layout its kernels want."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

# The most weights that are copied at once when experts are gathered.
GATHERED_WEIGHTS = 1 << 26


@dataclass(frozen=True)
class MatrixSpec:
    rows: int  # outputs; a gated matrix counts its gate rows and its up rows
    columns: int  # inputs
    stored: torch.dtype  # the narrowest type that holds the checkpoint's values exactly
    groups: int = 1  # experts
    gated: bool = False  # rows are [gate; up], and a product is silu(gate) * up

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows


class Matrix:
    """Allocated empty, then filled with ``write``. Products take and give the compute type, ``dtype``."""

    decodes_natively: ClassVar[bool] = False  # packed weights are no slower than expanded ones

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device) -> None:
        self.spec = spec
        self.dtype = dtype
        self.data = self._allocate(device)

    def _allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.spec.groups, self.spec.rows, self.spec.columns, dtype=self.dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def format(self) -> str:
        """How the weights are held, as the plan names it."""
        return str(self.data.dtype).removeprefix("torch.")

    def write(self, group: int, row: int, block: Tensor) -> None:
        """Store the host tensor ``block``, [n, columns], from ``row`` on. It never spans gate and up rows."""
        self.data[group, row : row + len(block)].copy_(block.to(self.data.dtype))

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows ``ids``, as an embedding table gives them."""
        return self.data[0].index_select(0, ids)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """``x @ W.T + bias``, for contiguous ``x`` of [n, columns]."""
        return self._activate(F.linear(x, self.data[0], bias))

    def experts(self, down: "Matrix", x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Sum ``weights[i, j] * down[e](self[e](x[i]))`` over ``e = ids[i, j]``.

        Ids outside the groups belong to another rank and add nothing.
        """
        count, top_k = ids.shape
        groups = self.spec.groups
        # Each expert's rows are padded to whole tiles, so that every shape follows from the input's shape and
        # nothing is read back from the device.
        height = max(1, count * top_k // groups)
        tiles = min(count * top_k, groups + count * top_k // height)
        places, owners = _deal(ids.flatten(), groups, height, tiles)
        sources = torch.zeros(tiles * height + 1, dtype=torch.int64, device=x.device)
        sources[places] = torch.arange(count * top_k, device=x.device) // top_k
        sources = sources[:-1].view(tiles, height)

        results = x.new_zeros(tiles * height + 1, down.spec.outputs)
        by_tile = results[:-1].view(tiles, height, -1)
        stride = max(1, GATHERED_WEIGHTS // (self.spec.rows * self.spec.columns))
        for start in range(0, tiles, stride):
            part = slice(start, start + stride)
            by_tile[part] = down._batched(self._batched(x[sources[part]], owners[part]), owners[part])
        return (results[places].view(count, top_k, -1) * weights[..., None].to(x.dtype)).sum(1)

    def _batched(self, x: Tensor, owners: Tensor) -> Tensor:
        return self._activate(torch.bmm(x, self.data.index_select(0, owners).transpose(1, 2)))

    def _activate(self, y: Tensor) -> Tensor:
        if not self.spec.gated:
            return y
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate) * up


def _deal(ids: Tensor, groups: int, height: int, tiles: int) -> tuple[Tensor, Tensor]:
    """Give each id a row in a tile of its expert. Returns the rows, and the expert of each tile.

    Foreign ids all get the row after the last tile.
    """
    chosen = ids[:, None] == torch.arange(groups, device=ids.device)
    arrivals = chosen.cumsum(0, dtype=torch.int32)
    needed = (arrivals[-1] + height - 1) // height
    ends = needed.cumsum(0, dtype=torch.int32)
    places = ((arrivals - 1 + (ends - needed) * height) * chosen).sum(1)
    owners = (torch.arange(tiles, device=ids.device)[:, None] >= ends).sum(1).clamp(max=groups - 1)
    return torch.where(chosen.any(1), places, tiles * height), owners
