"""Kunlun's cache write and paged attention. Its cache is [blocks, heads, block size, head size]."""

import math
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.kunlun import operators
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec, PagedKVCache
from polystage.platforms.slot_mapping import slots_of

_HEAD_SIZES = (64, 128)
_BLOCK_SIZES = (16, 64, 128)
_LONGEST = 131_072


class _BySlot:
    """Such a cache, indexed as the reference indexes its own, so that any one call can fall back to that."""

    def __init__(self, cache: Tensor) -> None:
        self._positions, self._block_size = cache.transpose(1, 2), cache.shape[2]

    def __getitem__(self, slots: Tensor) -> Tensor:
        return self._positions[slots // self._block_size, slots % self._block_size]

    def __setitem__(self, slots: Tensor, rows: Tensor) -> None:
        self._positions[slots // self._block_size, slots % self._block_size] = rows


class _Index:
    """A batch. Each part is made when a layer first asks for it."""

    def __init__(self, layout: AttentionMetadata, block_size: int, device: torch.device) -> None:
        self._layout, self._block_size, self._device = layout, block_size, device
        self._lengths = layout.starts + layout.counts
        self.longest = int(self._lengths.max())
        self.decoding = bool((layout.counts == 1).all())

    @cached_property
    def plain(self) -> Any:
        return PagedKVCache.index(self._layout, self._block_size, self._device)

    @cached_property
    def slots(self) -> Tensor:
        return self._put(slots_of(self._layout, self._block_size))

    @cached_property
    def for_decode(self) -> dict[str, Tensor]:
        return self._arguments("block_tables", context_lens=self._lengths)

    @cached_property
    def for_prefill(self) -> dict[str, Tensor]:
        rows, contexts = (np.cumsum([0, *each]) for each in (self._layout.counts, self._lengths))
        return self._arguments("block_table", context_qlen_lod=rows, context_kvlen_lod=contexts)

    def _arguments(self, table: str, **lengths: NDArray[np.int64]) -> dict[str, Tensor]:
        """An operator takes each list of lengths twice, on the host and on the card."""
        found = {table: self._put(self._layout.tables)}
        for name, values in lengths.items():
            found |= {f"{name}_cpu": torch.from_numpy(values.astype(np.int32)), f"{name}_xpu": self._put(values)}
        return found

    def _put(self, values: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self._device, non_blocking=True)


class KunlunKVCache(PagedKVCache):
    """A cache that the operators will never take keeps the reference's layout."""

    def __init__(
        self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        halves = dtype in operators.HALVES and not spec.quantized
        self._fused = halves and spec.head_size in _HEAD_SIZES and block_size in _BLOCK_SIZES
        super().__init__(spec, blocks, block_size, dtype, device)
        self._tensors = super().tensors
        if self._fused:
            self.keys, self.values = (cast(Tensor, _BySlot(each)) for each in self._tensors)

    @property
    def tensors(self) -> list[Tensor]:
        return self._tensors

    def _shapes(self, blocks: int) -> list[tuple[int, ...]]:
        if not self._fused:
            return super()._shapes(blocks)
        return [(blocks, self.spec.kv_heads, self.block_size, self.spec.head_size)] * 2

    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> _Index:
        return _Index(layout, block_size, device)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        index: _Index,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if not self._fused or softcap or index.longest > _LONGEST:
            return super().attend(queries, keys, values, index.plain, scale, softcap, sinks)
        key_cache, value_cache = self._tensors
        stored = keys.contiguous(), values.contiguous(), key_cache, value_cache, index.slots
        operators.call("reshape_and_cache_flash", keys, *stored, BLHD_LAYOUT=False)
        size, window = self.spec.head_size, self.spec.window
        gain = scale * math.sqrt(size)  # the operators divide by that root themselves
        queries = (queries if math.isclose(gain, 1) else queries * gain).contiguous()
        out = torch.empty_like(queries)
        options: dict[str, Any] = {} if sinks is None else {"sink": sinks}
        if 0 < window < index.longest:
            options |= {"swa_left": window - 1, "swa_right": 0}
        if index.decoding and not options:  # only the other operator takes those
            name, given = "paged_attention", {"x": queries, "k_cache": key_cache, "v_cache": value_cache}
            options = {"is_context": False, "vo_head_dim": size, **index.for_decode}
        else:
            name, given = "prefill_attention", {"q": queries, "k": key_cache, "v": value_cache}
            options |= {"is_prefix_cache": True, **index.for_prefill}
        operators.call(name, out, out=out, is_causal=True, **given, **options)
        return out.flatten(1)
