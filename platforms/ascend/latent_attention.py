"""Latent attention on Ascend: the MLA mode of fused attention, the lightning indexer and sparse attention."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.ascend import operators
from polystage.platforms.ascend.paged_attention import Index
from polystage.platforms.reference.latent_attention import LatentCache, LatentCacheSpec
from polystage.platforms.reference.paged_attention import AttentionMetadata

_RANK, _ROPE, _INDEX_SIZE = 512, 64, 128
_MOST_HEADS, _MOST_INDEX_HEADS, _MOST_SELECTED = 128, 64, 2048


class _Index(Index):
    """The sparse operators take their lengths on the card, where fused attention takes them on the host."""

    @cached_property
    def extents(self) -> Tensor:
        """[2, sequences]: where each one's rows end in the batch, and its length."""
        return torch.from_numpy(self._extents()).to(self._device, non_blocking=True)

    def _extents(self) -> NDArray[np.int32]:
        return np.array([self._layout.counts.cumsum(), self.lengths], np.int32)

    def refill(self, layout: AttentionMetadata) -> None:
        super().refill(layout)
        self.extents.copy_(torch.from_numpy(self._extents()), non_blocking=True)


class AscendLatentCache(LatentCache):
    """The operators want all latents in one tensor and all rotary parts in another. Those share the reference's memory.

    A cache that they do not take is left wholly to the reference.
    """

    def __init__(
        self, spec: LatentCacheSpec, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(spec, blocks, block_size, dtype, device)
        sizes = (spec.rank, spec.rope) == (_RANK, _ROPE) and spec.heads <= _MOST_HEADS
        pages = block_size % 16 == 0 and block_size <= 1024 and blocks * block_size * _RANK < 1 << 31
        self._apart = None
        if dtype in operators.HALVES and sizes and pages:
            parts = self.latents.view(-1).split([len(self.latents) * _RANK, len(self.latents) * _ROPE])
            self._apart = [
                each.view(blocks, block_size, 1, size) for each, size in zip(parts, (_RANK, _ROPE), strict=True)
            ]

    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> _Index:
        return _Index(layout, block_size, device)

    @classmethod
    def fixed_index(cls, rows: int, blocks: int, block_size: int, device: torch.device) -> _Index:
        ones = np.ones(rows, np.int64)
        index = _Index(AttentionMetadata(ones - 1, ones, np.zeros((rows, blocks), np.int64)), block_size, device, True)
        index.tables = torch.zeros(rows, blocks, dtype=torch.int32, device=device)
        return index

    @classmethod
    def refill(cls, index: _Index, layout: AttentionMetadata, block_size: int) -> None:
        index.refill(layout)

    def attend(
        self,
        queries: Tensor,
        query_ropes: Tensor,
        latents: Tensor,
        ropes: Tensor,
        index: _Index,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        if self._apart is None:
            return super().attend(queries, query_ropes, latents, ropes, _plain(index, queries), scale, selected)
        cache, rope_cache = self._apart
        if index.fixed:  # its padding repeats a slot, which the fused write forbids
            cache.view(-1, _RANK).index_copy_(0, index.slots, latents)
            rope_cache.view(-1, _ROPE).index_copy_(0, index.slots, ropes)
        else:
            operators.store(latents[:, None].contiguous(), ropes[:, None].contiguous(), cache, rope_cache, index.slots)
        heads = self.spec.heads
        spare = (1 << (heads - 1).bit_length()) - heads  # the operators take a power of two
        queries, query_ropes = (F.pad(x, (0, 0, 0, spare)) if spare else x.contiguous() for x in (queries, query_ropes))
        if selected is None:
            return self._dense(queries, query_ropes, cache[:, :, 0], rope_cache[:, :, 0], index, scale)[:, :heads]
        if queries.is_meta:
            return torch.empty_like(queries)[:, :heads]
        out, *_ = operators.extension().npu_sparse_flash_attention(
            *(queries, cache, cache, selected[:, None], scale),
            query_rope=query_ropes,
            key_rope=rope_cache,
            block_table=index.tables,
            actual_seq_lengths_query=index.extents[0],
            actual_seq_lengths_kv=index.extents[1],
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=3,
            attention_mode=2,
        )
        return out[:, :heads]

    def _dense(
        self, queries: Tensor, query_ropes: Tensor, cache: Tensor, rope_cache: Tensor, index: _Index, scale: float
    ) -> Tensor:
        calls = index.calls(len(cache), ragged=True)
        if len(calls) > 1:
            _refuse_capture(index, queries)
        parts = [
            operators.attention(
                *(queries[call.rows], cache, cache),
                query_rope=query_ropes[call.rows],
                key_rope=rope_cache,
                block_table=call.tables,
                block_size=self.block_size,
                actual_seq_lengths=call.ends,
                actual_seq_lengths_kv=call.lengths,
                num_heads=queries.shape[1],
                num_key_value_heads=1,
                scale=scale,
                input_layout="TND",
                atten_mask=index.mask,
                sparse_mode=3,
            )[0]
            for call in calls
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor, index: _Index, top_k: int) -> Tensor:
        rows, heads, size = queries.shape
        if self._apart is None or size != _INDEX_SIZE or heads > _MOST_INDEX_HEADS or top_k > _MOST_SELECTED:
            return super().select(queries, weights, keys, _plain(index, queries), top_k)
        if queries.is_meta:
            return queries.new_empty((rows, top_k), dtype=torch.int32)
        self.index_keys.index_copy_(0, index.slots, keys)
        selected, _ = operators.extension().npu_lightning_indexer(
            *(queries.contiguous(), self.index_keys.view(-1, self.block_size, 1, size), weights.contiguous()),
            block_table=index.tables,
            actual_seq_lengths_query=index.extents[0],
            actual_seq_lengths_key=index.extents[1],
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=top_k,
            sparse_mode=3,
        )
        return selected[:, 0]


def _plain(index: _Index, queries: Tensor) -> Any:
    _refuse_capture(index, queries)
    return index.plain()


def _refuse_capture(index: _Index, queries: Tensor) -> None:
    if index.fixed and not queries.is_meta and operators.extension().npu.is_current_stream_capturing():
        raise NotImplementedError("Ascend's latent attention does not take this type, these sizes or so small a cache")
