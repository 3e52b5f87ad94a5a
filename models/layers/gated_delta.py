"""Gated DeltaNet: linear attention with a recurrent state for each request, sharded by head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.batch import Batch, SlotSpec
from polystage.models.checkpoint.weights import Weight
from polystage.models.layers.heads import GroupedHeads, channels
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.gated_delta import DeltaShape, DeltaWeights
from polystage.platforms.reference.rowwise import Rotation


@dataclass(frozen=True)
class DeltaSpec(GroupedHeads):
    """Its ``heads`` are those of the values. Queries and keys both have ``kv_heads``."""

    key_size: int
    value_size: int
    taps: int
    norm_eps: float
    float32_memory: bool = True  # if not, a kernel may keep it in the compute type

    def build(self, layer: WeightBuilder, hidden: int) -> "GatedDelta":
        return GatedDelta(self, layer / "linear_attn", hidden)


def _runs(spec: DeltaSpec, heads: range, keys: range) -> list[range]:
    """These heads' channels among all the queries, then all the keys, then all the values."""
    width = spec.kv_heads * spec.key_size
    return [*(channels(keys, spec.key_size, at) for at in (0, width)), channels(heads, spec.value_size, 2 * width)]


class GatedDelta:
    def __init__(self, spec: DeltaSpec, builder: WeightBuilder, hidden: int) -> None:
        self._group, wide = builder.ctx.mesh.tensor, torch.float32
        heads, keys = spec.share(self._group)
        key_width, value_width = spec.kv_heads * spec.key_size, spec.heads * spec.value_size
        width, values = 2 * key_width + value_width, channels(heads, spec.value_size)
        runs = _runs(spec, heads, keys)

        inward, controls = self.input_weights(spec, builder, hidden, heads, keys)
        self.in_proj_qkvz = builder.matrix(*inward)
        # An error in a decay compounds along the sequence, so these few rows are never packed.
        self.in_proj_ba = builder.matrix(*controls, weights="expanded")
        self.out_proj = builder.matrix(builder.linear("out_proj", hidden, value_width).narrow(columns=values))

        conv1d = builder.weight("conv1d.weight", width, 1, spec.taps)
        by_tap = (conv1d.narrow(run, range(tap, tap + 1)) for tap in range(spec.taps) for run in runs)
        weights = DeltaWeights(
            filters=builder.vector(*by_tap, dtype=wide).view(spec.taps, -1),
            log_rates=builder.vector(builder.weight("A_log", spec.heads).narrow(columns=heads), dtype=wide),
            step_biases=builder.vector(builder.weight("dt_bias", spec.heads).narrow(columns=heads), dtype=wide),
            norm=builder.tensor("norm.weight", spec.value_size, dtype=wide),
            eps=spec.norm_eps,
        )
        builder.uses("delta")
        narrow = builder.ctx.dtype == torch.bfloat16 and not spec.float32_memory
        shape = DeltaShape(len(keys), len(heads), spec.key_size, spec.value_size, spec.taps, narrow)
        self._rule = rule = builder.ctx.kernels.delta(shape, weights)
        tails, memories = SlotSpec(rule.tail_shape, builder.ctx.dtype), SlotSpec(rule.memory_shape, rule.memory_dtype)
        self._tails = builder.state(tails, heads=(keys, keys, heads), split=rule.split_tails, join=rule.join_tails)
        self._memories = builder.state(memories, heads=(heads,), split=rule.split_memories, join=rule.join_memories)

    def input_weights(
        self, spec: DeltaSpec, builder: WeightBuilder, hidden: int, heads: range, keys: range
    ) -> tuple[list[Weight], list[Weight]]:
        """The weights of these heads' q, k, v and z, in that order, and those of their b and a."""
        value_width = spec.heads * spec.value_size
        qkv = builder.linear("in_proj_qkv", 2 * spec.kv_heads * spec.key_size + value_width, hidden)
        z = builder.linear("in_proj_z", value_width, hidden).narrow(rows=channels(heads, spec.value_size))
        controls = [builder.linear(f"in_proj_{name}", spec.heads, hidden).narrow(rows=heads) for name in "ba"]
        return [*(qkv.narrow(rows=run) for run in _runs(spec, heads, keys)), z], controls

    def __call__(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        if batch.delta_index is None:
            batch.delta_index = self._rule.index(batch.layout, batch.slots)
        tails, memories = batch.states[self._tails], batch.states[self._memories]
        mixed = self._rule(self.in_proj_qkvz(x), self.in_proj_ba(x), tails, memories, batch.delta_index)
        return self._group.all_reduce(self.out_proj(mixed))
