"""The ways to lay a token stage out on a pool of devices, ranked by their predicted speed.

No profile run is made here, so activations get a fixed share of a card, and the cache gets all that is left.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from polystage.models.stage import TokenStage
from polystage.placement.load import Load
from polystage.placement.memory_estimate import Footprint, MemoryEstimate
from polystage.placement.options import Options, parallel_flags
from polystage.placement.precision import automatic_weights, choose_dtype
from polystage.placement.prediction import Engines, predict
from polystage.placement.rank_layout import DevicePool, RankBudgets, RankLayout
from polystage.placement.step_time import Spread, StepTimer
from polystage.placement.step_work import stage_work
from polystage.placement.token_sizing import TokenSizing
from polystage.platforms.cards import CardSpeed
from polystage.platforms.parallel_config import ParallelConfig

CLOSE = 1.1  # predictions within this factor of each other are not told apart
_CLEAR_GAIN = 1.5  # what attention groups, or a single replica, must gain at a load that is only assumed
_NARROW = 512  # expert parallelism is used where tensor parallelism would cut experts narrower than this
_ANY_TENSOR = 16  # a larger tensor group is a power of two, or whole nodes
_DATA_PIPELINES = (1, 2, 4)  # the depths that are tried with data-parallel attention
_UNLISTED = CardSpeed(1500, 20, 200, 100, 25)  # good enough to rank layouts by, and never shown


@dataclass
class Layouts:
    """For one pool, and one way of holding the weights."""

    stage: TokenStage
    pool: DevicePool
    options: Options
    dtype: str
    weights: str
    candidates: list[RankLayout]  # in the order that settles ties
    _footprints: dict[ParallelConfig, Footprint] = field(default_factory=dict)

    @classmethod
    def on(
        cls, stage: TokenStage, pool: DevicePool, options: Options, candidates: list[RankLayout] | None = None
    ) -> list["Layouts"]:
        """One for each way that ``--quantization`` allows, best first."""
        dtype, _ = choose_dtype(stage, pool.card, options.dtype)
        if candidates is None:
            candidates = [layout for each in _splits(stage, pool, options) if (layout := pool.layout(*each))]
            candidates.sort(key=functools.partial(_preference, stage))
        modes = _weight_modes(stage, pool, options, dtype)
        return [cls(stage, pool, options, dtype, weights, candidates) for weights in modes]

    def sizing(self, layout: RankLayout) -> TokenSizing:
        # A layer is the same size in any part of a pipeline.
        split, options = replace(layout.parallel, pipeline=1), self.options
        estimate = MemoryEstimate(
            self.stage, self.pool.card, self.dtype, self.weights, split, options.kv_cache_dtype, options.enforce_eager
        )
        return TokenSizing(estimate, layout, options)

    def room(self, layout: RankLayout, tokens: int, activations: int = 0) -> float:
        """The most requests of so many tokens that an engine could cache. Below 0 if its weights do not fit."""
        split = replace(layout.parallel, pipeline=1)
        if split not in self._footprints:
            estimate = self.sizing(layout).estimate
            self._footprints[split] = Footprint.total([estimate.ends(), *estimate.layers()])
        whole = self._footprints[split]
        paged = sum(size * min(window or tokens, tokens) for window, size in whole.paged) / self.pool.card.block_size
        return ((self._budget - activations) * layout.parallel.pipeline - whole.weights) / max(1, paged + whole.slot)

    def engines(self, layout: RankLayout, load: Load, activations: int) -> Engines:
        sizing, card = self.sizing(layout), self.pool.card
        speed = with_network(card.speed or _UNLISTED, [(s.node.network, len(s.node.cards)) for s in layout.slots])
        spread = Spread.of([slot.node.name for slot in layout.slots], layout.parallel)
        work, eager = stage_work(sizing.estimate), self.options.enforce_eager
        timer = StepTimer(self.stage, work, card, speed, self.dtype, layout.parallel, spread, eager)
        running = min(sizing.sequences, int(self.room(layout, load.length, activations)))
        rows = self.options.max_num_batched_tokens or card.batch_tokens
        return Engines(timer, layout.replicas, running, rows, model_drafts(self.options))

    def ranked(self, tokens: int) -> Iterator[RankLayout]:
        """Those that may have a cache of so many tokens, best first."""
        if self.pool.card.host or len(self.candidates) == 1:
            yield from self.candidates
            return
        for tier in dict.fromkeys(map(_tier, self.candidates)):
            alike = [each for each in self.candidates if _tier(each) == tier]
            roomy = [each for each in alike if self.room(each, tokens, self.likely_activations) >= 1]
            # An autoscaler needs replicas to add and remove.
            yield from self._by_speed(roomy) if len(roomy) > 1 and not self.options.min_replicas else roomy
            yield from (e for e in alike if self.room(e, tokens, self.likely_activations) < 1 <= self.room(e, tokens))

    @property
    def likely_activations(self) -> int:
        return max(0, self._budget) // 16

    def _by_speed(self, layouts: list[RankLayout]) -> Iterator[RankLayout]:
        context = self.options.max_model_len or self.stage.default_context
        load = self.options.load.filled(self.pool.card, len(self.pool.slots), context)

        def score(layout: RankLayout) -> tuple[bool, float]:
            within, speed = predict(self.engines(layout, load, self.likely_activations), load).score
            return within, speed if self.options.load.concurrency else speed / _gain_needed(layout)

        scores = dict(enumerate(map(score, layouts)))
        while scores:
            within, fastest = max(scores.values())
            at = next(at for at, each in scores.items() if each >= (within, fastest / CLOSE))
            del scores[at]
            yield layouts[at]

    @functools.cached_property
    def _budget(self) -> int:
        return max(map(RankBudgets(self.pool.slots, self.options).budget, self.pool.slots))


def with_network(speed: CardSpeed, nodes: list[tuple[float | None, int]]) -> CardSpeed:
    """From each node's stated network, if any, and its number of cards. The slowest counts."""
    if not any(network for network, _ in nodes):
        return speed
    rates = (network / 1e9 / max(1, cards) if network else speed.network_gb_s for network, cards in nodes)
    return replace(speed, network_gb_s=min(rates))


