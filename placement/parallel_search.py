"""Choosing how to run a token stage: its devices, parallel sizes, weight format and context length."""

from polystage.models.stage import TokenStage
from polystage.placement.fleet import Fleet
from polystage.placement.layout_ranking import Layouts
from polystage.placement.options import Options
from polystage.placement.rank_layout import MainStageChoice, RankLayout, pools
from polystage.placement.token_sizing import TokenSizing

_AMPLE = 1 << 16  # tokens of cache that an engine should have, however fast a layout with less would be
_SHORTEST = 256  # the context is never shortened below this unless the user does it
_NEAR_MISSES = 16  # layouts that are sized exactly when none holds the whole context


def choose_token_split(stage: TokenStage, fleet: Fleet, options: Options) -> MainStageChoice | None:
    """None if the parallel sizes cannot be laid out at all."""
    ways = [each for pool in pools(fleet, options) for each in Layouts.on(stage, pool, options) if each.candidates]
    if not ways:
        return None
    first = ways[0].sizing(ways[0].candidates[0])
    length = first.length
    for tokens in dict.fromkeys((max(length, min(first.sequences * length, _AMPLE)), length)):
        for layouts in ways:
            # A host's cache is cheap to do without, and its ranks are costly to join across a network.
            if sizing := _best_that_holds(layouts, length if layouts.pool.card.host else tokens):
                return _choice(sizing, length)
    roomiest = max((each.sizing(layout) for each in ways for layout in _near_misses(each, length)), key=_closeness)
    if options.max_model_len is None:
        shortened = min(length, roomiest.most_tokens() // _with_margin(roomiest, 1) // _SHORTEST * _SHORTEST)
        return _choice(roomiest, shortened)
    return _choice(roomiest, 0)


def _best_that_holds(layouts: Layouts, tokens: int) -> TokenSizing | None:
    """A profile run is slow, so one that fails rules out the layouts that would have as many activations."""
    profiled: list[tuple[RankLayout, int]] = []
    for layout in layouts.ranked(tokens):
        tensor, data = layout.parallel.tensor, layout.parallel.data
        least = [size for each, size in profiled if each.parallel.tensor == tensor and each.parallel.data <= data]
        if least and not layout.card.host and layouts.room(layout, tokens, max(least)) < 1:
            continue
        sizing = layouts.sizing(layout)
        if sizing.holds(_with_margin(sizing, tokens)):
            return sizing
        if sizing.most_tokens(profiled=False) >= tokens:
            profiled.append((layout, sizing.activations))
    return None


def _near_misses(layouts: Layouts, length: int) -> list[RankLayout]:
    """The roomiest and the first of the largest, in their own order."""
    found = layouts.candidates
    if len(found) <= _NEAR_MISSES:
        return found
    roomiest = sorted(range(len(found)), key=lambda at: -layouts.room(found[at], length))[:_NEAR_MISSES]
    largest = max(range(len(found)), key=lambda at: found[at].parallel.world_size)
    return [found[at] for at in sorted({*roomiest, largest})]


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
