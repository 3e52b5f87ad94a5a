"""DeepSeek V4's paged state, and attention to a window of positions together with compressed entries before it.

Every sum whose length depends on the batch is a ``per_head`` product or a running sum, to which padding adds exactly
nothing. So with the CPU's ``per_head``, a row's bits do not depend on its batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from polystage.platforms.reference.paged_attention import AttentionMetadata, PagedKVCache
from polystage.platforms.slot_mapping import rows_of
from polystage.platforms.transfer import to_device

VALUES_AT_ONCE = 1 << 27  # that are gathered, or scored

PerHead = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class EntryCacheSpec:
    kernel: ClassVar[str] = "entries"

    width: int
    ratio: int = 1  # the positions that one entry stands for
    window: int = 0


class EntryIndex:
    """A batch. Each part is made when a layer first asks for it."""

    def __init__(self, layout: AttentionMetadata, block_size: int, device: torch.device) -> None:
        self._layout, self._block_size, self._device = layout, block_size, device
        self._owners, self._positions = rows_of(layout)
        self.owners, self.positions = to_device(self._owners, device), to_device(self._positions, device)
        self.tables = layout.device_tables(device).long()
        self.longest = int(self._positions.max()) + 1
        self._closing: dict[int, Tensor] = {}

    def closing(self, ratio: int) -> Tensor:
        """The rows that are the last of a run of ``ratio`` positions."""
        if ratio not in self._closing:
            self._closing[ratio] = to_device(np.flatnonzero(self._positions % ratio == ratio - 1), self._device)
        return self._closing[ratio]

    @cached_property
    def tilings(self) -> Any:
        return PagedKVCache.index(self._layout, self._block_size, self._device).tilings


class EntryCache:
    """An entry lies in the block of the last position that it stands for, so it is shared and freed with that."""

    def __init__(
        self, spec: EntryCacheSpec, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec, self._block_size, self._per_block = spec, block_size, -(-block_size // spec.ratio)
        self.entries = torch.empty(blocks * self._per_block, spec.width, dtype=dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes

    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> EntryIndex:
        return EntryIndex(layout, block_size, device)

    def write(self, index: EntryIndex, entries: Tensor) -> None:
        """One for each of the ``closing`` rows."""
        rows = index.closing(self.spec.ratio)
        self.entries[self._slots(index.tables, index.owners[rows], index.positions[rows])] = entries

    def gather(self, slots: Tensor) -> list[Tensor]:
        """As ``PagedKVCache.gather``, with one head. The slots are those of positions that close an entry."""
        return [self.entries[self._entries_at(slots), None]]

    def scatter(self, slots: Tensor, parts: list[Tensor]) -> None:
        self.entries[self._entries_at(slots)] = parts[0][:, 0]

    def recent(self, index: EntryIndex, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The window that ends at each of these rows, [rows, window, width], and where it is before the start."""
        numbers = index.positions[rows, None] + torch.arange(1 - self.spec.window, 1, device=self.entries.device)
        return self._read(index.tables, index.owners[rows], numbers), numbers < 0

    def attend(
        self,
        per_head: PerHead,
        queries: Tensor,
        sinks: Tensor,
        index: EntryIndex,
        compressed: "tuple[EntryCache, EntryIndex] | None",
        selected: Tensor | None,
        reach: int,
    ) -> Tensor:
        """Each head's mean entry, over this cache's window and the ``compressed`` ones that are complete or selected.

        No row has more than ``reach`` of those. ``queries`` is [rows, heads, width], and already scaled. Entries are
        both keys and values. ``sinks`` is a float32 score for each head, which joins the softmax and adds no value.
        """
        out, step = (
            torch.empty_like(queries),
            max(1, VALUES_AT_ONCE // ((self.spec.window + reach) * max(queries.shape[1:]))),
        )
        for top in range(0, len(queries), step):
            rows = slice(top, top + step)
            keys, hidden = self.recent(index, rows)
            if compressed and reach:
                cache, whole = compressed
                numbers = cache._complete(whole.positions[rows], reach) if selected is None else selected[rows]
                keys = torch.cat([keys, cache._read(whole.tables, whole.owners[rows], numbers)], 1)
                hidden = torch.cat([hidden, numbers < 0], 1)
            scores = per_head(keys.transpose(0, 1), queries[rows].mT.contiguous()).permute(2, 1, 0)
            scores = scores.float().contiguous().masked_fill_(hidden, -torch.inf)  # [heads, rows, keys]
            peaks = torch.maximum(scores.amax(-1, keepdim=True), sinks[:, None, None])
            masses = scores.sub_(peaks).exp_().cumsum(-1)[..., -1:] + (sinks[:, None, None] - peaks).exp_()
            out[rows] = per_head(scores.div_(masses).to(keys.dtype), keys).transpose(0, 1)
            del keys, scores
        return out

    def select(self, per_head: PerHead, queries: Tensor, weights: Tensor, index: EntryIndex, top_k: int) -> Tensor:
        """The numbers of each row's ``top_k`` best complete entries, ascending, after a -1 for each that it lacks.

        An entry's score is the sum over heads of ``weights * relu(queries @ entry)``.
        """
        ratio, (_, heads, size) = self.spec.ratio, queries.shape
        out = queries.new_full((len(queries), min(top_k, index.longest // ratio)), -1, dtype=torch.int64)
        for tiles in index.tilings:
            (_, height), reach = tiles.rows.shape, tiles.longest // ratio
            if not reach:
                continue
            span = max(1, VALUES_AT_ONCE // max(height * heads, size))
            for rows, positions, tables in zip(*(each.split(max(1, span // reach)) for each in tiles[:3]), strict=True):
                owners, q = torch.arange(len(rows), device=rows.device), queries[rows].flatten(1, 2).mT.contiguous()
                parts = []
                for numbers in self._complete(positions[:, -1], reach).split(span, 1):
                    products = per_head(self._read(tables, owners, numbers).transpose(0, 1), q).relu_()
                    parts.append((products.unflatten(2, (height, heads)).float() * weights[rows]).sum(-1))
                    del products
                numbers = self._complete(positions.flatten(), reach)
                scores = torch.cat(parts).flatten(1).T.masked_fill(numbers < 0, -torch.inf)
                best = numbers.gather(1, scores.topk(min(top_k, reach)).indices).sort().values
                out[rows.flatten(), -best.shape[1] :] = best
        return out

    def _complete(self, positions: Tensor, reach: int) -> Tensor:
        """For each position, the numbers of the entries that end at it or before, and then -1."""
        numbers = torch.arange(reach, device=positions.device)
        return torch.where(numbers < (positions[:, None] + 1) // self.spec.ratio, numbers, -1)

    def _slots(self, tables: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
        return tables[owners, ends // self._block_size] * self._per_block + ends % self._block_size // self.spec.ratio

    def _entries_at(self, slots: Tensor) -> Tensor:
        return slots // self._block_size * self._per_block + slots % self._block_size // self.spec.ratio

    def _read(self, tables: Tensor, owners: Tensor, numbers: Tensor) -> Tensor:
        """Each owner's entries of these numbers, and zeros for a negative one."""
        ends = ((numbers + 1) * self.spec.ratio - 1).clamp_(min=0)
        return self.entries[self._slots(tables, owners[:, None], ends)].masked_fill_(numbers[..., None] < 0, 0)