def model_drafts(options: Options) -> int:
    """The most draft tokens in a step. Those of n-grams depend on the text alone, so they are not counted."""
    asked = options.speculative
    return asked.num_speculative_tokens if asked and asked.method != "ngram" else 0


def layout_flags(parallel: ParallelConfig, replicas: int) -> dict[str, Any]:
    """The fewest options that ask for this layout."""
    flags = {key: value for key, value in parallel_flags(parallel, replicas).items() if value is True or value > 1}
    return flags or {"replicas": 1}


def _tier(layout: RankLayout) -> tuple[bool, bool]:
    return layout.crosses_nodes, layout.splits_island


def _gain_needed(layout: RankLayout) -> float:
    """Attention groups are slow at light loads and need more collectives. A single replica has none to fail over to."""
    return _CLEAR_GAIN ** ((layout.parallel.data > 1) + (layout.replicas == 1))


def _preference(stage: TokenStage, layout: RankLayout) -> tuple[int, ...]:
    """Replicas fail, restart and scale one at a time, and a pipeline makes each request slower."""
    if layout.card.host:
        return (len(layout.slots),)
    parallel, uneven = layout.parallel, not stage.splits_evenly(layout.parallel.tensor)
    simplest = parallel.data > 1, parallel.pipeline, parallel.data
    return *_tier(layout), -layout.replicas, *simplest, uneven, -len(layout.slots)


def _splits(stage: TokenStage, pool: DevicePool, options: Options) -> Iterator[tuple[ParallelConfig, int]]:
    """Each with its number of replicas."""
    layers, count = len(stage.cuts) - 1, len(pool.slots)
    if options.sizes_given:
        parallel, replicas = options.parallel(stage.experts is not None)
        if parallel.pipeline <= layers and stage.splits(parallel):
            yield parallel, replicas
    elif pool.card.host:
        yield from ((ParallelConfig(pipeline=parts), 1) for parts in range(1, min(count, layers) + 1))
    elif count:
        nodes = list(Counter(slot.node.name for slot in pool.slots).values())
        sizes = [size for size in tensor_sizes(count, max(nodes)) if not _outdone(stage, size, nodes)]
        for parallel in shapes(stage, options, sizes, count, max(nodes)):
            yield parallel, count // parallel.world_size


def tensor_sizes(count: int, per_node: int) -> list[int]:
    return [n for n in range(1, count + 1) if n <= _ANY_TENSOR or n % per_node == 0 or n.bit_count() == 1]


def _outdone(stage: TokenStage, size: int, nodes: list[int]) -> bool:
    """Whether it divides the heads unevenly, though the nodes have as many groups of a larger size that does not."""
    larger = (each for each in range(size + 1, max(nodes) + 1) if stage.splits_evenly(each))
    as_many = (sum(n // each for n in nodes) == sum(n // size for n in nodes) for each in larger)
    return size < max(nodes) and not stage.splits_evenly(size) and any(as_many)


def shapes(
    stage: TokenStage, options: Options, sizes: list[int], count: int, per_node: int
) -> Iterator[ParallelConfig]:
    """Of a replica on at most ``count`` cards, with one of these tensor-parallel ``sizes``."""
    layers, experts = len(stage.cuts) - 1, stage.experts
    for tensor in sizes:
        split = _split(options, tensor, 1, _spreads_experts(stage, options, tensor))
        if stage.splits(split):
            yield from (replace(split, pipeline=parts) for parts in range(1, min(count // tensor, layers) + 1))
        if not experts or options.enable_expert_parallel is False or tensor > per_node:
            continue
        for parts in (each for each in _DATA_PIPELINES if each <= layers):
            for data in _data_sizes(tensor, count // parts, per_node):
                if stage.splits(split := _split(options, tensor, data, True)):
                    yield replace(split, pipeline=parts)


def _split(options: Options, tensor: int, data: int, spread: bool) -> ParallelConfig:
    return ParallelConfig(tensor, data=data, expert_parallel=spread, eplb=options.eplb if spread else None)


def _data_sizes(tensor: int, count: int, per_node: int) -> list[int]:
    """Those that give a power of two, or the whole nodes in a simple fraction of the cards."""
    ranks = {1 << power for power in range(count.bit_length())} | {count, min(count, per_node)}
    ranks |= {count * share // 12 // per_node * per_node for share in (3, 4, 6, 8, 9)}
    return sorted({each // tensor for each in ranks} - {0, 1})


def _spreads_experts(stage: TokenStage, options: Options, ranks: int) -> bool:
    experts = stage.experts
    if ranks == 1 or experts is None:
        return False
    if options.enable_expert_parallel is not None:
        return options.enable_expert_parallel
    return ranks <= experts.experts and experts.width < _NARROW * ranks


def _weight_modes(stage: TokenStage, pool: DevicePool, options: Options, dtype: str) -> list[str]:
    if options.online_quantization:
        return [options.online_quantization]
    if options.quantization == "none" or stage.packing is None:
        return ["expanded"]
    return ["packed"] if options.quantization == "packed" else automatic_weights(stage, pool.card, dtype)
