"""Quantised weights in the layouts that torch_npu's matmuls read, so that none is ever dequantised in memory.

K counts a matrix's inputs and N its outputs. Experts' tensors have a leading axis, which a dense matrix's lack:
torch_npu goes by the shape that a tensor was allocated in, and not only by that of the view that it is given.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from polystage.platforms.ascend import matmul_operators
from polystage.platforms.ascend.matmul_operators import MOST_EXPERTS
from polystage.platforms.ascend.operators import HALVES, LONGEST_AXIS
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.reference.quantization import ZERO_STEPS, QuantizedRows, QuantSpec, join_nibbles

_GROUP_UNIT = 32
_WORD = 8  # int4 codes in an int32
_SIGN = 8  # flipping this bit of an int4 code gives the code less eight, in two's complement
_NZ_TILE = 16, 32  # of int8


def allocate(spec: MatrixSpec, dtype: torch.dtype, device: torch.device) -> "PackedWeights | None":
    """None if no operator takes such a matrix."""
    packing = spec.stored
    if not isinstance(packing, QuantSpec) or packing.format not in ("int8", "int4") or dtype not in HALVES:
        return None
    if spec.columns > LONGEST_AXIS or (spec.routed and (spec.rows > LONGEST_AXIS or spec.groups > MOST_EXPERTS)):
        return None
    group = min(packing.width, spec.columns)
    if spec.routed and group < spec.columns:
        group = math.gcd(group, spec.columns)  # the grouped matmul has no short last group
    if group < spec.columns and group % _GROUP_UNIT:
        return None
    kind: type[PackedWeights]
    if packing.format == "int4":
        kind = Int4Weights
    elif group == spec.columns and packing.int8_inputs:
        kind = W8A8Weights
    else:
        kind = SplitInt8Weights if spec.routed and group < spec.columns else Int8Weights
    return kind(spec, dtype, device, group) if kind.takes(spec) else None


class PackedWeights(ABC):
    """A weight is ``(code + offset) * scale``, where ``group`` inputs of one output share a scale and an offset."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device, group: int) -> None:
        self.spec, self.dtype, self.device, self.group = spec, dtype, device, group

    @staticmethod
    def takes(spec: MatrixSpec) -> bool:
        return True

    @property
    def rewrite_bytes(self) -> int:
        """As ``Matrix.rewrite_bytes``: one expert is transposed."""
        return self.codes.nbytes // self.spec.groups

    @abstractmethod
    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        """As ``Matrix.write``."""

    @abstractmethod
    def lookup(self, ids: Tensor) -> Tensor:
        """As ``Matrix.lookup``."""

    @abstractmethod
    def product(self, x: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        """``x @ W[rows].T + bias``, for no more rows than an operator takes. The bias is that of those rows."""

    @abstractmethod
    def grouped_product(self, x: Tensor, counts: Tensor, bias: Tensor | None) -> Tensor:
        """As ``matmul_operators.grouped_product``."""

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty((self.spec.groups, *shape) if self.spec.routed else shape, dtype=dtype, device=self.device)

    def _own(self, table: Tensor, expert: int) -> Tensor:
        return table[expert] if self.spec.routed else table

    def _store_transposed(self, table: Tensor, expert: int, row: int, block: Tensor) -> None:
        """Rows are copied in whole, which is far quicker than as columns, and transposed when the last has come."""
        target = self._own(table, expert)
        staged = target.view(target.mT.shape)
        staged[row : row + len(block)].copy_(block.to(table.dtype))
        if row + len(block) == len(staged):
            target.copy_(staged.T.clone(memory_format=torch.contiguous_format))

    def _per_input(self, table: Tensor) -> Tensor:
        """From [rows, groups] to [rows, K]."""
        return table[:, :, None].expand(-1, -1, self.group).flatten(1)[:, : self.spec.columns]

    @property
    def _group_size(self) -> int:
        return self.group if self.group < self.spec.columns else 0


class Int8Weights(PackedWeights):
    """[N, K], passed transposed, so that an embedding's rows stay whole. Experts must have one group."""

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device, group: int) -> None:
        super().__init__(spec, dtype, device, group)
        self.codes = self._empty(torch.int8, spec.rows, spec.columns)
        self.scales = self._empty(dtype, spec.rows, -(-spec.columns // group))

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        rows = slice(row, row + len(block))
        self._own(self.codes, expert)[rows].copy_(block.codes.view(torch.int8))
        self._own(self.scales, expert)[rows].copy_(block.scales.to(self.dtype))

    def lookup(self, ids: Tensor) -> Tensor:
        return self.codes.index_select(0, ids).to(self.dtype) * self._per_input(self.scales.index_select(0, ids))

    def product(self, x: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        codes, scales = self.codes[rows].T, self.scales[rows].T
        return matmul_operators.quantised_product(x, codes, scales, None, bias, self._group_size)

    def grouped_product(self, x: Tensor, counts: Tensor, bias: Tensor | None) -> Tensor:
        scales = self.scales.squeeze(2)
        return matmul_operators.grouped_product(x, self.codes.mT, counts, bias, (scales, torch.zeros_like(scales)))


class W8A8Weights(PackedWeights):
    """[K, N] with a scale for each output, in the NZ format if that needs no padding. Inputs are rounded to int8."""

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device, group: int) -> None:
        super().__init__(spec, dtype, device, group)
        self.codes = self._empty(torch.int8, spec.columns, spec.rows)
        self.scales = self._empty(dtype if spec.routed and dtype == torch.bfloat16 else torch.float32, spec.rows)
        self._tiled = spec.columns % _NZ_TILE[0] == spec.rows % _NZ_TILE[1] == 0 and spec.rows <= LONGEST_AXIS
        self._nz = False
        self._rewritten: Tensor | None = None  # all the codes in ND, while an expert of an NZ tensor is replaced

    @property
    def rewrite_bytes(self) -> int:
        return 2 * self.codes.nbytes if self._tiled else super().rewrite_bytes

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        spec, end = self.spec, row + len(block)
        if self._nz and not row:
            self._rewritten = self._in_nd()
        codes = self.codes if self._rewritten is None else self._rewritten
        self._store_transposed(codes, expert, row, block.codes.view(torch.int8))
        self._own(self.scales, expert)[row:end].copy_(block.scales[:, 0].to(self.scales.dtype))
        if self._nz and end == spec.rows:
            self.codes.copy_(matmul_operators.to_nz(codes))  # between whole NZ tensors, it copies the bytes
            self._rewritten = None
        elif self._tiled and (expert + 1, end) == (spec.groups, spec.rows):
            self.codes, self._nz = matmul_operators.to_nz(codes), True

    def lookup(self, ids: Tensor) -> Tensor:
        return (self._in_nd().index_select(1, ids) * self.scales.index_select(0, ids)).T.to(self.dtype).contiguous()

    def product(self, x: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        codes = self.codes if rows.stop - rows.start == self.spec.rows else self._in_nd()[:, rows].contiguous()
        return matmul_operators.integer_product(x, codes, self.scales[rows], bias)

    def grouped_product(self, x: Tensor, counts: Tensor, bias: Tensor | None) -> Tensor:
        y = matmul_operators.grouped_integer_product(x, self.codes, counts, self.scales)
        if bias is None:
            return y
        # The operator's own bias is an integer, added before a token's scale.
        ends = counts[:-1].cumsum(0, dtype=torch.int32)
        return y.add_(bias.index_select(0, (torch.arange(len(y), device=y.device)[:, None] >= ends).sum(1)))

    def _in_nd(self) -> Tensor:
        """An NZ tensor cannot be sliced, so this copies it all. In a step, only W8A8 embeddings and heads need it."""
        return matmul_operators.to_nd(self.codes) if self._nz else self.codes


class Int4Weights(PackedWeights):
    """[K, N / 8] words of signed codes, with scales and offsets of [groups, N].

    Transposed words would do only for a whole dense matrix, and for experts only from CANN 9.0.
    """

    _DEPTH = 1  # codes for each weight

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device, group: int) -> None:
        super().__init__(spec, dtype, device, group)
        self.codes = self._empty(torch.int32, self._DEPTH * spec.columns, spec.rows // _WORD)
        self.scales = self._empty(dtype, self._DEPTH * -(-spec.columns // group), spec.rows)
        self.offsets: Tensor = torch.empty_like(self.scales)
        self._left_over: Tensor | None = None  # the codes of a block's last rows, which did not fill a word

    @staticmethod
    def takes(spec: MatrixSpec) -> bool:
        return spec.rows % _WORD == 0

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        assert block.zeros is not None
        sources = torch.arange(0, block.codes.shape[1], self.group) // block.width
        self._write(expert, row, block.codes, block.scales[:, sources], block.zeros[:, sources] / ZERO_STEPS)

    def _write(self, expert: int, row: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """A weight is ``(code - zero) * scale``, for codes from 0 to 15."""
        self._store_transposed(self.scales, expert, row, scales)
        self._store_transposed(self.offsets, expert, row, _SIGN - zeros)  # eight bits, which either type holds
        codes = codes if self._left_over is None else torch.cat([self._left_over, codes])
        whole = len(codes) // _WORD * _WORD
        self._left_over = codes[whole:].clone() if whole < len(codes) else None
        if whole:
            pairs = join_nibbles((codes[:whole] ^ _SIGN).unflatten(0, (-1, _WORD)).mT)
            self._store_transposed(self.codes, expert, row // _WORD, pairs.contiguous().view(torch.int32)[..., 0])

    def lookup(self, ids: Tensor) -> Tensor:
        pairs = self.codes.view(torch.uint8).index_select(1, ids // 2).T
        codes = (torch.where(ids[:, None] % 2 == 0, pairs & 15, pairs >> 4) ^ _SIGN).to(self.dtype) - _SIGN
        scales, offsets = (self._per_input(each.index_select(1, ids).T) for each in (self.scales, self.offsets))
        return ((codes.float() + offsets) * scales).to(self.dtype).contiguous()

    def product(self, x: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        first, end = rows.start // _WORD, -(-rows.stop // _WORD)
        scales, offsets = (each[:, first * _WORD : end * _WORD].contiguous() for each in (self.scales, self.offsets))
        codes = self.codes[:, first:end].contiguous()
        y = matmul_operators.quantised_product(x, codes, scales, offsets, bias, self._group_size)
        return y.narrow(1, rows.start % _WORD, rows.stop - rows.start)

    def grouped_product(self, x: Tensor, counts: Tensor, bias: Tensor | None) -> Tensor:
        tables = self.scales.squeeze(1), self.offsets.squeeze(1)
        return matmul_operators.grouped_product(x, self.codes, counts, bias, tables)


class SplitInt8Weights(Int4Weights):
    """Experts in int8 with groups, which the grouped matmul takes only for int4.

    A code is 16 times its high half plus its low half. So all the high halves, with 16 times the scales, and then all
    the low ones make an int4 matrix of 2 K inputs. Given each input twice, it has exactly the same product.
    """

    _DEPTH = 2

    @staticmethod
    def takes(spec: MatrixSpec) -> bool:
        return Int4Weights.takes(spec) and 2 * spec.columns <= LONGEST_AXIS

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        scales = block.scales[:, torch.arange(0, self.spec.columns, self.group) // block.width].float()
        codes = torch.cat([(block.codes >> 4) ^ _SIGN, block.codes & 15], 1)
        zeros = torch.cat([torch.full_like(scales, _SIGN), torch.zeros_like(scales)], 1)
        self._write(expert, row, codes, torch.cat([16 * scales, scales], 1), zeros)

    def grouped_product(self, x: Tensor, counts: Tensor, bias: Tensor | None) -> Tensor:
        return super().grouped_product(torch.cat([x, x], 1), counts, bias)
