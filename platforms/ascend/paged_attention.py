"""Ascend's cache write and fused attention, on the reference's layout, so that any one call can fall back to it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.ascend import operators
from polystage.platforms.reference.paged_attention import AttentionMetadata, PagedKVCache
from polystage.platforms.slot_mapping import slots_of

_MASK_SIDE = 2048  # whatever the lengths
_RAGGED_HEAD_SIZES = (128, 192)  # with these, one call's sequences may have different numbers of rows
_MOST_SEQUENCES = 4096
_LONGEST_DECODE = 262_144
_users: ContextVar[list["Index"] | None] = ContextVar("users", default=None)


@contextlib.contextmanager
def observe_indices() -> Iterator[list["Index"]]:
    """A list that gets the index of each layer that calls fused attention, in order."""
    indices: list[Index] = []
    token = _users.set(indices)
    try:
        yield indices
    finally:
        _users.reset(token)


class _Call(NamedTuple):
    """Some neighbouring sequences of a batch."""

    rows: slice
    sequences: slice
    tables: Tensor
    ends: list[int]  # of each one's rows, counted from the first of these
    lengths: list[int]


class Index:
    """A batch. Each part is made when a layer first asks for it, except that a fixed index is given its tensors."""

    def __init__(self, layout: AttentionMetadata, block_size: int, device: torch.device, fixed: bool = False) -> None:
        self._block_size, self._device, self.fixed = block_size, device, fixed
        self._met: set[int] = set()  # the blocks of each cache that has used it
        self._window_masks: dict[int, Tensor] = {}
        self._hold(layout)

    def _hold(self, layout: AttentionMetadata) -> None:
        self._layout = layout
        self.lengths: list[int] = (layout.starts + layout.counts).tolist()
        self.longest = max(self.lengths)
        self.decoding = bool((layout.counts == 1).all())
        self._longest_decode = int((layout.starts + 1).max(where=layout.counts == 1, initial=0))
        self._calls: dict[tuple[int, bool], list[_Call]] = {}
        self._plain: Any = None

    def refill(self, layout: AttentionMetadata) -> None:
        self._hold(layout)
        # Whole, since a copy into some columns would go through a temporary.
        tables = np.zeros(self.tables.shape, np.int32)
        tables[:, : layout.tables.shape[1]] = layout.tables
        self.tables.copy_(torch.from_numpy(tables), non_blocking=True)
        self.slots.copy_(torch.from_numpy(slots_of(layout, self._block_size)), non_blocking=True)
        for window, mask in self._window_masks.items():
            mask.copy_(torch.from_numpy(self._behind(window)), non_blocking=True)

    @cached_property
    def slots(self) -> Tensor:
        return torch.from_numpy(slots_of(self._layout, self._block_size)).to(self._device, non_blocking=True)

    @cached_property
    def tables(self) -> Tensor:
        return torch.from_numpy(self._layout.tables.astype(np.int32)).to(self._device, non_blocking=True)

    @cached_property
    def mask(self) -> Tensor:
        return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8, device=self._device).triu_(1)

    def window_mask(self, window: int) -> Tensor:
        """[sequences, positions in a table]: true before the window of a sequence's last row."""
        if window not in self._window_masks:
            self._window_masks[window] = torch.from_numpy(self._behind(window)).to(self._device, non_blocking=True)
        return self._window_masks[window]

    def _behind(self, window: int) -> NDArray[np.bool_]:
        return np.arange(self.tables.shape[1] * self._block_size) < np.array(self.lengths)[:, None] - window

    def plain(self) -> Any:
        """The reference's index."""
        self._plain = self._plain or PagedKVCache.index(self._layout, self._block_size, self._device)
        return self._plain

    def calls(self, blocks: int, ragged: bool = False) -> list[_Call]:
        """How the operator is to take the batch from a cache of ``blocks``. Empty if it cannot."""
        self._met.add(blocks)
        if (users := _users.get()) is not None:
            users.append(self)
        if not ragged and self._longest_decode > _LONGEST_DECODE:
            return []
        if (blocks, ragged) not in self._calls:
            self._calls[blocks, ragged] = self._cut(blocks, ragged)
        return self._calls[blocks, ragged]

    @property
    def replayable(self) -> bool:
        """Whether every layer would take this batch as it took the recorded one: in a single call."""
        return all(len(self.calls(blocks)) == 1 for blocks in list(self._met))

    def _cut(self, blocks: int, ragged: bool) -> list[_Call]:
        """One call's sequences may not have more blocks than the cache, though with shared prefixes a batch's can."""
        held = np.cumsum([0, *(-(-length // self._block_size) for length in self.lengths)])
        counts, first, calls = self._layout.counts, 0, []
        edges = np.cumsum([0, *counts])
        while first < len(self.lengths):
            fitting = int(np.searchsorted(held, held[first] + blocks, side="right")) - 1
            stop = min(max(fitting, first + 1), first + _MOST_SEQUENCES)
            if not ragged and (unlike := counts[first:stop] != counts[first]).any():
                stop = first + int(unlike.argmax())
            rows, ends = slice(int(edges[first]), int(edges[stop])), edges[first + 1 : stop + 1] - edges[first]
            some = slice(first, stop)
            calls.append(_Call(rows, some, self.tables[some], ends.tolist(), self.lengths[some]))
            first = stop
        return calls


class AscendKVCache(PagedKVCache):
    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> Index:
        return Index(layout, block_size, device)

    @classmethod
    def fixed_index(cls, rows: int, blocks: int, block_size: int, device: torch.device) -> Index:
        tables = np.zeros((rows, blocks), np.int64)
        index = Index(AttentionMetadata(tables[:, 0], tables[:, 0] + 1, tables), block_size, device, fixed=True)
        index.slots = torch.zeros(rows, dtype=torch.int64, device=device)
        index.tables = torch.zeros(rows, blocks, dtype=torch.int32, device=device)
        return index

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
        blocks = len(self.keys) // self.block_size
        ragged = not index.decoding and self.spec.head_size in _RAGGED_HEAD_SIZES
        calls = index.calls(blocks, ragged) if not softcap and self._takes(queries, index.decoding) else []
        if len(calls) != 1 and index.fixed and not queries.is_meta and _capturing():
            raise NotImplementedError(
                "Ascend's fused attention does not take this type, head size or size of cache, nor a soft-cap"
            )
        if not calls:
            return super().attend(queries, keys, values, index.plain(), scale, softcap, sinks)

        if index.fixed:  # its padding repeats a slot, which the fused write forbids
            self.keys.index_copy_(0, index.slots, keys)
            self.values.index_copy_(0, index.slots, values)
        else:
            key_cache, value_cache = (each.unflatten(0, (blocks, -1)) for each in (self.keys, self.values))
            operators.store(keys.contiguous(), values.contiguous(), key_cache, value_cache, index.slots)
        queries = queries.contiguous()
        parts = [self._call(queries[call.rows], call, index, scale, sinks, ragged) for call in calls]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _takes(self, queries: Tensor, decoding: bool) -> bool:
        (_, heads, size), kv_heads = queries.shape, self.spec.kv_heads
        if self.keys.dtype not in operators.HALVES or heads > min(256, 64 * kv_heads):
            return False
        if size % 16 or size > 512 or heads * size >= operators.LONGEST_AXIS or self.keys.numel() >= 1 << 31:
            return False
        return self.block_size <= 512 and self.block_size % (16 if decoding else 128) == 0

    def _call(
        self, queries: Tensor, call: _Call, index: Index, scale: float, sinks: Tensor | None, ragged: bool
    ) -> Tensor:
        (rows, heads, _), window = queries.shape, self.spec.window
        windowed = window and (index.fixed or window < index.longest)
        options: dict[str, Any] = {"input_layout": "BSH"}
        if ragged or call.ends[0] > 1:
            band = {"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0}
            options.update(band if windowed else {"sparse_mode": 3}, atten_mask=index.mask)
        elif windowed:  # a band is ignored for a single query
            options.update(atten_mask=index.window_mask(window)[call.sequences])
        if sinks is not None:
            options.update(softmax_lse_flag=True)
        if ragged:
            options.update(input_layout="TND", actual_seq_lengths=call.ends)
        else:
            queries = queries.view(len(call.ends), call.ends[0], -1)
        paged = -1, self.block_size, self.spec.kv_heads * self.spec.head_size
        out, log_sums = operators.attention(
            queries,
            self.keys.view(paged),
            self.values.view(paged),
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


def _capturing() -> bool:
    return operators.extension().npu.is_current_stream_capturing()
