"""Sizing a diffusion stage: the least tensor parallelism that fits, then sequence parallelism for speed."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from polystage.engine.request import EngineConfig
from polystage.models.stage import DiffusionStage, FrameLimits
from polystage.models.weight_builder import ModelContext
from polystage.placement.fleet import Fleet
from polystage.placement.options import Options
from polystage.placement.plan import StagePlan
from polystage.placement.precision import choose_dtype
from polystage.placement.profile_run import profile_call
from polystage.placement.rank_layout import DevicePool, MainStageChoice, RankBudgets, RankLayout, pools
from polystage.placement.stage_cache import cached_per_stage
from polystage.platforms.cards import Card
from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.registry import get_platform

_WIDEST = 4  # every rank gathers all the keys, so beyond this many another replica is the better use of cards


class _Footprint(NamedTuple):
    weights: int
    weight_format: str
    load_overhead: int
    cache: int


def choose_diffusion_split(stage: DiffusionStage, fleet: Fleet, options: Options) -> MainStageChoice | None:
    """None if the parallel sizes cannot be laid out at all."""
    layouts = [each for pool in pools(fleet, options) for each in _layouts(stage, pool, options)]
    for layout in layouts:
        if _plan(stage, layout, options, profiled=False).fits and (plan := _plan(stage, layout, options)).fits:
            return MainStageChoice(plan, layout, options, fits=True)
    nearest = max(layouts, key=lambda each: each.parallel.tensor, default=None)
    return MainStageChoice(_plan(stage, nearest, options), nearest, options, fits=False) if nearest else None


def _layouts(stage: DiffusionStage, pool: DevicePool, options: Options) -> list[RankLayout]:
    """Best first. Cards that other stages are on are left to them if the rest will do with the same tensor degree."""
    free = DevicePool(pool.card, [slot for slot in pool.slots if not slot.device.taken])
    named = any(options.pin.places.values())
    choices = [free, pool] if 0 < len(free.slots) < len(pool.slots) and not named else [pool]
    layouts = [layout for each in choices for split in _splits(stage, each, options) if (layout := each.layout(*split))]
    return sorted(layouts, key=lambda each: (each.crosses_nodes, each.splits_island, each.parallel.tensor))


def _splits(stage: DiffusionStage, pool: DevicePool, options: Options) -> Iterator[tuple[ParallelConfig, int]]:
    """Each with its number of replicas."""
    if options.sizes_given:
        yield options.parallel()
        return
    for tensor in range(1, min(len(pool.slots), stage.heads) + 1):
        groups = 1 if pool.card.host else len(pool.slots) // tensor
        for sequence in range(groups // -(-groups // _WIDEST), 0, -1):
            yield ParallelConfig(tensor, sequence=sequence), groups // sequence


def _plan(stage: DiffusionStage, layout: RankLayout, options: Options, profiled: bool = True) -> StagePlan:
    card, parallel, shares = layout.card, layout.parallel, RankBudgets(layout.slots, options)
    dtype, _ = choose_dtype(stage, card, options.dtype)
    weights, bounds = options.online_quantization or "expanded", FrameLimits(*options.video_size)
    held = [_footprint(stage, card, dtype, weights, rank, parallel.tensor) for rank in range(parallel.tensor)]
    peak = _peak(stage, card, dtype, weights, parallel.tensor, parallel.sequence, bounds) if profiled else 0
    ranks = []
    for number, slot in enumerate(layout.slots):
        mine = held[parallel.coordinates(number).tensor]
        activations = shares.activations(peak, mine.load_overhead)
        ranks.append(shares.rank(slot, mine.weights, mine.load_overhead, mine.cache, activations))
    platform, tokens = get_platform(card.platform), stage.size(bounds)
    return StagePlan(
        name=stage.name,
        kind=stage.kind,
        dtype=dtype,
        weights=weights,
        weight_format=held[0].weight_format,
        limits=EngineConfig(tokens, 1, tokens, card.block_size, blocks=0),
        ranks=ranks,
        resource=platform.resource,
        environment=platform.rank_environment(),
        parallel=parallel,
        replicas=layout.replicas,
        video_size=options.video_size,
    )


def _ctx(card: Card, dtype: str, weights: str, mesh: Mesh) -> ModelContext:
    return ModelContext(
        torch.device("meta"), getattr(torch, dtype), get_platform(card.platform).kernels(card), mesh, weights
    )


@cached_per_stage
def _footprint(stage: DiffusionStage, card: Card, dtype: str, weights: str, rank: int, tensor: int) -> _Footprint:
    model, builder = stage.build(_ctx(card, dtype, weights, Mesh(Group(rank, tensor))))
    return _Footprint(builder.nbytes, builder.weight_format, builder.load_overhead, model.cache_bytes)


@cached_per_stage
def _peak(
    stage: DiffusionStage, card: Card, dtype: str, weights: str, tensor: int, sequence: int, bounds: FrameLimits
) -> int:
    # A layer frees all that it makes, so the peak of any number is that of one and a last one.
    mesh = Mesh(Group(0, tensor), layers=(0, 0), sequence=Group(0, sequence))
    return profile_call(stage.name, stage.build(_ctx(card, dtype, weights, mesh))[0], stage.dummy_inputs(bounds))
