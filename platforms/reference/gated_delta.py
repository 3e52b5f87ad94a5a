"""The gated delta rule: a short causal convolution, then a memory for each head that every row decays and corrects.

With a row's unit key k, value v and query q, a head does

    S *= decay;  S += outer(k, strength * (v - k @ S));  out = q @ S
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.reference.rowwise import rms_norm
from polystage.platforms.transfer import to_device

UNIT_EPS = 1e-6  # under the root that makes queries and keys unit vectors
# A sequence's rows are cut into tiles of one of these heights, and at most so many tiles are computed together. That
# bounds the padding, and the memory, whatever the batch.
_TILES_AT_ONCE = {1: 64, 8: 32, 64: 16}


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int  # each has a query and a key, and serves a run of value heads
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    narrow_memory: bool = False  # a kernel may keep the memory in bfloat16, which is then the type of its inputs

    @property
    def widths(self) -> list[int]:
        """Of a row's queries, keys and values."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]

    @property
    def channels(self) -> int:
        return sum(self.widths)


class DeltaWeights(NamedTuple):
    """All float32."""

    filters: Tensor  # [taps, channels]; the last tap is on the row itself
    log_rates: Tensor  # [value heads]: decay = exp(-exp(log_rate) * softplus(step + step_bias))
    step_biases: Tensor
    norm: Tensor  # [value size]
    eps: float


class _Wave(NamedTuple):
    """Tiles of different sequences, each of which follows that sequence's tile in an earlier wave."""

    tiles: slice
    slots: Tensor
    fresh: Tensor | None  # those that begin their sequence, if any do


class _Tiles(NamedTuple):
    rows: Tensor  # [tiles, height]; padding is the row after the last
    below: Tensor  # [height, height]: ones under the diagonal
    corners: Tensor  # [levels, height, height]: the lower left quarters of diagonal blocks of 2, 4, 8 and so on
    waves: list[_Wave]


class _Index(NamedTuple):
    slots: Tensor
    fresh: Tensor
    # These two count through every sequence's tail, and then the step's rows.
    windows: Tensor  # [taps, rows]
    tails: Tensor  # [sequences * (taps - 1)]: the new ones
    tilings: list[_Tiles]


