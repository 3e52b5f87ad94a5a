"""Grouped-query attention, split among ranks by head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.batch import Batch
from polystage.models.checkpoint.weights import Weight
from polystage.models.layers.heads import GroupedHeads, channels
from polystage.models.layers.norm import RMSNorm
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.paged_attention import KVCacheSpec
from polystage.platforms.reference.rowwise import Rotation


@dataclass(frozen=True)
class AttentionSpec(GroupedHeads):
    head_size: int
    scale: float
    window: int = 0  # 0 sees everything
    softcap: float = 0.0  # bounds the scaled scores by a tanh; 0 does not
    sinks: bool = False  # each head has a learned score that takes part of the softmax and adds no value
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None has no norm on queries and keys
    qk_norm_across_heads: bool = False  # those norms take all heads as one vector, not each head by itself
    centered_norms: bool = False  # those norms scale by one plus their weight
    gated: bool = False  # each channel of the result is multiplied by the sigmoid of a projection of the input

    def build(self, layer: WeightBuilder, hidden: int) -> "Attention":
        return Attention(self, layer / "self_attn", hidden)


class _HeadNorms:
    """The RMS norms of each query head and each key head."""

    def __init__(self, spec: AttentionSpec, builder: WeightBuilder, eps: float) -> None:
        self.q_norm = RMSNorm(builder / "q_norm", spec.head_size, eps, spec.centered_norms)
        self.k_norm = RMSNorm(builder / "k_norm", spec.head_size, eps, spec.centered_norms)

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.q_norm(q), self.k_norm(k)


class _NormsAcrossHeads:
    """One RMS norm of all query heads and one of all key heads. Ranks add up their sums of squares."""

    def __init__(self, spec: AttentionSpec, builder: WeightBuilder, eps: float) -> None:
        self._eps, self._kernels, self._group = eps, builder.ctx.kernels, builder.ctx.mesh.tensor
        size, centered = spec.head_size, spec.centered_norms
        wholes = (
            builder.weight("q_norm.weight", spec.heads * size),
            builder.weight("k_norm.weight", spec.kv_heads * size),
        )
        self.weights = [
            builder.vector(
                whole.narrow(columns=channels(mine, size)), dtype=torch.float32 if centered else None, plus=centered
            )
            for whole, mine in zip(wholes, spec.share(self._group), strict=True)
        ]
        # A key head that several ranks hold is in the sum once for each.
        self._counts = spec.heads * size, max(spec.kv_heads, self._group.size) * size

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        flat = q.flatten(1), k.flatten(1)
        if self._group.size == 1:
            normed = [self._kernels.rms_norm(x, w, self._eps) for x, w in zip(flat, self.weights, strict=True)]
        else:
            sums = self._group.all_reduce(torch.stack([x.float().square().sum(1, keepdim=True) for x in flat]))
            normed = [
                (x * torch.rsqrt(squares / count + self._eps) * weight).to(x.dtype)
                for x, squares, count, weight in zip(flat, sums, self._counts, self.weights, strict=True)
            ]
        return normed[0].view(q.shape), normed[1].view(k.shape)


class Attention:
    output_name = "o_proj"

    def __init__(self, spec: AttentionSpec, builder: WeightBuilder, hidden: int) -> None:
        self._spec, self._kernels, self._group = spec, builder.ctx.kernels, builder.ctx.mesh.tensor
        size = spec.head_size
        queries, keys = spec.share(self._group)
        self._heads = [len(queries), len(keys), len(keys)] + [len(queries)] * spec.gated

        self.qkv_proj = builder.matrix(*self.input_weights(builder, hidden, queries, keys))
        outward = builder.linear(self.output_name, hidden, spec.heads * size)
        self.o_proj = builder.matrix(outward.narrow(columns=channels(queries, size)))
        self.qkv_bias = self.o_bias = self.qk_norm = self.sinks = None
        if spec.qkv_bias:
            biases = [builder.weight(f"{name}.bias", width) for name, width in self._widths.items()]
            self.qkv_bias = builder.vector(*(biases[n].narrow(columns=run) for n, run in self._runs(queries, keys)))
        if spec.output_bias and self._group.rank == 0:
            self.o_bias = builder.vector(builder.weight(f"{self.output_name}.bias", hidden))
        if spec.qk_norm_eps is not None:
            norms = _NormsAcrossHeads if spec.qk_norm_across_heads else _HeadNorms
            self.qk_norm = norms(spec, builder, spec.qk_norm_eps)
        if spec.sinks:
            sinks = builder.weight("sinks", spec.heads).narrow(columns=queries)
            self.sinks = builder.vector(sinks, dtype=torch.float32)
            builder.uses("sinks")
        if spec.softcap:
            builder.uses("softcap")
        if spec.gated:
            builder.uses("gate")
        self._pages = builder.state(KVCacheSpec(len(keys), size, spec.window), heads=(keys,))

    def input_weights(self, builder: WeightBuilder, hidden: int, queries: range, keys: range) -> list[Weight]:
        """The weights of these heads' queries, keys, values and any gates, in that order."""
        whole = builder.linears(self._widths, hidden, fused=("qkv_proj",))
        return [whole[n].narrow(rows=run) for n, run in self._runs(queries, keys)]

    @property
    def _widths(self) -> dict[str, int]:
        spec = self._spec
        keys = spec.kv_heads * spec.head_size
        return {"q_proj": spec.heads * spec.head_size * (1 + spec.gated), "k_proj": keys, "v_proj": keys}

    def _runs(self, queries: range, keys: range) -> list[tuple[int, range]]:
        """Which projection each part comes from, and which of its outputs. There, a head's gate follows its query."""
        size = self._spec.head_size
        shared = [(1, channels(keys, size)), (2, channels(keys, size))]
        if not self._spec.gated:
            return [(0, channels(queries, size)), *shared]
        halves = [(0, range(half * size, (half + 1) * size)) for half in channels(queries, 2)]
        return [*halves[::2], *shared, *halves[1::2]]

    def __call__(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        spec = self._spec
        projected = self.qkv_proj(x, self.qkv_bias).view(x.shape[0], -1, spec.head_size)
        q, k, v, *gates = projected.split_with_sizes(self._heads, 1)
        if self.qk_norm:
            q, k = self.qk_norm(q, k)
        self._kernels.rotate(q, k, rotation)
        pages, index = batch.states[self._pages], batch.indices[self._pages]
        mixed = pages.attend(q, k, v, index, spec.scale, spec.softcap, self.sinks)
        if gates:
            mixed = self._kernels.gate(mixed, gates[0].flatten(1))
        return self._group.all_reduce(self.o_proj(mixed, self.o_bias))
