"""Matmuls on the P800: fused SwiGLU, and W8A8 products for dense layers and experts."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from polystage.platforms.kunlun import operators
from polystage.platforms.reference.activation import SILU
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.reference.quantization import QuantizedRows

_LARGEST_CODE = 127
_SORTING_BLOCKS = 12
# What the vendor's server always passes. The wheel's own defaults are not known.
_PLAIN_PRODUCT = {"x_trans": False, "w_trans": True, "alpha": 1.0, "beta": 0.0, "x_max": None, "w_max": None}
_PLAIN_EXPERTS = {"scale_n": 0, "scale_k": 0, "use_pack_int4": False, "sort_mode": True} | dict.fromkeys(
    ("act", "topk_w", "bias", "tgemm_type", "tweight_type")
)


class KunlunMatrix(Matrix):
    """It has the reference's layout. The W8A8 operators take maxima, so there ``scales`` holds 127 times each scale."""

    @property
    def native(self) -> bool:
        return self.packing is None or self._rounds_inputs

    @property
    def _rounds_inputs(self) -> bool:
        return self.spec.form.int8_inputs and self.dtype in operators.HALVES

    def write(self, group: int, row: int, block: Tensor | QuantizedRows) -> None:
        if self._rounds_inputs and isinstance(block, QuantizedRows):
            block = dataclasses.replace(block, scales=block.scales * _LARGEST_CODE)
        super().write(group, row, block)

    def only(self, rows: range, x: Tensor) -> Tensor:
        if not (self._rounds_inputs and len(x)):
            return super().only(rows, x)
        return self._integer_product(slice(rows.start, rows.stop), x, None)

    def experts(self, down: Matrix, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if not (len(x) and isinstance(down, KunlunMatrix) and self._groupable and down._groupable):
            return super().experts(down, x, ids, weights)
        # The operators cannot skip a row, so other ranks' rows are spread over these experts and given no weight.
        groups = self.spec.groups
        weights = weights.float().masked_fill((ids < 0) | (ids >= groups), 0)
        ids = (ids % groups).to(torch.int32).contiguous()
        tallies, counts, edges = (ids.new_zeros(shape) for shape in ((_SORTING_BLOCKS, groups), groups, groups + 1))
        rows, places = x.new_empty(ids.numel(), x.shape[1]), ids.new_zeros(ids.numel())
        operators.call("gen_block_statistic", x, ids, tallies)
        operators.call("moe_pre_sorted", x, x.contiguous(), ids, tallies, rows, places, counts, edges)
        rows = self._grouped_product(rows, ids, places, edges)
        rows = down._grouped_product(rows, ids, places, edges).unflatten(0, ids.shape)
        out = x.new_empty(len(x), down.spec.outputs)
        operators.call("moe_post", x, rows, places.view(ids.shape), weights, torch.ones_like(weights), out)
        return out

    @property
    def _groupable(self) -> bool:
        return self._rounds_inputs and self.bias is None

    def _grouped_product(self, rows: Tensor, ids: Tensor, places: Tensor, edges: Tensor) -> Tensor:
        (codes, maxima), y = _rounded(rows), rows.new_empty(*ids.shape, self.spec.rows)
        operators.call(
            "moe_fc",
            y,
            x=codes,
            x_perchannel_max=maxima,
            weight=self.data.view(torch.int8),
            w_perchannel_max=self.scales,
            sorted_tokens_num_lod=edges,
            sorted_tokens_idx=places,
            moe_topk=ids.shape[1],
            topk_ids=ids,
            y=y,
            **_PLAIN_EXPERTS,
        )
        return self._activate(y.flatten(0, 1))

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not (self._rounds_inputs and len(x)):
            return super()._product(x, bias)
        return self._activate(self._integer_product(slice(None), x, bias))

    def _integer_product(self, rows: slice, x: Tensor, bias: Tensor | None) -> Tensor:
        assert self.scales is not None
        (codes, maxima), weights = _rounded(x.flatten(0, -2)), self.data[0, rows].view(torch.int8)
        out, bias = x.new_empty(len(codes), len(weights)), None if bias is None else bias.float()
        given = {"x": codes, "x_pc_max": maxima, "w": weights, "w_pc_max": self.scales[0, rows], "bias": bias}
        operators.call("matmul", out, out=out, **given, **_PLAIN_PRODUCT)
        return out.view(*x.shape[:-1], -1)

    def _decode(self, codes: Tensor, per_row: Callable[[Tensor], Tensor]) -> Tensor:
        return super()._decode(
            codes, (lambda table: per_row(table) / _LARGEST_CODE) if self._rounds_inputs else per_row
        )

    def _activate(self, y: Tensor) -> Tensor:
        if not self.spec.gated or self.spec.activation != SILU or not operators.takes(y):
            return super()._activate(y)
        out = y.new_empty(*y.shape[:-1], self.spec.outputs)
        operators.call("swiglu", y, x=y.view(-1, self.spec.rows), y=out.view(-1, self.spec.outputs))
        return out


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in int8, and its largest magnitude."""
    codes, maxima = x.new_empty(x.shape, dtype=torch.int8), x.new_empty((len(x), 1), dtype=torch.float32)
    operators.call("quant2d", x, x=x.contiguous(), y=codes, max=maxima, force_sdnn=True)
    return codes, maxima