class DeltaRule:
    """One layer's. For each sequence it keeps a tail, the convolution's last inputs, and a memory."""

    def __init__(self, shape: DeltaShape, weights: DeltaWeights) -> None:
        self.shape = shape
        self.weights = weights

    @property
    def tail_shape(self) -> tuple[int, ...]:
        return self.shape.taps - 1, self.shape.channels

    @property
    def memory_shape(self) -> tuple[int, ...]:
        return self.shape.value_heads, self.shape.key_size, self.shape.value_size

    @property
    def memory_dtype(self) -> torch.dtype:
        return torch.float32

    def split_tails(self, tails: Tensor) -> list[Tensor]:
        """Rows of tails as those of queries, keys and values, each [rows, heads, taps - 1, size]."""
        sizes = self.shape.key_size, self.shape.key_size, self.shape.value_size
        runs = zip(tails.split(self.shape.widths, 2), sizes, strict=True)
        return [run.unflatten(2, (-1, size)).transpose(1, 2) for run, size in runs]

    def join_tails(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.transpose(1, 2).flatten(2) for part in parts], 2)

    def split_memories(self, memories: Tensor) -> list[Tensor]:
        """Rows of memories in the reference's layout, whatever this class's own."""
        return [memories]

    def join_memories(self, parts: list[Tensor]) -> Tensor:
        return parts[0]

    def index(self, layout: AttentionMetadata, slots: Tensor) -> Any:
        """Whatever a call needs to know about a batch. Made once per step and shared by all layers of this shape."""
        counts, fresh, kept = layout.counts, layout.starts == 0, self.shape.taps - 1
        sequences, firsts = np.arange(len(counts)), counts.cumsum() - counts
        owners = np.repeat(sequences, counts)
        within = np.arange(len(owners)) - firsts[owners]

        def put(array: NDArray[Any]) -> Tensor:
            return to_device(array, slots.device)

        def places(owner: NDArray[np.int64], row: NDArray[np.int64]) -> NDArray[np.int64]:
            return row + np.where(row < 0, (owner + 1) * kept, len(counts) * kept + firsts[owner])

        def wave(tiles: slice, owner: NDArray[np.int64], leading: bool) -> _Wave:
            beginning = put(fresh[owner]) if leading and fresh[owner].any() else None
            return _Wave(tiles, slots.index_select(0, put(owner)), beginning)

        choices, tilings = list(_TILES_AT_ONCE), []
        heights = np.take(choices, np.searchsorted(choices, counts), mode="clip")[owners]
        for height, most in _TILES_AT_ONCE.items():
            tops = np.flatnonzero((heights == height) & (within % height == 0))
            tops = tops[within[tops].argsort(kind="stable")]
            for start in range(0, len(tops), most):
                top = tops[start : start + most]
                owner, depth = owners[top], within[top]
                remaining = counts[owner] - depth
                down = np.arange(min(height, remaining.max()))
                rows = np.where(down < remaining[:, None], top[:, None] + down, len(owners))
                edges = [0, *(np.flatnonzero(np.diff(depth)) + 1).tolist(), len(top)]
                waves = [wave(run, owner[run], depth[run.start] == 0) for run in map(slice, edges, edges[1:])]
                below, corners = map(put, _triangle(len(down)))
                tilings.append(_Tiles(put(rows), below, corners, waves))
        windows = places(owners, within + np.arange(-kept, 1)[:, None])
        tails = places(sequences[:, None], counts[:, None] + np.arange(-kept, 0))
        return _Index(slots, put(fresh), put(windows), put(tails.ravel()), tilings)

    def __call__(self, x: Tensor, controls: Tensor, tails: Tensor, memories: Tensor, index: Any) -> Tensor:
        """Advance the sequences' state, and return [rows, value heads * value size], normalised and gated.

        A row of ``x`` is queries, keys, values and output gates. One of ``controls`` is each value head's strength,
        before its sigmoid, and then each one's step. The state of a sequence that starts at 0 may hold anything.
        """
        shape, weights, rows = self.shape, self.weights, len(x)
        # The added row pads tiles. It has no key, strength or decay, so it leaves a memory as it was.
        mixed = F.pad(self._convolve(x[:, : shape.channels], tails, index), (0, 0, 0, 1))
        strengths, steps = controls.float().chunk(2, 1)
        log_decays = F.softplus(steps + weights.step_biases) * -weights.log_rates.exp()
        factors = F.pad(torch.stack([strengths.sigmoid(), log_decays], 2), (0, 0, 0, 0, 0, 1))
        out = mixed.new_empty((rows + 1, shape.value_heads, shape.value_size))
        for tiles in index.tilings:
            out[tiles.rows] = self._recur(mixed[tiles.rows], factors[tiles.rows], memories, tiles)
        normed = rms_norm(out[:rows], weights.norm, weights.eps).flatten(1)
        return normed.mul_(F.silu(x[:, shape.channels :].float())).to(x.dtype)

    def _convolve(self, x: Tensor, tails: Tensor, index: _Index) -> Tensor:
        earlier = tails.index_select(0, index.slots).masked_fill_(index.fresh[:, None, None], 0)
        inputs = torch.cat([earlier.flatten(0, 1), x])
        tails.index_copy_(0, index.slots, inputs.index_select(0, index.tails).view(earlier.shape))
        total = x.float() * self.weights.filters[-1]
        for tap in range(self.shape.taps - 1):
            total.addcmul_(inputs.index_select(0, index.windows[tap]).float(), self.weights.filters[tap])
        return F.silu(total, inplace=True)

    def _recur(self, mixed: Tensor, factors: Tensor, memories: Tensor, tiles: _Tiles) -> Tensor:
        """Within a tile, the corrections solve one triangular system. Only the memory passes from tile to tile."""
        shape, (count, height) = self.shape, tiles.rows.shape
        # From here on, [tiles, value heads, height, ...].
        unit = mixed[..., : 2 * shape.widths[0]].view(count, height, -1, shape.key_size).transpose(1, 2)
        unit = unit * torch.rsqrt(unit.square().sum(-1, keepdim=True) + UNIT_EPS)
        q, k = unit.repeat_interleave(shape.value_heads // shape.key_heads, dim=1).chunk(2, 1)
        v = mixed[..., 2 * shape.widths[0] :].view(count, height, -1, shape.value_size).transpose(1, 2)
        strengths, log_decays = factors.transpose(1, 2).split(1, 3)
        probes = torch.cat([k, q * shape.key_size**-0.5], 2)

        # The decay from row j to row i is summed afresh, since a difference of running sums would lose its digits.
        between = (log_decays * tiles.below).cumsum(2).exp_()
        since_start = log_decays.cumsum(2).exp_()
        overlaps, scores = (probes @ k.mT).chunk(2, 2)
        solver = _invert(overlaps * between * strengths, tiles) * strengths.mT
        scores = scores * between * (1 - tiles.below.T)
        probes *= since_start.repeat(1, 1, 2, 1)
        lasting = k.mT * between[:, :, -1:]

        out = []
        for run, slots, fresh in tiles.waves:
            memory = memories.index_select(0, slots)
            if fresh is not None:
                memory.masked_fill_(fresh[:, None, None, None], 0)
            recalled, answered = (probes[run] @ memory).chunk(2, 2)
            corrections = solver[run] @ (v[run] - recalled)
            out.append(answered + scores[run] @ corrections)
            memory.mul_(since_start[run, :, -1:])
            memory.flatten(0, 1).baddbmm_(lasting[run].flatten(0, 1), corrections.flatten(0, 1))
            memories.index_copy_(0, slots, memory)
        return torch.cat(out).transpose(1, 2)


def advance(memory: Tensor, q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, log_decays: Tensor) -> Tensor:
    """The rule as it is written above, for one row of each sequence. Each input is [sequences, value heads, ...]."""
    memory.mul_(log_decays.exp()[..., None, None])
    corrections = (v[..., None, :] - k[..., None, :] @ memory).mul_(strengths[..., None, None])
    return (q[..., None, :] @ memory.addcmul_(k[..., None], corrections)).squeeze(-2)


def _triangle(height: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    down, across = np.indices((height, height))
    levels = np.arange((height - 1).bit_length())[:, None, None]
    below = down > across
    return below.astype(np.float32), (below & ((down ^ across) >> levels == 1)).astype(np.float32)


def _invert(system: Tensor, tiles: _Tiles) -> Tensor:
    """The inverse of the identity plus what ``system`` has under its diagonal, by doubling diagonal blocks.

    Not every card has a triangular solver, and the power series cancels catastrophically when keys are alike.
    """
    inverse = 1 - tiles.below - tiles.below.T
    for corners in tiles.corners.unbind():
        inverse = inverse - inverse @ (system * corners) @ inverse
    return inverse
