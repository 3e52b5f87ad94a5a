"""Grouped-query attention, split among ranks by head."""

from dataclasses import dataclass

from torch import Tensor

from polystage.models.batch import Batch
from polystage.models.layers.norm import RMSNorm
from polystage.models.scope import Scope
from polystage.platforms.collectives import Group
from polystage.platforms.reference.pages import PageSpec
from polystage.platforms.reference.rowwise import Rotation


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # 0 sees everything
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None has no norm on queries and keys

    def splits(self, ranks: int) -> bool:
        """Whether so many ranks can each take whole key heads, or an equal part of one head's queries."""
        return ranks <= self.kv_heads or (ranks % self.kv_heads == 0 and self.heads % ranks == 0)

    def splits_evenly(self, ranks: int) -> bool:
        return self.splits(ranks) and (ranks > self.kv_heads or self.kv_heads % ranks == 0)

    def share(self, group: Group) -> tuple[range, range]:
        """A rank's query heads and key heads. A key head is replicated when there are more ranks than heads."""
        per_key = self.heads // self.kv_heads
        if group.size <= self.kv_heads:
            keys = group.share(self.kv_heads)
            return range(keys.start * per_key, keys.stop * per_key), keys
        queries = group.share(self.heads)
        return queries, range(queries.start // per_key, queries.start // per_key + 1)


class Attention:
    def __init__(self, spec: AttentionSpec, scope: Scope, hidden: int) -> None:
        self._spec, self._kernels, self._group = spec, scope.site.kernels, scope.site.mesh.tensor
        size = spec.head_size
        queries, keys = spec.share(self._group)
        self._heads = [len(queries), len(keys), len(keys)]
        channels = [range(heads.start * size, heads.stop * size) for heads in (queries, keys, keys)]
        widths = {"q_proj": spec.heads * size, "k_proj": spec.kv_heads * size, "v_proj": spec.kv_heads * size}

        whole = scope.linears(widths, hidden, fused=("qkv_proj",))
        self.qkv_proj = scope.matrix(*(each.narrow(rows=mine) for each, mine in zip(whole, channels, strict=True)))
        self.o_proj = scope.matrix(scope.linear("o_proj", hidden, spec.heads * size).narrow(columns=channels[0]))
        self.qkv_bias = self.o_bias = self.q_norm = self.k_norm = None
        if spec.qkv_bias:
            whole = [scope.weight(f"{name}.bias", width) for name, width in widths.items()]
            self.qkv_bias = scope.vector(
                *(each.narrow(columns=mine) for each, mine in zip(whole, channels, strict=True))
            )
        if spec.output_bias and self._group.rank == 0:
            self.o_bias = scope.vector(scope.weight("o_proj.bias", hidden))
        if spec.qk_norm_eps is not None:
            self.q_norm = RMSNorm(scope / "q_norm", size, spec.qk_norm_eps)
            self.k_norm = RMSNorm(scope / "k_norm", size, spec.qk_norm_eps)
        self._pages = scope.state(PageSpec(len(keys), size))

    def __call__(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        spec = self._spec
        q, k, v = self.qkv_proj(x, self.qkv_bias).view(x.shape[0], -1, spec.head_size).split_with_sizes(self._heads, 1)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        self._kernels.rotate(q, k, rotation)
        mixed = batch.states[self._pages].attend(q, k, v, batch.index, spec.scale, spec.window)
        return self._group.all_reduce(self.o_proj(mixed, self.o_bias))
