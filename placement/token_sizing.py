"""Sizing a token stage on a rank layout: the pipeline's layer split, and the KV cache that the memory left holds."""

import bisect
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from polystage.engine.data_parallel import allocated
from polystage.engine.kv_transfer import STAGING_BYTES
from polystage.engine.request import EngineConfig
from polystage.models.speculative_config import SpeculativeConfig
from polystage.placement.cache_sizing import CacheSizing
from polystage.placement.memory_estimate import Footprint, MemoryEstimate, cache_traits
from polystage.placement.options import Options
from polystage.placement.plan import PREFILL, StagePlan
from polystage.placement.rank_layout import RankBudgets, RankLayout
from polystage.platforms.registry import get_platform

_CPU_DRAFT_TOKENS = 5  # on a card, a draft gives up async scheduling, which may cost more than it gains
_PACED_INTERVAL = 0.1


@dataclass
class TokenSizing:
    estimate: MemoryEstimate
    layout: RankLayout
    options: Options

    @property
    def length(self) -> int:
        """The context that is asked for."""
        return self.options.max_model_len or self.estimate.stage.default_context

    @functools.cached_property
    def sequences(self) -> int:
        """Unless the user says, layers' fixed state gets at most a sixteenth of a device."""
        count, each = self.layout.card.batch_sequences, sum(layer.slot for layer in self._layers)
        while each and count > 1 and count * each > sum(self._budgets) // 16:
            count //= 2
        return self.options.max_num_seqs or count

    def holds(self, tokens: int) -> bool:
        """Whether the cache has room for so many tokens. It profiles only if the weights fit."""
        limits = self._cache.sized(-(-tokens // self.layout.card.block_size))
        return bool(self._split(limits, 0) and self._split(limits, self.activations))

    def most_tokens(self, profiled: bool = True) -> int:
        """What the cache holds if it takes all the room there is."""
        if not self._split(self._cache.sized(1), 0):
            return 0
        return self._most_blocks(self._cache.sized, self.activations if profiled else 0) * self.layout.card.block_size

    def plan(self, length: int) -> StagePlan:
        """The plan for a context of ``length``, which overfills a card if ``holds`` says so."""
        card, parallel, estimate = self.layout.card, self.layout.parallel, self.estimate
        cache = replace(self._cache, limits=self._limits(length))
        most = self._most_blocks(cache.sized, self.activations)
        if card.cache_values:
            most = min(most, card.cache_values // (card.block_size * estimate.key_width) - (parallel.data > 1))
        # A host's memory is everybody's, so the cache leaves half unless the user has set a share.
        halved = card.host and self.options.gpu_memory_utilization is None
        limits = cache.final(self._most_blocks(cache.twice, self.activations) if halved else most)
        fixed = replace(cache.sized(cache.least), blocks=0)  # what does not grow with the cache's tokens
        cuts = estimate.stage.cuts
        even = [cuts[(len(cuts) - 1) * part // parallel.pipeline] for part in range(parallel.pipeline + 1)]
        bounds = even if self._fits(even, limits) else self._split(cache.sized(most), self.activations) or even

        ranks = []
        for number, slot in enumerate(self.layout.slots):
            part, rank = parallel.coordinates(number).pipeline, number % parallel.layer_size
            held = self._held(part, bounds[part], bounds[part + 1], rank)
            size = self._bytes(held, limits)
            ranks.append(self._shares.rank(slot, held.weights, estimate.load_overhead, size, self.activations))
            ranks[-1].layers, ranks[-1].paged = (bounds[part], bounds[part + 1]), size - self._bytes(held, fixed)
        platform = get_platform(card.platform)
        return StagePlan(
            name=estimate.stage.name,
            kind=estimate.stage.kind,
            dtype=estimate.dtype,
            weights=estimate.weights,
            weight_format=estimate.weight_format,
            limits=limits,
            ranks=ranks,
            resource=platform.resource,
            environment=platform.rank_environment(),
            parallel=parallel,
            replicas=self.layout.replicas,
            stream_interval=_PACED_INTERVAL if self._shares.crowded else 0.0,
            enforce_eager=estimate.enforce_eager,
            all2all_backend=self.options.all2all_backend,
        )

    def _limits(self, length: int) -> EngineConfig:
        """All but the cache's sizes."""
        card, parts = self.layout.card, self.layout.parallel.pipeline
        asked = self.options.speculative or SpeculativeConfig("ngram", _CPU_DRAFT_TOKENS * card.host)
        drafts = min(asked.num_speculative_tokens, EngineConfig.spare_rows - 1)
        rows = min(self.options.max_num_batched_tokens or card.batch_tokens, self.sequences * length)
        spare = 1 + drafts if card.host else EngineConfig.spare_rows
        if self.estimate.stage.drafter:
            # Its cost is measured, so any batch may draft. A recurrent model may run as many rows again.
            spare = min(rows, 2 * self.sequences * (1 + drafts))
        return EngineConfig(
            max_model_len=length,
            max_num_seqs=self.sequences,
            max_num_batched_tokens=rows,
            block_size=card.block_size,
            blocks=0,
            prefix_caching=self.options.enable_prefix_caching,
            # A card computes while the host schedules; a CPU has nothing to overlap.
            steps_in_flight=parts if parts > 1 or card.host else 2,
            max_draft_tokens=drafts,
            spare_rows=spare,
            adaptive_drafts=asked.adaptive,
            drafter_graphs=not asked.enforce_eager,
            max_drafting_seqs=asked.disable_by_batch_size,
            kv_cache_dtype=self.estimate.kv_cache_dtype,
        )

    @functools.cached_property
    def _cache(self) -> CacheSizing:
        limits, whole = self._limits(self.length), Footprint.total(self._layers)
        wanted = whole.slot > 0 and (limits.prefix_caching or limits.max_draft_tokens > 0)
        snapshots = wanted and cache_traits(self.estimate.stage).shares_prefixes
        return CacheSizing(limits, whole, snapshots, self.layout.card.host)

    @functools.cached_property
    def _shares(self) -> RankBudgets:
        return RankBudgets(self.layout.slots, self.options)

    @functools.cached_property
    def activations(self) -> int:
        peak = self.estimate.activations(self._cache.sized(1))
        return self._shares.activations(peak, self.estimate.load_overhead) + self._staging

    @property
    def _staging(self) -> int:
        """For KV transfers. A card's rank stages in its host's memory, which is no part of its budget."""
        if not self.layout.card.host or PREFILL not in self.options.pins:
            return 0
        largest = self._cache.final(self.sequences * self._cache.least)
        return min(STAGING_BYTES, self._bytes(self._cache.whole, largest))

    @functools.cached_property
    def _budgets(self) -> list[int]:
        """For each part of the pipeline, the smallest budget of its ranks in any replica."""
        parallel, budgets = self.layout.parallel, [self._shares.budget(slot) for slot in self.layout.slots]
        parts = [parallel.coordinates(number).pipeline for number in range(len(budgets))]
        return [min(b for b, p in zip(budgets, parts, strict=True) if p == part) for part in range(parallel.pipeline)]

    def _held(self, part: int, start: int, stop: int, rank: int = 0) -> Footprint:
        ends = self.estimate.ends(rank) if part == 0 else Footprint()
        return Footprint.total([ends, *self.estimate.layers(rank)[start:stop]])

    def _bytes(self, held: Footprint, limits: EngineConfig) -> int:
        return held.cache(allocated(limits, self.layout.parallel.data))

    def _fits(self, bounds: list[int], limits: EngineConfig) -> bool:
        held = (self._held(part, bounds[part], bounds[part + 1]) for part in range(len(self._budgets)))
        return all(
            h.weights + self._bytes(h, limits) + self.activations <= b for h, b in zip(held, self._budgets, strict=True)
        )

    def _split(self, limits: EngineConfig, activations: int) -> list[int] | None:
        """Where each part of the pipeline begins and the last ends, filling each in turn. None if layers are left."""
        sizes = {layer: layer.weights + self._bytes(layer, limits) for layer in set(self._layers)}
        before = list(itertools.accumulate(map(sizes.__getitem__, self._layers), initial=0))
        cuts, at, bounds = self.estimate.stage.cuts, 0, [0]
        for part, budget in enumerate(self._budgets):
            room = budget - activations - (self.estimate.ends().weights if part == 0 else 0)
            furthest = bisect.bisect(cuts, before[cuts[at]] + room, key=before.__getitem__) - 1
            stop = min(furthest, len(cuts) - (len(self._budgets) - part))
            if stop <= at:
                return None
            at = stop
            bounds.append(cuts[at])
        return bounds if at == len(cuts) - 1 else None

    @functools.cached_property
    def _layers(self) -> list[Footprint]:
        return self.estimate.layers()

    def _most_blocks(self, cache: Callable[[int], EngineConfig], activations: int) -> int:
        return max(0, bisect.bisect(range(1 << 32), False, key=lambda n: not self._split(cache(n), activations)) - 1)
