"""Ascend's cache write and fused attention. Any one call can fall back to the reference, on the same cache."""

from typing import Any

import torch
from torch import Tensor

from polystage.platforms.ascend import operators
from polystage.platforms.ascend.attention_metadata import Call, CallLimits, Index, scale_cells
from polystage.platforms.ascend.releases import cann
from polystage.platforms.reference.kv_quantization import dequantize, quantize
from polystage.platforms.reference.paged_attention import AttentionMetadata, PagedKVCache

_RAGGED_HEAD_SIZES = (64, 128)  # those of the TND layout, which is documented for a paged cache from CANN 8.5
_LONGEST_DECODE = 262_144
_PAGED_SCALES = 5  # the antiquant mode with a scale for each position and head, found through the block table


class AscendKVCache(PagedKVCache):
    """It has the reference's layout, except that a block's scales are [heads, block size].

    The operator reads an int8 cache only for single queries. Longer runs attend with a 16-bit copy of their blocks.
    """

    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> Index:
        return Index(layout, block_size, device)

    @classmethod
    def fixed_index(cls, rows: int, blocks: int, block_size: int, device: torch.device) -> Index:
        return Index.empty(rows, blocks, block_size, device)

    @classmethod
    def refill(cls, index: Index, layout: AttentionMetadata, block_size: int) -> None:
        index.refill(layout)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        index: Index,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        ragged = self.spec.head_size in _RAGGED_HEAD_SIZES and cann() >= (8, 5)
        limits = CallLimits(len(self.keys) // self.block_size, ragged, self.spec.quantized, _LONGEST_DECODE)
        calls = index.calls(limits) if not softcap and self._takes(queries, index.decoding) else []
        if len(calls) != 1:
            index.refuse_capture(
                "Ascend's fused attention does not take this type, head size or size of cache, nor a soft-cap"
            )
        if not calls:
            return super().attend(queries, keys, values, index.plain(), scale, softcap, sinks)
        if sinks is not None and cann() < (8, 5):  # its graphs leave no room for the log-sum-exp
            index.refuse_capture("graphs of attention with sinks need CANN 8.5 or newer")

        self._store(keys.contiguous(), values.contiguous(), index)
        queries = queries.contiguous()
        parts = [self._call(queries[call.rows], call, index, scale, sinks, ragged) for call in calls]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _takes(self, queries: Tensor, decoding: bool) -> bool:
        (_, heads, size), kv_heads = queries.shape, self.spec.kv_heads
        if queries.dtype not in operators.HALVES or self.spec.dtype == "fp8" or heads > min(256, 64 * kv_heads):
            return False
        unit = 32 // self.keys.element_size()
        if size % unit or size > 512 or heads * size >= operators.LONGEST_AXIS or self.keys.numel() >= 1 << 31:
            return False
        return self.block_size <= 512 and self.block_size % (unit if decoding else 128) == 0

    def _store(self, keys: Tensor, values: Tensor, index: Index) -> None:
        if self.key_scales is not None and self.value_scales is not None:
            (keys, key_scales), (values, value_scales) = operators.quantize(keys), operators.quantize(values)
            cells = index.scale_cells(self.spec.kv_heads)
            operators.scatter(self.key_scales, cells, key_scales)
            operators.scatter(self.value_scales, cells, value_scales)
        operators.store(keys, values, self._blocks(self.keys), self._blocks(self.values), index.slots, index.fixed)

    def _call(
        self, queries: Tensor, call: Call, index: Index, scale: float, sinks: Tensor | None, ragged: bool
    ) -> Tensor:
        (rows, heads, _), window, ragged = queries.shape, self.spec.window, ragged and not call.decoding
        windowed = window and (index.fixed or window < index.longest)
        keys, values, options = self._operands(call, queries.dtype)
        if not call.decoding:
            band = {"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0}
            options.update(band if windowed else {"sparse_mode": 3}, atten_mask=index.mask)
        elif windowed:  # a band is ignored for a single query
            options.update(atten_mask=index.window_mask(window)[call.sequences])
        if sinks is not None:
            options.update(softmax_lse_flag=True)
        if ragged:
            options.update(actual_seq_lengths=call.ends)
        out, log_sums = operators.attention(
            queries if ragged else queries.view(len(call.ends), call.ends[0], -1),
            keys.flatten(2),
            values.flatten(2),
            input_layout="TND" if ragged else "BSH",
            block_table=call.tables,
            block_size=self.block_size,
            actual_seq_lengths_kv=call.lengths,
            num_heads=heads,
            num_key_value_heads=self.spec.kv_heads,
            scale=scale,
            **options,
        )
        if sinks is not None:  # a sink adds only to the softmax's denominator
            log_sums = (log_sums if ragged else log_sums.transpose(1, 2)).reshape(rows, heads, 1)
            out = (out.view(rows, heads, -1) * (log_sums - sinks[:, None]).sigmoid()).to(out.dtype)
        return out.view(rows, -1)

    def _operands(self, call: Call, dtype: torch.dtype) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The blocks of keys and of values that a call reads, and the options that say how."""
        keys, values = self._blocks(self.keys), self._blocks(self.values)
        if self.key_scales is None or self.value_scales is None:
            return keys, values, {}
        key_scales, value_scales = (
            each.view(len(keys), -1, self.block_size) for each in (self.key_scales, self.value_scales)
        )
        if (blocks := call.gathered) is None:
            options: dict[str, Any] = {"key_antiquant_scale": key_scales, "value_antiquant_scale": value_scales}
            return keys, values, options | {"key_antiquant_mode": _PAGED_SCALES, "value_antiquant_mode": _PAGED_SCALES}
        keys, values = (
            codes.index_select(0, blocks).to(dtype).mul_(scales.index_select(0, blocks).to(dtype).mT[..., None])
            for codes, scales in ((keys, key_scales), (values, value_scales))
        )
        return keys, values, {}

    def _blocks(self, cache: Tensor) -> Tensor:
        """[blocks, block size, heads, head size]"""
        return (cache.view(torch.int8) if self.spec.quantized else cache).unflatten(0, (-1, self.block_size))

    def _write(self, cache: Tensor, scales: Tensor | None, slots: Tensor, rows: Tensor) -> None:
        if scales is not None:
            rows, scales.view(-1)[self._cells(slots)] = quantize(rows, self.spec.dtype)
        super()._write(cache, None, slots, rows)

    def _read(self, cache: Tensor, scales: Tensor | None, slots: Tensor, dtype: torch.dtype) -> Tensor:
        rows = super()._read(cache, None, slots, dtype)
        if scales is None:
            return rows
        return dequantize(rows, scales.view(-1)[self._cells(slots)], self.spec.dtype).to(dtype)

    def _cells_of(self, slots: Tensor) -> list[tuple[Tensor, Any]]:
        places = super()._cells_of(slots)
        return places[:2] + [(scales.view(-1), self._cells(slots)) for scales, _ in places[2:]]

    def _cells(self, slots: Tensor) -> Tensor:
        return scale_cells(slots, self.spec.kv_heads, self.block_size)
