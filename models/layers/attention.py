"""Grouped-query attention, split among ranks by head."""

from dataclasses import dataclass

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
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None has no norm on queries and keys
    centered_norms: bool = False  # those norms scale by one plus their weight
    gated: bool = False  # each channel of the result is multiplied by the sigmoid of a projection of the input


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
        self.qkv_bias = self.o_bias = self.q_norm = self.k_norm = None
        if spec.qkv_bias:
            biases = [builder.weight(f"{name}.bias", width) for name, width in self._widths.items()]
            self.qkv_bias = builder.vector(*(biases[n].narrow(columns=run) for n, run in self._runs(queries, keys)))
        if spec.output_bias and self._group.rank == 0:
            self.o_bias = builder.vector(builder.weight(f"{self.output_name}.bias", hidden))
        if spec.qk_norm_eps is not None:
            self.q_norm = RMSNorm(builder / "q_norm", size, spec.qk_norm_eps, spec.centered_norms)
            self.k_norm = RMSNorm(builder / "k_norm", size, spec.qk_norm_eps, spec.centered_norms)
        if spec.gated:
            builder.uses("gate")
        self._pages = builder.state(KVCacheSpec(len(keys), size))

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
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        self._kernels.rotate(q, k, rotation)
        mixed = batch.states[self._pages].attend(q, k, v, batch.index, spec.scale, spec.window)
        if gates:
            mixed = self._kernels.gate(mixed, gates[0].flatten(1))
        return self._group.all_reduce(self.o_proj(mixed, self.o_bias))
