"""Latent attention on Kunlun, on the reference's layout.

Prompts that are not sparse go to the reference, since the vendor's operator for them reads no cache. So does the
indexer, since the vendor's rounds its keys to eight bits.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.kunlun import operators
from polystage.platforms.reference.latent_attention import LatentCache
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.slot_mapping import rows_of, slots_of

_RANK, _ROPE, _BLOCK_SIZE = 512, 64, 64
_LONGEST = 131_072
_ROWS_AT_ONCE = 256


class _Index:
    """A batch, whose rows the operators take as sequences of their own. Each part is made when it is first wanted."""

    def __init__(self, layout: AttentionMetadata, block_size: int, device: torch.device) -> None:
        self._layout, self._block_size, self._device = layout, block_size, device
        self._owners, positions = rows_of(layout)
        self.host_lengths = torch.from_numpy((positions + 1).astype(np.int32))
        self.longest, self.decoding = int(positions.max()) + 1, bool((layout.counts == 1).all())

    @cached_property
    def plain(self) -> Any:
        return LatentCache.index(self._layout, self._block_size, self._device)

    @cached_property
    def slots(self) -> Tensor:
        return self._put(slots_of(self._layout, self._block_size))

    @cached_property
    def owners(self) -> Tensor:
        return self._put(self._owners)

    @cached_property
    def tables(self) -> Tensor:
        return self._put(self._layout.tables.astype(np.int32))

    @cached_property
    def lengths(self) -> Tensor:
        return self.host_lengths.to(self._device, non_blocking=True)

    def _put(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)


class KunlunLatentCache(LatentCache):
    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> _Index:
        return _Index(layout, block_size, device)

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
        sizes = (self.spec.rank, self.spec.rope, self.block_size) == (_RANK, _ROPE, _BLOCK_SIZE)
        taken = sizes and index.longest <= _LONGEST and (index.decoding or selected is not None)
        if not (taken and operators.takes(self.latents)):
            return super().attend(queries, query_ropes, latents, ropes, index.plain, scale, selected)
        cache = self.latents.view(-1, _BLOCK_SIZE, _RANK + _ROPE)
        operators.call("concat_and_cache_mla", cache, latents.contiguous(), ropes.contiguous(), index.slots, cache)
        out, joined = queries.new_zeros(queries.shape)[:, None], torch.cat([queries, query_ropes], -1)[:, None]
        if selected is None:
            inputs = joined, cache[:, None], None, index.tables, index.host_lengths, index.lengths
            # It is not a prompt, it is causal, and values have no size of their own.
            operators.call("paged_attention", out, out, *inputs, False, True, -1, _RANK, _ROPE, scale, q_r=joined)
        else:
            for top in range(0, len(out), _ROWS_AT_ONCE):
                rows = slice(top, top + _ROWS_AT_ONCE)
                self._sparse(out[rows], joined[rows], selected[rows], index, rows, scale)
        return out[:, 0]

    def _sparse(
        self, out: Tensor, queries: Tensor, positions: Tensor, index: _Index, rows: slice, scale: float
    ) -> None:
        slots = self._slots(index.tables[index.owners[rows]], positions.clamp(min=0).long())
        peaks, masses = (out.new_zeros(out.shape[:3], dtype=torch.float32) for _ in range(2))
        operators.call(
            "fwd_kvcache_mla",
            out,
            q_c=queries,
            kv_cache=self.latents,
            indices=slots.int().masked_fill_(positions < 0, -1)[:, None],
            kv_lod_cpu=index.host_lengths[rows],
            kv_lod_xpu=index.lengths[rows],
            max_seq_kv=index.longest,
            softmax_scale=scale,
            out=out,
            max_logits=peaks,
            p_sums=masses,
        )

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor, index: _Index, top_k: int) -> Tensor:
        return super().select(queries, weights, keys, index.plain, top_k)
