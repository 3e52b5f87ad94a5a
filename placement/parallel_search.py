"""Choosing how to run a token stage: its devices, parallel sizes, weight format and context length."""

from collections.abc import Iterator
from dataclasses import replace

from polystage.models.stage import TokenStage
from polystage.placement.fleet import Fleet
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.placement.options import Options
from polystage.placement.precision import automatic_weights, choose_dtype
from polystage.placement.rank_layout import DevicePool, MainStageChoice, pools
from polystage.placement.token_sizing import TokenSizing
from polystage.platforms.parallel_config import ParallelConfig

_AMPLE = 1 << 16  # tokens of cache that a replica should have before cards go to another replica instead
_SHORTEST = 256  # the context is never shortened below this unless the user does it
_NARROW = 512  # expert parallelism is used where tensor parallelism would cut experts narrower than this


def choose_token_split(stage: TokenStage, fleet: Fleet, options: Options) -> MainStageChoice | None:
    """None if the parallel sizes cannot be laid out at all."""
    candidates = [each for pool in pools(fleet, options) for each in _candidates(stage, pool, options)]
    if not candidates:
        return None
    length, sequences = candidates[0].length, candidates[0].sequences
    for tokens in (max(length, min(sequences * length, _AMPLE)), length):
        for sizing in candidates:
            # A host's cache is cheap to do without, and its ranks are costly to join across a network.
            if sizing.holds(_with_margin(sizing, length if sizing.layout.card.host else tokens)):
                return _choice(sizing, length)
    roomiest = max(candidates, key=_closeness)
    if options.max_model_len is None:
        shortened = min(length, roomiest.most_tokens() // _with_margin(roomiest, 1) // _SHORTEST * _SHORTEST)
        return _choice(roomiest, shortened)
    return _choice(roomiest, 0)


def _choice(sizing: TokenSizing, length: int) -> MainStageChoice:
    """``length`` is the context, or 0 if none fits."""
    return MainStageChoice(sizing.plan(length or sizing.length), sizing.layout, sizing.options, fits=length > 0)


def _closeness(sizing: TokenSizing) -> tuple[int, int, bool]:
    """Orders candidates that do not fit, even in their weights alone, by how near they come."""
    return sizing.most_tokens(profiled=False), sizing.layout.parallel.world_size, sizing.estimate.weights == "packed"


def _with_margin(sizing: TokenSizing, tokens: int) -> int:
    """A context that nobody asked for may take only half of a host's free memory."""
    unasked = sizing.options.max_model_len is None and sizing.options.gpu_memory_utilization is None
    return 2 * tokens if sizing.layout.card.host and unasked else tokens


def _candidates(stage: TokenStage, pool: DevicePool, options: Options) -> Iterator[TokenSizing]:
    """Best first."""
    dtype, _ = choose_dtype(stage, pool.card, options.dtype)
    layouts = [layout for each in _splits(stage, pool, options) if (layout := pool.layout(*each))]
    if pool.card.host:
        layouts.sort(key=lambda each: len(each.slots))
    else:
        layouts.sort(
            key=lambda each: (
                each.crosses_nodes,
                each.splits_island,
                -each.replicas,
                each.parallel.pipeline,
                not stage.splits_evenly(each.parallel.tensor),
                -len(each.slots),
            )
        )
    for weights in _weight_modes(stage, pool, options, dtype):
        for layout in layouts:
            if stage.splits(layout.parallel):
                # A layer is the same size in any part of a pipeline.
                split = replace(layout.parallel, pipeline=1)
                estimate = MemoryEstimate(
                    stage, pool.card, dtype, weights, split, options.kv_cache_dtype, options.enforce_eager
                )
                yield TokenSizing(estimate, layout, options)


def _splits(stage: TokenStage, pool: DevicePool, options: Options) -> Iterator[tuple[ParallelConfig, int]]:
    """Each with its number of replicas."""
    layers, count = len(stage.cuts) - 1, len(pool.slots)
    if options.sizes_given:
        if (options.pipeline_parallel_size or 1) <= layers:
            yield options.parallel(stage.experts is not None)
    elif pool.card.host:
        yield from ((ParallelConfig(pipeline=parts), 1) for parts in range(1, min(count, layers) + 1))
    else:
        for tensor in range(1, count + 1):
            spread = _spreads_experts(stage, options, tensor)
            for parts in range(1, min(count // tensor, layers) + 1):
                yield ParallelConfig(tensor, parts, expert_parallel=spread), count // (tensor * parts)


def _spreads_experts(stage: TokenStage, options: Options, ranks: int) -> bool:
    experts = stage.experts
    if ranks == 1 or experts is None:
        return False
    if options.enable_expert_parallel is not None:
        return options.enable_expert_parallel
    return ranks <= experts.experts and experts.width < _NARROW * ranks


def _weight_modes(stage: TokenStage, pool: DevicePool, options: Options, dtype: str) -> list[str]:
    """The ways to hold the weights that ``--quantization`` allows, best first."""
    if options.online_quantization:
        return [options.online_quantization]
    if options.quantization == "none" or stage.packing is None:
        return ["expanded"]
    return ["packed"] if options.quantization == "packed" else automatic_weights(stage, pool.card, dtype)
