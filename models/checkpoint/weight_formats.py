"""How checkpoints store a matrix: unquantised, FP8, GPTQ or AWQ. Each reads any slice, as [outputs, inputs].

Their tensors are None when only the configs are known.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.checkpoint.tensors import StoredTensor
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference.quantization import ZERO_STEPS, QuantizedRows, QuantSpec, split_nibbles


@dataclass(slots=True)
class Unquantized:
    form: torch.dtype
    stored: StoredTensor | None = None
    transposed: bool = False  # the file has [inputs, outputs]

    def read(self, rows: range, columns: range) -> Tensor:
        assert self.stored is not None
        return self.stored.read(columns, rows).T if self.transposed else self.stored.read(rows, columns)


@dataclass(slots=True)
class Fp8:
    """e4m3 bytes, whatever type the header gives them, and a factor for each block."""

    form: QuantSpec
    codes: Unquantized
    scales: Unquantized
    height: int  # the rows that share a stored scale, which may be more than share one in ``form``
    divides: bool = False  # the stored scales are the factors' reciprocals

    @property
    def transposed(self) -> bool:
        return self.codes.transposed

    def read(self, rows: range, columns: range) -> QuantizedRows:
        width = self.form.cut(columns).width
        blocks, groups = _indices(rows) // self.height, _indices(columns[::width]) // self.form.width
        scales = _pick(self.scales.read, blocks, groups).float()
        codes = self.codes.read(rows, columns).view(torch.uint8)
        # NaN is 0xFF or 0x7F: the largest byte, unsigned or signed. No kernel decodes either.
        if codes.numpy().max() == 0xFF or codes.view(torch.int8).numpy().max() == 0x7F:
            raise _damaged(self.codes, "NaN")
        return QuantizedRows(
            "fp8", width, codes, _finite(scales.reciprocal_() if self.divides else scales, self.scales)
        )


@dataclass(slots=True)
class Int4:
    """GPTQ and AWQ: eight codes to an int32, and scales and zeros as [groups, outputs].

    A word of codes holds inputs in GPTQ, and outputs in AWQ. A word of zeros holds outputs. AWQ puts even ones first.
    """

    form: QuantSpec
    scales: Unquantized
    codes: StoredTensor | None = None
    zeros: StoredTensor | None = None
    order: StoredTensor | None = None  # GPTQ's g_idx: the group of each input
    awq: bool = False
    zero_offset: int = 0
    transposed = True

    def read(self, rows: range, columns: range) -> QuantizedRows:
        assert self.codes is not None
        width = self.form.cut(columns).width
        if self.awq:
            codes = self._unpack(self.codes.read(columns, _words(rows)), rows).T
        else:
            codes = self._unpack(self.codes.read(_words(columns), rows).T, columns)
        groups = self._groups(columns)[::width]
        scales, zeros = (_pick(read, _indices(rows), groups) for read in (self.scales.read, self._read_zeros))
        return QuantizedRows("int4", width, codes, _finite(scales, self.scales), zeros)

    def _groups(self, columns: range) -> Tensor:
        regular = _indices(columns) // self.form.width
        if self.order is None:
            return regular
        assert self.scales.stored is not None
        groups = self.order.read(range(1), columns)[0].long()
        if groups.min() < 0 or groups.max() >= self.scales.stored.shape[0]:
            raise PolystageError(f"{self.order.name} names groups that do not exist. Download the model again.")
        if self.form.width > 1 and not torch.equal(groups, regular):
            raise PolystageError(f"{self.order.name} is out of order. Set desc_act to true in config.json.")
        return groups

    def _read_zeros(self, rows: range, groups: range) -> Tensor:
        assert self.zeros is not None
        return ((self._unpack(self.zeros.read(groups, _words(rows)), rows).T + self.zero_offset) & 15) * ZERO_STEPS

    def _unpack(self, words: Tensor, wanted: range) -> Tensor:
        codes = split_nibbles(words.flatten().view(torch.uint8))
        if self.awq:
            codes = codes.view(-1, 2, 4).transpose(1, 2)
        return codes.reshape(len(words), -1).narrow(1, wanted.start % 8, len(wanted))


WeightFormat = Unquantized | Fp8 | Int4


def _finite(scales: Tensor, origin: Unquantized) -> Tensor:
    if not scales.isfinite().all():
        raise _damaged(origin, "a scale that is not finite")
    return scales


def _damaged(tensor: Unquantized, content: str) -> PolystageError:
    assert tensor.stored is not None
    name, file = tensor.stored.name, tensor.stored.path.name
    return PolystageError(f"{name} holds {content}, in {file}. Download the model again, or quantise it again.")


def _words(codes: range) -> range:
    return range(codes.start // 8, -(-codes.stop // 8))


def _indices(run: range) -> Tensor:
    return torch.arange(run.start, run.stop, run.step)


def _pick(read: Callable[[range, range], Tensor], rows: Tensor, columns: Tensor) -> Tensor:
    """These rows and columns of a table, reading only the rectangle that holds them."""
    down, across = (range(int(each.min()), int(each.max()) + 1) for each in (rows, columns))
    return read(down, across).index_select(0, rows - down.start).index_select(1, columns - across.start)
