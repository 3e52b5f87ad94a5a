"""One layer's paged KV cache, and causal attention over it."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.block_table import TableRows
from polystage.platforms.reference.kv_quantization import LARGEST_CODE, dequantize, quantize
from polystage.platforms.transfer import copy_to_device, to_device

KV_CACHE_DTYPES = ("auto", *LARGEST_CODE)

# Runs of queries are cut into tiles, and tiles of like height and context are computed together. These bound the
# padding, and the memory, whatever the batch.
HEIGHTS = (1, 4, 16, 64, 128)
ROWS_AT_ONCE = 1024
PAIRS_AT_ONCE = 1 << 21  # of a query and a key
_GATHER = 32  # gathering a key and a value takes about the memory of this many pairs
_SHORT = 1024  # contexts up to this count as alike; longer ones do within a factor of four


@dataclass(frozen=True)
class KVCacheSpec:
    kernel: ClassVar[str] = "pages"
    ratio: ClassVar[int] = 1  # the positions that one entry stands for

    kv_heads: int
    head_size: int
    window: int = 0  # a query sees so many positions, its own among them; 0 sees everything
    dtype: str = "auto"  # one of ``KV_CACHE_DTYPES``; "auto" is the type that the model computes in

    @property
    def quantized(self) -> bool:
        return self.dtype != "auto"


class AttentionMetadata(NamedTuple):
    """The positions, query lengths and block tables of a batch. Host arrays, one entry per sequence."""

    starts: NDArray[np.int64]  # the position of its first row
    counts: NDArray[np.int64]  # how many rows it has
    tables: NDArray[np.int64] | TableRows  # [sequences, most blocks]: its blocks in order, then any others

    def device_tables(self, device: torch.device) -> Tensor:
        """As contiguous int32. A rank's own tables are there already, so the host does not copy them."""
        tables = self.tables
        return tables.gather() if isinstance(tables, TableRows) else to_device(tables, device, torch.int32)

    def copy_tables(self, target: Tensor) -> None:
        """Into the first columns of a fixed index's."""
        target[:, : self.tables.shape[1]].copy_(self.device_tables(target.device))


class _Tiles(NamedTuple):
    """Runs of queries, each from one sequence, padded to one height by repeating their last row."""

    rows: Tensor  # [tiles, height]
    positions: Tensor  # [tiles, height]
    tables: Tensor  # [tiles, blocks]
    longest: int


class _Index(NamedTuple):
    slots: Tensor  # [rows]: where each row's key and value go
    tilings: list[_Tiles]


