"""One layer's paged cache of latents, and attention over it, to every position or to those that an indexer selects."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from polystage.platforms.reference.paged_attention import AttentionMetadata, PagedKVCache

# The most scores, and the most gathered values, that exist at once, whatever the batch and the context.
VALUES_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class LatentCacheSpec:
    kernel: ClassVar[str] = "latents"
    ratio: ClassVar[int] = 1

    heads: int  # that attend with it
    rank: int
    rope: int
    index_size: int = 0  # of the indexer's key, if the layer has one

    @property
    def window(self) -> int:
        return 0


def per_head(x: Tensor, weights: Tensor) -> Tensor:
    """[rows, heads, inputs] times each head's own matrix, [heads, inputs, outputs].

    The matrices, the result and the last axis of ``x`` are contiguous.
    """
    return torch.bmm(x.transpose(0, 1), weights).transpose(0, 1).contiguous()


class LatentCache:
    """A position's latent followed by its rotary part is every head's key, and the latent alone is their value.

    It is indexed as ``PagedKVCache`` is. Inputs are contiguous within a row.
    """

    def __init__(
        self, spec: LatentCacheSpec, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec, self.block_size = spec, block_size
        self.latents, self.index_keys = (
            torch.empty(blocks * block_size, width, dtype=dtype, device=device)
            for width in (spec.rank + spec.rope, spec.index_size)
        )

    @property
    def nbytes(self) -> int:
        return self.latents.nbytes + self.index_keys.nbytes

    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> Any:
        return PagedKVCache.index(layout, block_size, device)

    @classmethod
    def fixed_index(cls, rows: int, blocks: int, block_size: int, device: torch.device) -> Any:
        return PagedKVCache.fixed_index(rows, blocks, block_size, device)

    @classmethod
    def refill(cls, index: Any, layout: AttentionMetadata, block_size: int) -> None:
        PagedKVCache.refill(index, layout, block_size)

    def attend(
        self,
        queries: Tensor,
        query_ropes: Tensor,
        latents: Tensor,
        ropes: Tensor,
        index: Any,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Store this step's ``latents`` and ``ropes``, then give each head's mean latent, [rows, heads, rank].

        A row sees its own position and those before it, or only the ones that ``select`` gave for it.
        """
        self._write(index.slots, latents, ropes)
        out, (_, heads, _), width = queries.new_empty(queries.shape), queries.shape, self.latents.shape[1]

        def scaled(rows: Tensor) -> Tensor:
            return torch.cat([queries[rows], query_ropes[rows]], -1).mul_(scale)

        for tiles in index.tilings:
            (count, height), rows = tiles.rows.shape, tiles.rows.flatten()
            if selected is None or tiles.longest <= selected.shape[1]:
                spans = self._spans(tiles, VALUES_AT_ONCE // (count * max(height * heads, width)))
                out[rows] = self._mean(scaled(tiles.rows), spans).flatten(0, 1)
                continue
            # Each row is then a tile by itself. Its first position is read in place of any that it lacks.
            positions = selected[rows].long()
            known = torch.where(positions < 0, positions[:, :1], positions)
            slots = self._slots(tiles.tables, known.view(count, -1)).view(positions.shape)
            step = max(1, VALUES_AT_ONCE // (slots.shape[1] * max(heads, width)))
            for some, places, hidden in zip(*(each.split(step) for each in (rows, slots, positions < 0)), strict=True):
                out[some] = self._mean(scaled(some[:, None]), [(places, hidden[:, None])])[:, 0]
        return out

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor, index: Any, top_k: int) -> Tensor:
        """Store the indexer's ``keys``, and give each row the ``top_k`` best positions up to its own, in any order.

        A position's score is the sum over heads of ``weights * relu(queries @ key)``. The result is int32, [rows,
        top_k], and a row with fewer positions ends in -1.
        """
        self.index_keys[index.slots] = keys
        out, (_, heads, size) = queries.new_full((len(queries), top_k), -1, dtype=torch.int32), queries.shape
        for tiling in index.tilings:
            step = max(1, VALUES_AT_ONCE // (tiling.rows.shape[1] * tiling.longest))
            for parts in zip(*(each.split(step) for each in tiling[:3]), strict=True):
                tiles, scores = tiling._make([*parts, *tiling[3:]]), []
                (count, height), q, factors = tiles.rows.shape, queries[tiles.rows], weights[tiles.rows].float()
                for slots, hidden in self._spans(tiles, VALUES_AT_ONCE // (count * max(height * heads, size))):
                    products = (q.flatten(1, 2) @ self.index_keys[slots].mT).relu_().view(count, height, heads, -1)
                    scores.append((factors[:, :, None] @ products.float())[:, :, 0].masked_fill_(hidden, -torch.inf))
                best = torch.cat(scores, -1).topk(min(top_k, tiles.longest)).indices
                best.masked_fill_(best > tiles.positions[..., None], -1)
                out[tiles.rows.flatten(), : best.shape[2]] = best.flatten(0, 1).int()
        return out

    def gather(self, slots: Tensor) -> list[Tensor]:
        """As ``PagedKVCache.gather``, with one head: latents with their rotary parts, and any indexer's keys."""
        return [self._read(slots)[:, None], *([self._read_keys(slots)[:, None]] if self.spec.index_size else [])]

    def scatter(self, slots: Tensor, parts: list[Tensor]) -> None:
        latents, ropes = parts[0][:, 0].split([self.spec.rank, self.spec.rope], 1)
        self._write(slots, latents, ropes)
        if self.spec.index_size:
            self._write_keys(slots, parts[1][:, 0])

    def _write_keys(self, slots: Tensor, keys: Tensor) -> None:
        self.index_keys[slots] = keys

    def _read_keys(self, slots: Tensor) -> Tensor:
        return self.index_keys[slots]

    def _write(self, slots: Tensor, latents: Tensor, ropes: Tensor) -> None:
        self.latents[slots] = torch.cat([latents, ropes], 1)

    def _read(self, slots: Tensor) -> Tensor:
        return self.latents[slots]

    def _slots(self, tables: Tensor, positions: Tensor) -> Tensor:
        return tables.gather(1, positions // self.block_size) * self.block_size + positions % self.block_size

    def _spans(self, tiles: Any, span: int) -> Iterable[tuple[Tensor, Tensor]]:
        """The context, a span at a time: its slots, [tiles, span], and which each row must not see."""
        span = max(span, self.block_size)
        for start in range(0, tiles.longest, span):
            positions = torch.arange(start, min(start + span, tiles.longest), device=tiles.rows.device)
            # What lies beyond a sequence's end may be NaN, which a weight of zero would not cancel.
            slots = self._slots(tiles.tables, torch.minimum(positions, tiles.positions[:, -1:]))
            yield slots, positions > tiles.positions[..., None]

    def _mean(self, queries: Tensor, spans: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """For ``queries`` of [tiles, height, heads, width]. Every row must see something in the first span."""
        lines = queries.flatten(1, 2)
        mean = lines.new_zeros((*lines.shape[:2], self.spec.rank), dtype=torch.float32)
        log_mass = mean.new_full((*lines.shape[:2], 1), -torch.inf)
        for slots, hidden in spans:
            keys = self._read(slots)
            scores = (lines @ keys.mT).float()
            scores.view(*queries.shape[:3], -1).masked_fill_(hidden[:, :, None], -torch.inf)
            earlier, log_mass = log_mass, torch.logaddexp(log_mass, scores.logsumexp(-1, keepdim=True))
            part = scores.sub_(log_mass).exp_().to(keys.dtype) @ keys[..., : self.spec.rank]
            mean.mul_((earlier - log_mass).exp_()).add_(part)
            del keys, scores
        return mean.to(queries.dtype).view(*queries.shape[:3], -1)
