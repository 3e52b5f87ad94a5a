"""Choosing how to run a token stage: the pool, the parallel degrees, the form of the weights and the context."""

from collections.abc import Iterator

from polystage.models.stage import TokenStage
from polystage.placement.estimate import Estimate
from polystage.placement.fleet import Fleet
from polystage.placement.layouts import Choice, Degrees, Pool, pools
from polystage.placement.options import Options
from polystage.placement.precision import choose_dtype
from polystage.placement.sizing import Sizing
from polystage.platforms.registry import get_platform

_AMPLE = 1 << 16  # tokens of cache that a replica should have before cards go to another replica instead
_SHORTEST = 256  # the context is never shortened below this unless the user does it
_NARROW = 512  # experts are dealt out whole rather than sliced thinner than this


def choose(stage: TokenStage, fleet: Fleet, options: Options) -> Choice | None:
    """None if the degrees cannot be laid out at all."""
    candidates = [each for pool in pools(fleet, options) for each in _candidates(stage, pool, options)]
    if not candidates:
        return None
    length, sequences = candidates[0].length, candidates[0].sequences
    for tokens in (max(length, min(sequences * length, _AMPLE)), length):
        for sizing in candidates:
            # A host's cache is cheap to do without, and its ranks are costly to join across a network.
            if sizing.holds(_with_margin(sizing, length if sizing.layout.card.host else tokens)):
                return _choice(sizing, length)
    roomiest = max(candidates, key=_promise)
    if options.max_model_len is None:
        shortened = min(length, roomiest.most_tokens() // _with_margin(roomiest, 1) // _SHORTEST * _SHORTEST)
        return _choice(roomiest, shortened)
    return _choice(roomiest, 0)


def _choice(sizing: Sizing, length: int) -> Choice:
    """``length`` is the context, or 0 if none fits."""
    return Choice(sizing.plan(length or sizing.length), sizing.layout, sizing.options, fits=length > 0)


def _promise(sizing: Sizing) -> tuple[int, int, bool]:
    """Orders those that fall short, and those whose weights alone do not fit, by how near they come."""
    degrees = sizing.layout.degrees
    return sizing.most_tokens(rehearsed=False), degrees.tensor * degrees.pipeline, sizing.estimate.weights == "packed"


def _with_margin(sizing: Sizing, tokens: int) -> int:
    """A context that nobody asked for may take only half of a host's free memory."""
    unasked = sizing.options.max_model_len is None and sizing.options.gpu_memory_utilization is None
    return 2 * tokens if sizing.layout.card.host and unasked else tokens


def _candidates(stage: TokenStage, pool: Pool, options: Options) -> Iterator[Sizing]:
    """Best first."""
    dtype, _ = choose_dtype(stage, pool.card, options.dtype)
    layouts = [layout for degrees in _degrees(stage, pool, options) if (layout := pool.arrange(degrees))]
    if pool.card.host:
        layouts.sort(key=lambda each: each.degrees.ranks)
    else:
        layouts.sort(
            key=lambda each: (
                each.crosses_nodes,
                each.splits_island,
                -each.degrees.data,
                each.degrees.pipeline,
                not stage.splits_evenly(each.degrees.tensor),
                -each.degrees.ranks,
            )
        )
    for weights in _forms(stage, pool, options):
        for layout in layouts:
            ranks = layout.degrees.tensor
            whole = whole_experts(stage, options, ranks, choosing=not pool.card.host)
            if stage.splits(ranks, whole):
                yield Sizing(Estimate(stage, pool.card, dtype, weights, ranks, whole), layout, options)


def whole_experts(stage: TokenStage, options: Options, ranks: int, choosing: bool = False) -> bool:
    experts = stage.experts
    if ranks == 1 or experts is None:
        return False
    if options.enable_expert_parallel is not None:
        return options.enable_expert_parallel
    return choosing and options.degrees is None and ranks <= experts.experts and experts.width < _NARROW * ranks


def _degrees(stage: TokenStage, pool: Pool, options: Options) -> Iterator[Degrees]:
    layers, count = len(stage.layer_kinds), len(pool.seats)
    if options.degrees is not None:
        if options.degrees[1] <= layers:
            yield Degrees(*options.degrees)
    elif pool.card.host:
        yield from (Degrees(pipeline=parts) for parts in range(1, min(count, layers) + 1))
    else:
        for tensor in range(1, count + 1):
            for parts in range(1, min(count // tensor, layers) + 1):
                yield Degrees(tensor, parts, count // (tensor * parts))


def _forms(stage: TokenStage, pool: Pool, options: Options) -> list[str]:
    """The ways to hold the weights that ``--quantization`` allows, best first."""
    if options.rounding:
        return [options.rounding]
    if options.quantization == "none" or stage.packing is None:
        return ["expanded"]
    native = get_platform(pool.card.platform).kernels(pool.card).matrix.decodes_natively
    return ["packed"] if native else ["expanded", "packed"]
