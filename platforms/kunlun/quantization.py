"""The layouts that the P800's operators want quantised weights in, and the products with each."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.platforms.kunlun import experts, operators
from polystage.platforms.kunlun.experts import Permutation
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.reference.quantization import ZERO_STEPS, QuantizedRows, QuantSpec, join_nibbles

_INT8_MAX, _INT4_MAX = 127, 7  # operators that take maxima take these times the scales
_GROUP_UNIT = 32
_TILE = 64  # outputs, which the dense weight-only layouts are padded to a multiple of
_DEQUANTIZED_FROM = 256  # rows of input, from which the vendor prefers a 16-bit product to its AWQ one
# What the vendor's server always passes. The wheel's own defaults are not known.
_PLAIN: dict[str, Any] = {"x_trans": False, "w_trans": True, "alpha": 1.0, "beta": 0.0, "x_max": None, "w_max": None}


class QuantMethod(ABC):
    """The weights of one matrix or stack. Inputs are contiguous matrices of the compute type, and not empty."""

    data: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    # [experts, outputs, groups]: what a group's weights exceed those that the operator sees by, summed over the group.
    offsets: Tensor | None = None

    def __init__(self, spec: MatrixSpec, dtype: torch.dtype, device: torch.device) -> None:
        assert isinstance(spec.stored, QuantSpec)
        self._spec, self._packing, self._dtype, self._device = spec, spec.stored, dtype, device
        self._width = min(spec.stored.width, spec.columns)
        self._groups = spec.columns // self._width
        # Most checkpoints leave them all zero. A graph that found them so would miss those of a later expert.
        self._has_offsets = spec.movable and not spec.stored.symmetric
        self._allocate()

    @abstractmethod
    def write(self, expert: int, row: int, block: QuantizedRows) -> None: ...

    @abstractmethod
    def dense(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    def only(self, rows: range, x: Tensor) -> Tensor:
        return self.dense(x, None)[:, rows.start : rows.stop].contiguous()

    def grouped(self, x: Tensor, permutation: Permutation, out: Tensor) -> None:
        """As ``experts.multiply``."""
        raise NotImplementedError

    def lookup(self, ids: Tensor) -> Tensor:
        steps, scales = self._rows(ids)
        weights = steps.unflatten(1, (self._groups, -1)) * scales.float()[..., None]
        if self.offsets is not None:
            weights += self.offsets[0].index_select(0, ids)[:, : self._groups, None].float() / self._width
        return weights.flatten(1).to(self._dtype)

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Their codes less the operator's zeros, and their [rows, groups] scales."""

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def _allocate_offsets(self) -> None:
        if not self._packing.symmetric:
            self.offsets = self._new(self._dtype, self._spec.groups, self._spec.rows, _padded(self._groups, 8))

    def _write_offsets(self, expert: int, row: int, block: QuantizedRows, zeros: Tensor | int) -> None:
        """``zeros`` are the operator's, which are whole numbers where the block's need not be."""
        assert block.zeros is not None
        offsets = (zeros - block.zeros / ZERO_STEPS) * block.scales.float() * self._width
        if self._has_offsets or offsets.any():
            assert self.offsets is not None
            self.offsets[expert, row : row + len(block), : self._groups].copy_(offsets.to(self._dtype))
            self._has_offsets = True

    def _means(self, x: Tensor) -> Tensor:
        """Of each group of inputs. Their product with the offsets is what the operator's lacks."""
        return F.pad(x.view(len(x), self._groups, -1).mean(2), (0, -self._groups % 8))


