"""Qwen3-Next: the mathematics of Qwen3.5 with experts, from a checkpoint that fuses each gated-delta layer's inputs."""

import dataclasses

from polystage.models.checkpoint.weights import Weight
from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec
from polystage.models.families import qwen3_5
from polystage.models.layers.gated_delta import DeltaSpec, GatedDelta
from polystage.models.weight_builder import WeightBuilder


class _FusedDelta(GatedDelta):
    def input_weights(
        self, spec: DeltaSpec, builder: WeightBuilder, hidden: int, heads: range, keys: range
    ) -> tuple[list[Weight], list[Weight]]:
        """Both tensors go key head by key head: its q and k and its value heads' v and z, or their b and a."""
        per_key = spec.heads // spec.kv_heads
        # Of the value heads that each of these key heads serves, those that are this rank's.
        served = range(heads.start % per_key, (heads.stop - 1) % per_key + 1)

        def parts(name: str, key_runs: int, size: int) -> list[Weight]:
            """Each key head has so many runs of a key's size, and then two with ``size`` rows for each value head."""
            values = key_runs * spec.key_size
            stride = values + 2 * per_key * size
            whole = builder.linear(name, spec.kv_heads * stride, hidden)
            runs = [(run * spec.key_size, spec.key_size) for run in range(key_runs)]
            runs += [(values + (run * per_key + served.start) * size, len(served) * size) for run in range(2)]
            starts = ((key * stride + start, count) for start, count in runs for key in keys)
            return [whole.narrow(rows=range(start, start + count)) for start, count in starts]

        return parts("in_proj_qkvz", 2, spec.value_size), parts("in_proj_ba", 0, 1)


class _FusedDeltaSpec(DeltaSpec):
    def build(self, layer: WeightBuilder, hidden: int) -> GatedDelta:
        return _FusedDelta(self, layer / "linear_attn", hidden)


def qwen3_next(config: Config) -> DecoderSpec:
    spec = qwen3_5.moe(config)
    layers = (
        dataclasses.replace(each, mixer=_FusedDeltaSpec(**vars(each.mixer)))
        if isinstance(each.mixer, DeltaSpec)
        else each
        for each in spec.layers
    )
    return dataclasses.replace(spec, layers=tuple(layers))
