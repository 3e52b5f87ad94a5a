"""A weight matrix, or a stack of them, in the layout its kernels want."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.platforms.reference.activation import SILU, Activation
from polystage.platforms.reference.quantization import QuantizedRows, QuantSpec, join_nibbles, split_nibbles

# The most weights that are copied at once when experts are gathered or codes are decoded.
GATHERED_WEIGHTS = 1 << 26


class MatrixVariant(NamedTuple):
    """What decides which variant of a kernel a matrix needs."""

    stored: torch.dtype | QuantSpec
    routed: bool

    @property
    def int8_inputs(self) -> bool:
        return isinstance(self.stored, QuantSpec) and self.stored.int8_inputs


@dataclass(frozen=True)
class MatrixSpec:
    rows: int  # outputs; a gated matrix counts its gate rows and its up rows
    columns: int  # inputs
    stored: torch.dtype | QuantSpec  # a type is the narrowest that holds the checkpoint's values exactly
    groups: int = 1  # experts
    gated: bool = False  # rows are [gate; up], and a product is ``activation(gate, up)``
    routed: bool = False  # it is used through ``experts``
    activation: Activation = SILU
    movable: bool = False  # once it is complete, any group may be written again

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    @property
    def form(self) -> MatrixVariant:
        return MatrixVariant(self.stored, self.routed)


class Matrix:
    """Allocated empty, then filled with ``write``. Products take and give the compute type, ``dtype``."""

    exact: ClassVar[bool] = False  # float32 keeps all its bits, which a vendor's product may not

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device) -> None:
        self.spec = spec
        self.dtype = dtype
        self.packing = spec.stored if isinstance(spec.stored, QuantSpec) else None
        self.data, self.scales, self.zeros = self._allocate(device)
        # [rows], or [groups, rows] if routed. It is added to each product but those of ``only``.
        self.bias: Tensor | None = None

    def _allocate(self, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Room for the weights or their codes, and for the scales and zeros if there are any."""
        groups, rows, columns, packing = self.spec.groups, self.spec.rows, self.spec.columns, self.packing
        if packing is None:
            return torch.empty(groups, rows, columns, dtype=self.dtype, device=device), None, None
        narrow, blocks = packing.narrow, (groups, -(-rows // packing.height), -(-columns // packing.width))
        return (
            torch.empty(groups, rows, -(-columns // 2) if narrow else columns, dtype=torch.uint8, device=device),
            torch.empty(blocks, dtype=packing.scales, device=device),
            torch.empty(blocks, dtype=torch.uint8, device=device) if packing.has_zeros else None,
        )

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.data, self.scales, self.zeros) if each is not None)

    @property
    def rewrite_bytes(self) -> int:
        """The further memory that it takes on its device while a group is written again."""
        return 0

    @property
    def format(self) -> str:
        """How the weights are held, as the plan names it."""
        return self.packing.format if self.packing else str(self.data.dtype).removeprefix("torch.")

    @property
    def native(self) -> bool:
        """Whether a kernel reads the weights as they are held. If not, each product decodes them first."""
        return self.packing is None

    def write(self, group: int, row: int, block: Tensor | QuantizedRows) -> None:
        """Store ``block``, [n, columns] on the host, from ``row`` on. It never spans gate and up rows.

        It is packed if this matrix is, and then the rows that share a scale here have the same one in it. Each row is
        written once, and in order of group and row, since a platform may rearrange what is complete. If
        it is ``movable``, a whole group may then be written again in the same order, and no address changes.
        """
        if isinstance(block, QuantizedRows):
            assert self.packing
            height = self.packing.height
            for table, given in ((self.scales, block.scales), (self.zeros, block.zeros)):
                if table is not None and given is not None:
                    firsts = given[-row % height :: height]
                    table[group].narrow(0, -(-row // height), len(firsts)).copy_(firsts)
            block = join_nibbles(block.codes) if self.packing.narrow else block.codes
        self.data[group, row : row + len(block)].copy_(block.to(self.data.dtype))

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows ``ids``, as an embedding table gives them."""
        found = self.data[0].index_select(0, ids)
        if self.packing is None:
            return found
        blocks = ids // self.packing.height
        return self._decode(found, lambda table: table[0].index_select(0, blocks))

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """``x @ W.T + bias``, for contiguous ``x`` of [n, columns]. The bias defaults to the matrix's own."""
        return self._product(x, self.bias if bias is None else bias)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.packing is None:
            return self._activate(F.linear(x, self.data[0], bias))
        y = self._decoding_product(x, 1, lambda table: table[0])
        return self._activate(y if bias is None else y.add_(bias))

    def only(self, rows: range, x: Tensor) -> Tensor:
        """``x @ W[rows].T`` for a matrix that is not gated, at the cost of those rows."""
        if self.packing is None:
            return F.linear(x, self.data[0, rows.start : rows.stop])
        skip = rows.start % self.packing.height
        return self._decoding_product(x, 1, lambda table: table[0], range(rows.start - skip, rows.stop))[:, skip:]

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
        places, owners = _sort_by_expert(ids.flatten(), groups, height, tiles)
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
        if self.packing is None:
            y = torch.bmm(x, self.data.index_select(0, owners).transpose(1, 2))
        else:
            y = self._decoding_product(x, len(owners), lambda table: table.index_select(0, owners))
        return self._activate(y if self.bias is None else y.add_(self.bias.index_select(0, owners)[:, None]))

    def _decoding_product(
        self, x: Tensor, count: int, choose: Callable[[Tensor], Tensor], rows: range | None = None
    ) -> Tensor:
        """``x`` times the ``count`` groups that ``choose`` takes from a table, decoding some rows at a time.

        ``rows``, if not all, start where a scale does.
        """
        assert self.packing
        height, rows = self.packing.height, rows or range(self.spec.rows)
        step = max(1, GATHERED_WEIGHTS // (count * self.spec.columns * height)) * height

        def product(top: int) -> Tensor:
            bottom = min(top + step, rows.stop)
            codes = choose(self.data[:, top:bottom])

            def per_row(table: Tensor) -> Tensor:
                blocks = choose(table[:, top // height : -(-bottom // height)]).unsqueeze(-2)
                return blocks.expand(*blocks.shape[:-2], height, -1).flatten(-3, -2)[..., : codes.shape[-2], :]

            return x @ self._decode(codes, per_row).mT

        parts = [product(top) for top in rows[::step]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _decode(self, codes: Tensor, per_row: Callable[[Tensor], Tensor]) -> Tensor:
        """The weights for some rows of ``data``. ``per_row`` takes those rows' entries from the scales or zeros."""
        assert self.packing and self.scales is not None
        zeros = None if self.zeros is None else per_row(self.zeros)
        if self.packing.narrow:
            codes = split_nibbles(codes)[..., : self.spec.columns]
        return (
            QuantizedRows(self.format, self.packing.width, codes, per_row(self.scales), zeros).decode().to(self.dtype)
        )

    def _activate(self, y: Tensor) -> Tensor:
        return self.spec.activation(*y.chunk(2, dim=-1)) if self.spec.gated else y


def _sort_by_expert(ids: Tensor, groups: int, height: int, tiles: int) -> tuple[Tensor, Tensor]:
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
