"""Sizing a batch stage (an encoder or a codec): one whole replica on each device."""

from typing import NamedTuple

import torch

from polystage.engine.request import EngineConfig
from polystage.models.stage import BatchStage, FrameLimits
from polystage.models.weight_builder import ModelContext
from polystage.placement.options import Options
from polystage.placement.plan import StagePlan
from polystage.placement.precision import choose_dtype
from polystage.placement.profile_run import profile_call
from polystage.placement.rank_layout import DeviceSlot, RankBudgets
from polystage.placement.stage_cache import cached_per_stage
from polystage.platforms.cards import Card
from polystage.platforms.registry import get_platform

_FULL = 8192  # jobs whose sizes add up to this keep a card busy
_MOST_LARGEST = 4
_MOST_JOBS = 16


class _Needs(NamedTuple):
    weights: int
    weight_format: str
    load_overhead: int
    activations: int
    limits: EngineConfig


@cached_per_stage
def _needs(stage: BatchStage, card: Card, dtype: str, weights: str, bounds: FrameLimits) -> _Needs:
    kernels = get_platform(card.platform).kernels(card)
    model, builder = stage.build(ModelContext(torch.device("meta"), getattr(torch, dtype), kernels, weights=weights))
    size = stage.size(stage.dummy_inputs(bounds._replace(tile=0)))
    # One job already fills a CPU, and the first result comes sooner for not waiting on the others.
    singly = card.host or not stage.batches
    count = 1 if singly else min(max(1, _FULL // size), _MOST_LARGEST)
    limits = EngineConfig(size, 1 if singly else _MOST_JOBS, count * size, card.block_size, blocks=0)
    peak = profile_call(stage.name, model, [stage.dummy_inputs(bounds)] * count)
    return _Needs(builder.nbytes, builder.weight_format, builder.load_overhead, peak, limits)


def size_batch(stage: BatchStage, slots: list[DeviceSlot], options: Options, tile: int) -> StagePlan:
    """The plan for a replica on each slot, whether or not it fits."""
    card, shares = slots[0].device.card, RankBudgets(slots, options)
    dtype, _ = choose_dtype(stage, card, options.dtype)
    weights, bounds = (
        options.online_quantization or "expanded",
        FrameLimits(*options.video_size, tile if stage.tiles else 0),
    )
    needs, platform = _needs(stage, card, dtype, weights, bounds), get_platform(card.platform)
    activations = shares.activations(needs.activations, needs.load_overhead)
    return StagePlan(
        name=stage.name,
        kind=stage.kind,
        dtype=dtype,
        weights=weights,
        weight_format=needs.weight_format,
        limits=needs.limits,
        ranks=[shares.rank(slot, needs.weights, needs.load_overhead, 0, activations) for slot in slots],
        resource=platform.resource,
        environment=platform.rank_environment(),
        replicas=len(slots),
        tile=bounds.tile,
        video_size=options.video_size,
    )
