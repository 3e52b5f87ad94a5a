"""How checkpoints store a matrix: as floats, or as tables of codes, scales and zeros.

Each reads any slice, as [outputs, inputs]. Tensors and tables are None when only the configs are known.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from polystage.models.checkpoint.tensors import StoredTensor
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference.quantization import (
    BITS,
    ZERO_STEPS,
    QuantizedRows,
    QuantSpec,
    scale_values,
    split_nibbles,
)


class Table(Protocol):
    def read(self, rows: range, columns: range) -> Tensor: ...


@dataclass(slots=True)
class Unquantized:
    form: torch.dtype
    stored: StoredTensor | None = None
    transposed: bool = False  # the file has [inputs, outputs]

    def read(self, rows: range, columns: range) -> Tensor:
        assert self.stored is not None
        return self.stored.read(columns, rows).T if self.transposed else self.stored.read(rows, columns)


@dataclass(slots=True)
class Fp8Codes:
    """e4m3 bytes, whatever type the header gives them."""

    table: Unquantized

    def read(self, rows: range, columns: range) -> Tensor:
        codes = self.table.read(rows, columns).view(torch.uint8)
        # NaN is 0xFF or 0x7F: the largest byte, unsigned or signed. No kernel decodes either.
        if codes.numpy().max() == 0xFF or codes.view(torch.int8).numpy().max() == 0x7F:
            raise damaged(self.table, "NaN")
        return codes


@dataclass(slots=True)
class PackedCodes:
    """Codes of 4 or 8 bits, several to an element of the file with the first in its lowest bits. Each gives a byte."""

    stored: StoredTensor
    bits: int
    down: bool = False  # an element's codes are of successive rows of the file, not of successive columns
    transposed: bool = False
    even_first: bool = False  # AWQ's order within an element
    plus: int = 0  # added to each, modulo its range

    def read(self, rows: range, columns: range) -> Tensor:
        if self.transposed:
            rows, columns = columns, rows
        each, wanted = 8 * self.stored.dtype.itemsize // self.bits, rows if self.down else columns
        held = range(wanted.start // each, -(-wanted.stop // each))
        elements = self.stored.read(held, columns).T if self.down else self.stored.read(rows, held)
        codes = elements.flatten().view(torch.uint8)
        if self.bits == 4:
            codes = split_nibbles(codes)
        if self.even_first:
            codes = codes.view(-1, 2, 4).transpose(1, 2)
        codes = codes.reshape(len(elements), -1).narrow(1, wanted.start % each, len(wanted))
        return _wrapped(codes.T if self.down != self.transposed else codes, self.plus, self.bits)


@dataclass(slots=True)
class ByteCodes:
    """Signed codes of 4 or 8 bits, with a byte for each."""

    table: Unquantized
    bits: int
    plus: int = 0

    def read(self, rows: range, columns: range) -> Tensor:
        return _wrapped(self.table.read(rows, columns).view(torch.uint8), self.plus, self.bits)


@dataclass(slots=True)
class Scales:
    table: Unquantized
    form: torch.dtype  # as ``QuantSpec.scales``
    divides: bool = False  # the stored values are the factors' reciprocals

    def read(self, rows: range, columns: range) -> Tensor:
        stored = self.table.read(rows, columns)
        scales = scale_values(stored).reciprocal() if self.divides else scale_values(stored)
        if not scales.isfinite().all():
            raise damaged(self.table, "a scale that is not finite")
        return stored if self.form == torch.uint8 else scales.to(self.form)


@dataclass(slots=True)
class Quantized:
    """Its codes are as ``QuantizedRows`` has them. Without zeros, those of int4 are all 8."""

    form: QuantSpec
    transposed: bool = False  # how the file has the codes
    codes: Table | None = None
    scales: Table | None = None
    block: tuple[int, int] = (1, 1)  # the rows and columns that share a stored scale, which ``form`` may divide
    zeros: Table | None = None
    order: StoredTensor | None = None  # g_idx: the group of each input

    def read(self, rows: range, columns: range) -> QuantizedRows:
        assert self.codes and self.scales
        width = self.form.cut(columns).width
        blocks, groups = _indices(rows) // self.block[0], self._groups(columns)[::width]
        scales, zeros = _pick(self.scales, blocks, groups), None
        if self.zeros:
            wide = torch.uint8 if BITS[self.form.format] == 4 else torch.int16
            zeros = _pick(self.zeros, blocks, groups).to(wide) * ZERO_STEPS
        elif self.form.format == "int4":
            zeros = torch.full(scales.shape, 8 * ZERO_STEPS, dtype=torch.uint8)
        return QuantizedRows(self.form.format, width, self.codes.read(rows, columns), scales, zeros)

    def _groups(self, columns: range) -> Tensor:
        regular = _indices(columns) // self.block[1]
        if self.order is None:
            return regular
        groups = self.order.read(range(1), columns)[0].long()
        if groups.min() < 0 or groups.max() * self.block[1] >= self.order.shape[0]:
            raise PolystageError(f"{self.order.name} names groups that do not exist. Download the model again.")
        if self.form.width > 1 and not torch.equal(groups, regular):
            raise PolystageError(
                f"{self.order.name} is out of order. In config.json, set desc_act to true, or actorder to group."
            )
        return groups


WeightFormat = Unquantized | Quantized


def _wrapped(codes: Tensor, plus: int, bits: int) -> Tensor:
    return (codes + plus).bitwise_and_((1 << bits) - 1) if plus else codes


def damaged(table: Unquantized, content: str) -> PolystageError:
    assert table.stored is not None
    name, file = table.stored.name, table.stored.path.name
    return PolystageError(f"{name} holds {content}, in {file}. Download the model again, or quantise it again.")


def _indices(run: range) -> Tensor:
    return torch.arange(run.start, run.stop, run.step)


def _pick(table: Table, rows: Tensor, columns: Tensor) -> Tensor:
    """These rows and columns of a table, reading only the rectangle that holds them."""
    down, across = (range(int(each.min()), int(each.max()) + 1) for each in (rows, columns))
    return table.read(down, across).index_select(0, rows - down.start).index_select(1, columns - across.start)
