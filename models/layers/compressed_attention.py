"""DeepSeek V4's attention: one head of keys that are also the values, in a window and compressed beyond it.

Ranks take whole groups of heads, and each holds the whole cache.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.batch import Batch
from polystage.models.layers.heads import channels
from polystage.models.layers.latent_attention import IndexerSpec
from polystage.models.layers.norm import RMSNorm
from polystage.models.layers.rotary import Rotary, RotarySpec
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.compressed_attention import EntryCache, EntryCacheSpec, EntryIndex
from polystage.platforms.reference.rowwise import Rotation, rotate


@dataclass(frozen=True)
class CompressedSpec:
    heads: int
    head_size: int
    query_rank: int
    groups: int  # runs of heads, each of whose results are projected to ``output_rank`` channels
    output_rank: int
    window: int
    norm_eps: float
    rotary: RotarySpec  # it turns a head's last channels
    ratio: int = 0  # the positions that are compressed into one entry; 0 has only the window
    indexer: IndexerSpec | None = None  # with one, each entry also takes in the positions of the entry before

    def build(self, layer: WeightBuilder, hidden: int) -> "CompressedAttention":
        return CompressedAttention(self, layer / "attn", hidden)

    def splits(self, ranks: int) -> bool:
        return ranks <= self.groups

    def splits_evenly(self, ranks: int) -> bool:
        return self.groups % ranks == 0


class CompressedAttention:
    def __init__(self, spec: CompressedSpec, builder: WeightBuilder, hidden: int) -> None:
        ctx, size, per_group = builder.ctx, spec.head_size, spec.heads // spec.groups
        self._spec, self._kernels, self._group = spec, ctx.kernels, ctx.mesh.tensor
        groups = self._group.share(spec.groups)
        heads = channels(groups, per_group)
        self.wqkv = builder.matrix(builder.linear("wq_a", spec.query_rank, hidden), builder.linear("wkv", size, hidden))
        self.q_norm = RMSNorm(builder / "q_norm", spec.query_rank, spec.norm_eps)
        self.kv_norm = RMSNorm(builder / "kv_norm", size, spec.norm_eps)
        queries = builder.linear("wq_b", spec.heads * size, spec.query_rank)
        self.wq_b = builder.matrix(queries.narrow(rows=channels(heads, size)))
        self._scale = torch.full((size,), size**-0.5, device=ctx.device)  # as the weight of each query's norm
        self.sinks = builder.vector(builder.weight("attn_sink", spec.heads).narrow(columns=heads), dtype=torch.float32)
        inward = builder.linear("wo_a", spec.groups * spec.output_rank, per_group * size)
        self.wo_a = [builder.matrix(inward.narrow(rows=channels(range(g, g + 1), spec.output_rank))) for g in groups]
        outward = builder.linear("wo_b", hidden, spec.groups * spec.output_rank)
        self.wo_b = builder.matrix(outward.narrow(columns=channels(groups, spec.output_rank)))
        self.compressor = Compressor(spec, builder / "compressor", hidden, size) if spec.ratio else None
        self.indexer = Indexer(spec, spec.indexer, builder / "indexer", hidden) if spec.indexer else None
        self._window = builder.state(EntryCacheSpec(size, window=spec.window))
        builder.uses("entries")
        builder.uses("per_head")

    def __call__(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        spec, window, index = self._spec, batch.states[self._window], batch.indices[self._window]
        narrow, keys = self.wqkv(x).split([spec.query_rank, spec.head_size], 1)
        narrow = self.q_norm(narrow)
        queries = self._kernels.rms_norm(self.wq_b(narrow).view(len(x), -1, spec.head_size), self._scale, spec.norm_eps)
        window.write(index, _rotated(self.kv_norm(keys)[:, None], rotation)[:, 0])
        compressed = self.compressor(x, batch) if self.compressor else None
        selected = self.indexer(x, narrow, batch, rotation) if self.indexer else None
        reach = compressed[1].longest // spec.ratio if compressed else 0
        beyond = compressed, selected, reach if selected is None else selected.shape[1]
        mixed = window.attend(self._kernels.per_head, _rotated(queries, rotation), self.sinks, index, *beyond)
        # The values were turned as keys. Turning the result back leaves only their distance from the query.
        groups = _rotated(mixed, rotation._replace(sin=-rotation.sin)).flatten(1).chunk(len(self.wo_a), 1)
        projected = [matrix(part.contiguous()) for matrix, part in zip(self.wo_a, groups, strict=True)]
        return self._group.all_reduce(self.wo_b(torch.cat(projected, 1)))


class Compressor:
    """Pools each run of positions into an entry, channel by channel, with a softmax over learned gates.

    A run may span steps, so each position's values and gates wait in a windowed cache of their own.
    """

    def __init__(self, spec: CompressedSpec, builder: WeightBuilder, hidden: int, size: int) -> None:
        self._ratio, self._runs = spec.ratio, 2 if spec.indexer else 1
        width = self._runs * size
        parts = (builder.linear(name, width, hidden) for name in ("wkv", "wgate"))
        self.wkv_gate = builder.matrix(*parts, weights="expanded")
        self.ape = builder.tensor("ape", spec.ratio, width, dtype=torch.float32)
        self.norm = RMSNorm(builder / "norm", size, spec.norm_eps)
        self._rotary = Rotary(spec.rotary, builder.ctx.device)
        self._waiting = builder.state(EntryCacheSpec(2 * width, window=self._runs * spec.ratio))
        self._entries = builder.state(EntryCacheSpec(size, spec.ratio))

    def __call__(self, x: Tensor, batch: Batch) -> tuple[EntryCache, EntryIndex]:
        """Store the entries that this step completes. Returns the cache of them all, with its index."""
        cache, index = batch.states[self._entries], batch.indices[self._entries]
        waiting, recent = batch.states[self._waiting], batch.indices[self._waiting]
        waiting.write(recent, self.wkv_gate(x))
        if len(rows := index.closing(self._ratio)):
            pooled, absent = waiting.recent(recent, rows)
            values, gates = pooled.float().chunk(2, -1)
            gates = (gates + self.ape.repeat(self._runs, 1)).masked_fill_(absent[..., None], -torch.inf)
            entries = (self._by_channel(values) * self._by_channel(gates).softmax(-1)).sum(-1)
            rotation = self._rotary(index.positions[None, rows] + 1 - self._ratio)
            cache.write(index, _rotated(self.norm(entries.to(x.dtype))[:, None], rotation)[:, 0])
        return cache, index

    def _by_channel(self, x: Tensor) -> Tensor:
        """[entries, size, positions]. With two runs, the earlier gives the first half of its channels."""
        halves = [run.chunk(self._runs, 2)[number] for number, run in enumerate(x.chunk(self._runs, 1))]
        return torch.cat(halves, 1).mT.contiguous()


class Indexer:
    """The lightning indexer, whose keys are compressed as attention's are. Every rank has all of it."""

    def __init__(self, spec: CompressedSpec, own: IndexerSpec, builder: WeightBuilder, hidden: int) -> None:
        self._spec, self._per_head = own, builder.ctx.kernels.per_head
        self.wq_b = builder.matrix(builder.linear("wq_b", own.heads * own.head_size, spec.query_rank))
        self.weights_proj = builder.matrix(builder.linear("weights_proj", own.heads, hidden), weights="expanded")
        self.compressor = Compressor(spec, builder / "compressor", hidden, own.head_size)

    def __call__(self, x: Tensor, narrow_queries: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        queries = _rotated(self.wq_b(narrow_queries).view(len(x), -1, self._spec.head_size), rotation)
        cache, index = self.compressor(x, batch)
        return cache.select(self._per_head, queries, self.weights_proj(x), index, self._spec.top_k)


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    """[rows, heads, size], with its last channels turned in place."""
    last = x[..., -2 * rotation.cos.shape[1] :]
    rotate(last, last[:, :0], rotation)
    return x