class PagedKVCache:
    def __init__(
        self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec = spec
        self.block_size = block_size
        stored = torch.uint8 if spec.quantized else dtype
        self.keys, self.values = (torch.empty(shape, dtype=stored, device=device) for shape in self._shapes(blocks))
        self.key_scales, self.value_scales = (
            torch.empty(blocks * block_size, spec.kv_heads, device=device) if spec.quantized else None for _ in range(2)
        )

    def _shapes(self, blocks: int) -> list[tuple[int, ...]]:
        return [(blocks * self.block_size, self.spec.kv_heads, self.spec.head_size)] * 2

    @property
    def tensors(self) -> list[Tensor]:
        """All that it holds. In each, one block's memory follows another's."""
        return [each for each in (self.keys, self.values, self.key_scales, self.value_scales) if each is not None]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)

    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> Any:
        """Whatever ``attend`` needs to know about a batch. Made once per step and shared by all layers."""
        starts, counts, tables = layout
        owners = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        positions = starts[owners] + within
        slots = tables[owners, positions // block_size] * block_size + positions % block_size

        def put(array: NDArray[np.int64]) -> Tensor:
            return to_device(array, device)

        heights = np.take(HEIGHTS, np.searchsorted(HEIGHTS, counts), mode="clip")[owners]
        reaches = np.ceil(np.log2(np.maximum((starts + counts) / _SHORT, 1)) / 2)[owners]
        leading, tilings, blocks = within % heights == 0, [], layout.device_tables(device)
        for height, reach in sorted(set(zip(heights[leading].tolist(), reaches[leading].tolist(), strict=True))):
            alike = np.flatnonzero(leading & (heights == height) & (reaches == reach))
            for firsts in np.split(alike, range(0, len(alike), ROWS_AT_ONCE // height)[1:]):
                remaining = counts[owners[firsts]] - within[firsts]
                rows = firsts[:, None] + np.minimum(np.arange(min(height, remaining.max())), remaining[:, None] - 1)
                longest = int(positions[rows].max()) + 1
                used = blocks[:, : -(-longest // block_size)].index_select(0, put(owners[firsts])).long()
                tilings.append(_Tiles(put(rows), put(positions[rows]), used, longest))
        return _Index(put(slots), tilings)

    @classmethod
    def fixed_index(cls, rows: int, blocks: int, block_size: int, device: torch.device) -> Any:
        """An empty index for ``rows`` sequences of one row and at most ``blocks`` blocks, for use with ``capture``.

        What ``attend`` launches with it must not depend on what ``refill`` has put in it.
        """
        slots, positions, tables = (
            torch.zeros(shape, dtype=torch.int64, device=device) for shape in ((rows,), (rows, 1), (rows, blocks))
        )
        each = torch.arange(rows, device=device)[:, None]
        return _Index(slots, [_Tiles(each, positions, tables, blocks * block_size)])

    @classmethod
    def refill(cls, index: Any, layout: AttentionMetadata, block_size: int) -> None:
        """Write a batch into a fixed index's own tensors. It has exactly that many rows; its tables may be narrower.

        Rows may share blocks, as successive positions of a request or as copies that pad the batch. So ``attend`` must
        store every row before it attends with any, and several may store the same key and value in one slot.
        """
        (starts, _, tables), (tiles,) = layout, index.tilings
        slots = tables[np.arange(len(starts)), starts // block_size] * block_size + starts % block_size
        copy_to_device(index.slots, slots)
        copy_to_device(tiles.positions, starts[:, None])
        layout.copy_tables(tiles.tables)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        index: Any,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Store this step's keys and values, then attend. Returns [rows, heads * head size].

        Inputs are [rows, heads, head size], contiguous within a row. A query sees its own position and those before
        it, within the spec's window. With a ``softcap``, a scaled score becomes ``softcap * tanh(score / softcap)``.
        ``sinks`` is a float32 score for each head, which joins the softmax as that of a value of zeros.
        """
        self._write(self.keys, self.key_scales, index.slots, keys)
        self._write(self.values, self.value_scales, index.slots, values)
        out = queries.new_empty((len(queries), queries.shape[1] * values.shape[2]))
        for tiles in index.tilings:
            out[tiles.rows.flatten()] = self._attend(queries, tiles, values.shape[2], scale, softcap, sinks)
        return out

    def gather(self, slots: Tensor) -> list[Tensor]:
        """A copy of these slots, in one layout whatever the platform's own.

        Keys and values are [slots, heads, head size]. If those are codes, their scales follow, [slots, heads].
        """
        return [tensor[index] for tensor, index in self._cells_of(slots)]

    def scatter(self, slots: Tensor, parts: list[Tensor]) -> None:
        """Write what any platform's ``gather`` gave."""
        for (tensor, index), part in zip(self._cells_of(slots), parts, strict=True):
            tensor[index] = part

    def _cells_of(self, slots: Tensor) -> list[tuple[Tensor, Any]]:
        """For each of those parts, a view of the cache and the index that picks it out."""
        stored = self.keys, self.values, self.key_scales, self.value_scales
        return [(each, slots) for each in stored if each is not None]

    def _write(self, cache: Tensor, scales: Tensor | None, slots: Tensor, rows: Tensor) -> None:
        if scales is not None:
            rows, scales[slots] = quantize(rows, self.spec.dtype)
        cache[slots] = rows

    def _read(self, cache: Tensor, scales: Tensor | None, slots: Tensor, dtype: torch.dtype) -> Tensor:
        return cache[slots] if scales is None else dequantize(cache[slots], scales[slots], self.spec.dtype).to(dtype)

    def _attend(
        self, queries: Tensor, tiles: _Tiles, value_size: int, scale: float, softcap: float, sinks: Tensor | None
    ) -> Tensor:
        count, height = tiles.rows.shape
        kv_heads, size, window = self.spec.kv_heads, self.spec.head_size, self.spec.window
        # [tiles, kv heads, height * heads per kv head, size]
        q = (queries[tiles.rows] * scale).view(count, height, kv_heads, -1, size).transpose(1, 2).flatten(2, 3)
        own = tiles.positions.repeat_interleave(q.shape[2] // height, dim=1)[:, None, :, None]
        lowest = torch.finfo(torch.float32).min
        peak = torch.full((*q.shape[:3], 1), lowest, device=q.device)
        total = torch.zeros_like(peak)
        if sinks is not None:
            peak[:], total[:] = sinks.view(kv_heads, -1, 1).repeat(1, height, 1), 1
        mixed = torch.zeros(*q.shape[:3], value_size, device=q.device)
        # Each tile starts at the first position that it sees, so a window bounds the work whatever the context.
        first = (tiles.positions[:, :1] + 1 - window).clamp_(min=0) if window else 0
        reach = min(tiles.longest, window + height - 1) if window else tiles.longest

        # A running softmax over spans of keys keeps the memory independent of the context.
        span = max(self.block_size, PAIRS_AT_ONCE // (count * (height + _GATHER)))
        for start in range(0, reach, span):
            positions = first + torch.arange(start, min(start + span, reach), device=q.device)[None]
            # Slots past a sequence's end may hold anything, NaN included, so its last one is read in their place.
            written = torch.minimum(positions, tiles.positions[:, -1:])
            slots = tiles.tables.gather(1, written // self.block_size) * self.block_size + written % self.block_size
            positions = positions[:, None, None]
            hidden = (positions > own) | (positions <= own - window) if window else positions > own
            scores = (q @ self._read(self.keys, self.key_scales, slots, q.dtype).permute(0, 2, 3, 1)).float()
            if softcap:
                scores.div_(softcap).tanh_().mul_(softcap)
            scores.masked_fill_(hidden, -torch.inf)
            earlier, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            decay = (earlier - peak).exp_()
            weights = scores.sub_(peak).exp_()
            mass = weights.sum(-1, keepdim=True)
            # Normalised before the product, where a sum over thousands of keys could overflow float16.
            weights = weights.div_(mass.clamp(min=1e-30)).to(q.dtype)
            part = weights @ self._read(self.values, self.value_scales, slots, q.dtype).transpose(1, 2)
            total = total * decay + mass
            mixed = mixed * decay + part * mass
            del scores, weights
        mixed = (mixed / total).to(q.dtype)
        return mixed.view(count, kv_heads, height, -1).transpose(1, 2).reshape(count * height, -1)