class W8A8(QuantMethod):
    """int8 with a scale for each row, times inputs that are rounded likewise."""

    def _allocate(self) -> None:
        self.data = self._new(torch.int8, self._spec.groups, self._spec.rows, self._spec.columns)
        self.scales = self._new(torch.float32, self._spec.groups, self._spec.rows, 1)

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        self.data[expert, row : row + len(block)].copy_(block.codes.view(torch.int8))
        self.scales[expert, row : row + len(block)].copy_(block.scales.float() * _INT8_MAX)

    def dense(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(slice(None), x, None if bias is None else bias.float())

    def only(self, rows: range, x: Tensor) -> Tensor:
        return self._product(slice(rows.start, rows.stop), x, None)

    def grouped(self, x: Tensor, permutation: Permutation, out: Tensor) -> None:
        codes, maxima = operators.rounded(x)
        given = {"x_perchannel_max": maxima, "w_perchannel_max": self.scales, "topk_ids": permutation.ids}
        experts.multiply(codes, self.data, permutation, out, **given)

    def _product(self, rows: slice, x: Tensor, bias: Tensor | None) -> Tensor:
        (codes, maxima), weights = operators.rounded(x), self.data[0, rows]
        out = x.new_empty(len(x), len(weights))
        given: dict[str, Any] = {"x": codes, "x_pc_max": maxima, "w": weights, "w_pc_max": self.scales[0, rows]}
        operators.call("matmul", out, out=out, bias=bias, **given, **_PLAIN)
        return out

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.data[0].index_select(0, ids), self.scales[0].index_select(0, ids) / _INT8_MAX


class W4A16(QuantMethod):
    """Signed int4 with no zeros, the low half of a byte first. Its operator is for experts, of which one will do."""

    def _allocate(self) -> None:
        self.data = self._new(torch.uint8, self._spec.groups, self._spec.rows, self._spec.columns // 2)
        self.scales = self._new(torch.float32, self._spec.groups, self._spec.rows, self._groups)
        self._allocate_offsets()

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        self.data[expert, row : row + len(block)].copy_(join_nibbles(block.codes ^ 8))
        self.scales[expert, row : row + len(block)].copy_(block.scales.float() * _INT4_MAX)
        self._write_offsets(expert, row, block, 8)

    def dense(self, x: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(len(x), self._spec.rows)
        self.grouped(x, experts.one_expert(x), out)
        return out if bias is None else out.add_(bias)

    def grouped(self, x: Tensor, permutation: Permutation, out: Tensor) -> None:
        maxima = {"x_perchannel_max": torch.ones_like(x, dtype=torch.float32), "w_perchannel_max": self.scales}
        experts.multiply(x, self.data.view(torch.int8), permutation, out, use_pack_int4=True, **maxima)
        if self.offsets is not None and self._has_offsets:
            experts.multiply(self._means(x), self.offsets, permutation, rest := torch.zeros_like(out))
            out += rest

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        pairs = self.data[0].index_select(0, ids) ^ 0x88
        codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
        return codes.float() - 8, self.scales[0].index_select(0, ids) / _INT4_MAX


class AwqInt4(QuantMethod):
    """Dense int4 with whole zeros, in float16. Codes and zeros run along the outputs, in tiles.

    A tile's byte i has output i in its high half, and output 32 + i in its low one.
    """

    zeros: Tensor

    def _allocate(self) -> None:
        outputs = _padded(self._spec.rows, _TILE)
        self.data = self._new(torch.uint8, self._spec.columns, outputs // 2)
        self.scales = self._new(torch.float16, self._groups, outputs)
        self.zeros = self._new(torch.uint8, self._groups, outputs // 2)
        self._allocate_offsets()

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        assert block.zeros is not None
        zeros, skipped = (block.zeros / ZERO_STEPS).round_().clamp_(max=15), row % _TILE
        for table, values in ((self.data, block.codes), (self.zeros, zeros.to(torch.uint8))):
            tiles = F.pad(values.T, (skipped, -(row + len(block)) % _TILE)).unflatten(1, (-1, 2, _TILE // 2))
            packed = (tiles[:, :, 0] << 4 | tiles[:, :, 1]).flatten(1).contiguous().to(self._device)
            table.narrow(1, (row - skipped) // 2, packed.shape[1]).bitwise_or_(packed)  # blocks may share a tile
        self.scales[:, row : row + len(block)].copy_(block.scales.T.half())
        self._write_offsets(expert, row, block, zeros)

    def dense(self, x: Tensor, bias: Tensor | None) -> Tensor:
        codes, zeros, outputs = self.data.view(torch.int32), self.zeros.view(torch.int32), self.scales.shape[1]
        if len(x) < _DEQUANTIZED_FROM:
            out = x.new_empty(len(x), outputs)
            given: dict[str, Any] = {"x": x, "w": codes, "scale": self.scales, "zeros": zeros, "out": out}
            operators.call("awq_gemm", x, **given, align_type=1, group_size=self._width)
        else:
            weight = x.new_empty(self._spec.columns, outputs)
            given = {"qweight": codes, "scales": self.scales, "zeros": zeros, "weight": weight}
            operators.call("awq_dequantize", x, **given, group_m=self._width, quant_type=0, align_type=1)
            out = x @ weight
        out = out[:, : self._spec.rows].contiguous()
        if self.offsets is not None and self._has_offsets:
            out += F.linear(self._means(x), self.offsets[0])
        return out if bias is None else out.add_(bias)

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        half = _TILE // 2
        places, high = ids // _TILE * half + ids % half, (ids % _TILE < half)[:, None]
        pairs = (table.index_select(1, places).T for table in (self.data, self.zeros))
        codes, zeros = (torch.where(high, each >> 4, each & 15).float() for each in pairs)
        steps = codes.unflatten(1, (self._groups, -1)) - zeros[..., None]
        return steps.flatten(1), self.scales.index_select(1, ids).T


class GptqInt8(QuantMethod):
    """Dense int8 in float16, as GPTQ's first format stores it: unsigned, and four inputs to a word."""

    zeros: Tensor

    def _allocate(self) -> None:
        outputs = _padded(self._spec.rows, _TILE)
        self.data = self._new(torch.int32, self._spec.columns // 4, outputs)
        self.scales = self._new(torch.float16, self._groups, outputs)
        self.zeros = self._new(torch.int32, self._groups, outputs // 4).fill_(0x7F7F7F7F)  # each byte is 128, less one

    def write(self, expert: int, row: int, block: QuantizedRows) -> None:
        self.data[:, row : row + len(block)].copy_((block.codes ^ 128).contiguous().view(torch.int32).T)
        self.scales[:, row : row + len(block)].copy_(block.scales.T.half())

    def dense(self, x: Tensor, bias: Tensor | None) -> Tensor:
        given = x, self.data, self.zeros, self.scales, self.data.new_empty(0), True, 8
        out: Tensor = operators.xspeedgate("gptq_gemm", x, *given, meta=lambda: x.new_empty(len(x), self.data.shape[1]))
        out = out[:, : self._spec.rows].contiguous()
        return out if bias is None else out.add_(bias)

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        words = self.data.index_select(1, ids).T.contiguous().view(-1)
        codes = words.view(torch.uint8).view(len(ids), self._spec.columns)
        return codes.float() - 128, self.scales.index_select(1, ids).T


def quant_method(spec: MatrixSpec, dtype: torch.dtype) -> type[QuantMethod] | None:
    """None if no operator reads such weights. The vendor has none for FP8, MXFP4 or weight-only int8 experts."""
    packing, stacked = spec.stored, spec.routed or spec.groups > 1
    if not isinstance(packing, QuantSpec) or dtype not in operators.HALVES:
        return None
    if packing.height > 1 or spec.groups > experts.MOST_EXPERTS:
        return None
    if packing.format == "int8" and packing.int8_inputs:
        return W8A8
    width = min(packing.width, spec.columns)
    if width % _GROUP_UNIT or spec.columns % width:
        return None
    if dtype == torch.float16 and not stacked:
        return {"int4": AwqInt4, "int8": GptqInt8}.get(packing.format)
    return W4A16 if packing.format == "int4" else None


def _padded(size: int, unit: int) -> int:
    return size + -size % unit
