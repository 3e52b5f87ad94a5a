"""Latent attention on the CPU, which reads the cache in place, in the reference's layout.

All heads share one key, so it is a row's queries that form the panel, a head in each lane. The microkernel's inputs are
then cached positions, which may lie anywhere, and sparse attention is the same loop over fewer of them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.platforms.cpu.jit import kernel, launch, routine, threaded
from polystage.platforms.cpu.microkernel import HEIGHT, accumulate, clear
from polystage.platforms.cpu.simd import (
    F32,
    I64,
    LANES,
    Pointer,
    address_of,
    exp,
    larger,
    load,
    load_some,
    pointer,
    splat,
    stack,
    store,
    store_some,
    total,
)
from polystage.platforms.reference.latent_attention import LatentCache
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.slot_mapping import rows_of

_I32 = np.int32(0)
_SUMS = HEIGHT * LANES
_LINES = -(-LANES // HEIGHT) * HEIGHT  # a panel's heads, in whole tiles
_RUN = 32  # positions whose latents are mixed at a time
_WEIGHTS = LANES * _RUN


class _Index(NamedTuple):
    owners: Tensor  # [rows]: each one's sequence
    positions: Tensor  # [rows]
    tables: Tensor
    scores: Tensor  # [threads, longest context, LANES]: each thread's scratch
    sizes: tuple[int, int, int, int]  # rows, blocks in a table, positions in a block, threads


def per_head(x: Tensor, weights: Tensor) -> Tensor:
    (heads, depth, width), threads = weights.shape, torch.get_num_threads()
    out, panels = x.new_empty((len(x), heads, width)), x.new_empty((threads, depth, LANES))
    return launch(_per_head, out, x, x.stride()[:2], weights, (len(x), heads, depth, width), panels, threads)


class PanelLatentCache(LatentCache):
    @classmethod
    def index(cls, layout: AttentionMetadata, block_size: int, device: torch.device) -> _Index:
        (owners, positions), tables, threads = rows_of(layout), layout.tables, torch.get_num_threads()
        arrays = (torch.from_numpy(np.ascontiguousarray(each)).to(device) for each in (owners, positions, tables))
        scores = torch.empty(threads, tables.shape[1] * block_size, LANES, device=device)
        return _Index._make([*arrays, scores, (len(owners), tables.shape[1], block_size, threads)])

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
        rank, rope, padded = self.spec.rank, self.spec.rope, -(-self.spec.rank // LANES) * LANES
        room = (rank + rope) * LANES + (_RUN + _LINES) * padded
        out, scratch = queries.new_empty(queries.shape), queries.new_empty((index.sizes[3], room))
        launch(_store, self.latents, rank + rope, 0, latents, latents.stride(0), rank, *index)
        launch(_store, self.latents, rank + rope, rank, ropes, ropes.stride(0), rope, *index)
        inputs = queries, queries.stride(0), query_ropes, query_ropes.stride(0)
        shape = queries.shape[1], rank, rope, room, 0 if selected is None else selected.shape[1]
        chosen = 0 if selected is None else selected
        return launch(_attend, out, *inputs, self.latents, chosen, shape, scratch, float(scale), *index)

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor, index: _Index, top_k: int) -> Tensor:
        rows, heads, size = queries.shape
        out, panels = queries.new_empty((rows, top_k), dtype=torch.int32), keys.new_empty((index.sizes[3], size, LANES))
        launch(_store, self.index_keys, size, 0, keys, keys.stride(0), size, *index)
        return launch(_select, out, queries, weights, self.index_keys, (heads, size, top_k), panels, *index)


@kernel
def _per_head(out: int, x: int, pitches: Any, weights: int, shape: Any, panels: int, threads: int) -> None:
    _multiply(threads, pointer(out, F32), pointer(x, F32), pitches, pointer(weights, F32), shape, pointer(panels, F32))


@threaded
def _multiply(
    share: int, shares: int, out: Pointer, x: Pointer, pitches: Any, weights: Pointer, shape: Any, panels: Pointer
) -> None:
    rows, heads, depth, width = shape
    panel, sums, inputs = panels + share * depth * LANES, stack(_SUMS, F32), stack(HEIGHT, I64)
    for head in range(heads * share // shares, heads * (share + 1) // shares):
        for column in range(0, width, LANES):
            for at in range(depth):
                store(
                    panel + at * LANES, load_some(weights + ((head * depth + at) * width + column), width - column, 0)
                )
            for top in range(0, rows, HEIGHT):
                count = min(HEIGHT, rows - top)
                for r in range(count):
                    inputs[r] = address_of(x + ((top + r) * pitches[0] + head * pitches[1]))
                _product(sums, inputs, count, depth, panel)
                for r in range(count):
                    place = out + (((top + r) * heads + head) * width + column)
                    store_some(place, width - column, load(sums + r * LANES))


@routine
def _product(sums: Pointer, inputs: Pointer, count: int, depth: int, panel: Pointer) -> None:
    clear(sums, count)
    accumulate(sums, inputs, count, 0, depth, panel, LANES, inputs[count - 1] + 4 * depth, 4 * HEIGHT)


@routine
def _slot(batch: Any, row: int, position: int) -> int:
    owners, _, tables, (_, table_size, block_size, _) = batch
    return tables[owners[row] * table_size + position // block_size] * block_size + position % block_size


@kernel
def _store(
    cache: int,
    cache_pitch: int,
    column: int,
    x: int,
    pitch: int,
    width: int,
    owners: int,
    positions: int,
    tables: int,
    scores: int,
    sizes: Any,
) -> None:
    batch = pointer(owners, I64), pointer(positions, I64), pointer(tables, I64), sizes
    for row in range(sizes[0]):
        place = pointer(cache, F32) + (_slot(batch, row, batch[1][row]) * cache_pitch + column)
        for at in range(width):
            place[at] = pointer(x, F32)[row * pitch + at]


@routine
def _transpose(panel: Pointer, queries: Pointer, heads: int, size: int) -> None:
    """Put each of up to ``LANES`` heads in a lane."""
    for at in range(size):
        store(panel + at * LANES, splat(0))
        for head in range(heads):
            panel[at * LANES + head] = queries[head * size + at]


@kernel
def _attend(
    out: int,
    q: int,
    q_pitch: int,
    ropes: int,
    rope_pitch: int,
    cache: int,
    selected: int,
    shape: Any,
    scratch: int,
    scale: float,
    owners: int,
    positions: int,
    tables: int,
    scores: int,
    sizes: Any,
) -> None:
    batch = pointer(owners, I64), pointer(positions, I64), pointer(tables, I64), sizes
    queries = pointer(q, F32), q_pitch, pointer(ropes, F32), rope_pitch
    places = pointer(out, F32), pointer(cache, F32), pointer(selected, _I32), pointer(scores, F32)
    _attend_all(sizes[3], places, queries, batch, shape, pointer(scratch, F32), scale)


@threaded
def _attend_all(
    share: int, shares: int, places: Any, queries: Any, batch: Any, shape: Any, scratch: Pointer, scale: float
) -> None:
    """Threads take a panel of one row's heads at a time, round-robin."""
    (out, cache, selected, scores), (heads, rank, rope, room, top_k) = places, shape
    rows, table_size, block_size, _ = batch[3]
    scores, panel = scores + share * table_size * block_size * LANES, scratch + share * room
    panels, width, inputs, sums = -(-heads // LANES), rank + rope, stack(HEIGHT, I64), stack(_SUMS, F32)
    for piece in range(share, rows * panels, shares):
        row, first = piece // panels, piece % panels * LANES
        lanes, seen = min(LANES, heads - first), min(batch[1][row] + 1, top_k) if top_k else batch[1][row] + 1
        keys = cache, width, row, selected + row * top_k, top_k
        _transpose(panel, queries[0] + (row * queries[1] + first * rank), lanes, rank)
        _transpose(panel + rank * LANES, queries[2] + (row * queries[3] + first * rope), lanes, rope)
        peaks = splat(-np.inf)
        for start in range(0, seen, HEIGHT):
            count = min(HEIGHT, seen - start)
            for r in range(count):
                inputs[r] = address_of(_key(keys, batch, start + r))
            _product(sums, inputs, count, width, panel)
            for r in range(count):
                score = load(sums + r * LANES) * splat(scale)
                store(scores + (start + r) * LANES, score)
                peaks = larger(score, peaks)
        totals = splat(0)
        for at in range(seen):
            weights = exp(load(scores + at * LANES) - peaks)
            store(scores + at * LANES, weights)
            totals = totals + weights
        store(sums, totals)
        _mix(out + (row * heads + first) * rank, lanes, rank, scores, sums, seen, keys, batch, panel + width * LANES)


@routine
def _key(keys: Any, batch: Any, number: int) -> Pointer:
    """Of the positions that a row sees, the one of this number."""
    cache, width, row, selected, top_k = keys
    return cache + _slot(batch, row, np.int64(selected[number]) if top_k else number) * width


@routine
def _mix(
    out: Pointer,
    heads: int,
    rank: int,
    scores: Pointer,
    totals: Pointer,
    seen: int,
    keys: Any,
    batch: Any,
    scratch: Pointer,
) -> None:
    """Each head's weighted mean of the latents, which are gathered a run at a time."""
    padded = -(-rank // LANES) * LANES
    values, sums, weights, inputs = scratch, scratch + _RUN * padded, stack(_WEIGHTS, F32), stack(HEIGHT, I64)
    for at in range(0, _LINES * padded, LANES):
        store(sums + at, splat(0))
    for start in range(0, seen, _RUN):
        run = min(_RUN, seen - start)
        for at in range(run):
            latent = _key(keys, batch, start + at)
            for column in range(0, rank, LANES):
                store(values + (column * _RUN + at * LANES), load_some(latent + column, rank - column, 0))
            for head in range(heads):
                weights[head * _RUN + at] = scores[(start + at) * LANES + head]
        for top in range(0, heads, HEIGHT):
            count = min(HEIGHT, heads - top)
            for r in range(count):
                inputs[r] = address_of(weights + (top + r) * _RUN)
            for column in range(0, rank, LANES):
                tile, panel = sums + (top * padded + column * HEIGHT), values + column * _RUN
                accumulate(tile, inputs, count, 0, run, panel, LANES, address_of(panel), 0)
    for head in range(heads):
        for column in range(0, rank, LANES):
            mixed = load(sums + (head // HEIGHT * HEIGHT * padded + column * HEIGHT + head % HEIGHT * LANES))
            store_some(out + (head * rank + column), rank - column, mixed / splat(totals[head]))


@kernel
def _select(
    out: int,
    q: int,
    weights: int,
    cache: int,
    shape: Any,
    panels: int,
    owners: int,
    positions: int,
    tables: int,
    scores: int,
    sizes: Any,
) -> None:
    batch = pointer(owners, I64), pointer(positions, I64), pointer(tables, I64), sizes
    places = pointer(q, F32), pointer(weights, F32), pointer(cache, F32), pointer(panels, F32), pointer(scores, F32)
    _select_all(sizes[3], pointer(out, _I32), places, batch, shape)


@threaded
def _select_all(share: int, shares: int, out: Pointer, places: Any, batch: Any, shape: Any) -> None:
    (q, weights, cache, panels, scores), (heads, size, top_k) = places, shape
    rows, table_size, block_size, _ = batch[3]
    scores, panel = scores + share * table_size * block_size * LANES, panels + share * size * LANES
    inputs, sums = stack(HEIGHT, I64), stack(_SUMS, F32)
    for row in range(share, rows, shares):
        seen, chosen = batch[1][row] + 1, out + row * top_k
        if seen <= top_k:
            for at in range(top_k):
                chosen[at] = at if at < seen else -1
            continue
        for at in range(seen):
            scores[at] = 0
        for first in range(0, heads, LANES):
            _transpose(panel, q + (row * heads + first) * size, min(LANES, heads - first), size)
            factors = load_some(weights + (row * heads + first), heads - first, 0)
            for start in range(0, seen, HEIGHT):
                count = min(HEIGHT, seen - start)
                for r in range(count):
                    inputs[r] = address_of(cache + _slot(batch, row, start + r) * size)
                _product(sums, inputs, count, size, panel)
                for r in range(count):
                    scores[start + r] += total(larger(load(sums + r * LANES), splat(0)) * factors)
        _keep_best(chosen, pointer(address_of(scores), _I32), seen, top_k)


@routine
def _keep_best(chosen: Pointer, scores: Pointer, seen: int, top_k: int) -> None:
    """The places of the best scores, which are floats' bits, in order of place. Of equal ones the first are kept."""
    for at in range(seen):
        scores[at] ^= scores[at] >> 31 & 0x7FFFFFFF  # integers that are ordered as the floats were
    least, above = -(1 << 31), 0  # the worst score that is kept, found a bit at a time, and how many are better
    for bit in range(31, -1, -1):
        reaching = 0
        for at in range(seen):
            reaching += scores[at] >= least + (1 << bit)
        if reaching >= top_k:
            least += 1 << bit
        else:
            above = reaching
    kept, ties = 0, top_k - above
    for at in range(seen):
        if scores[at] > least or (scores[at] == least and ties > 0):
            ties -= scores[at] == least
            chosen[kept] = at
            kept += 1
