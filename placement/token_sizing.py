"""Sizing a token stage on a rank layout: the pipeline's layer split, and the KV cache that the memory left holds."""

import bisect
import functools
from dataclasses import dataclass

from polystage.engine.request import EngineConfig
from polystage.placement.memory_estimate import Footprint, MemoryEstimate
from polystage.placement.options import Options
from polystage.placement.plan import StagePlan
from polystage.placement.rank_layout import RankBudgets, RankLayout
from polystage.platforms.cards import GIB
from polystage.platforms.registry import get_platform

_KEPT_PREFIXES = GIB  # host memory that prefixes nobody is using may keep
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
        blocks = -(-tokens // self.layout.card.block_size)
        return bool(self._split(blocks, 0) and self._split(blocks, self._activations))

    def most_tokens(self, profiled: bool = True) -> int:
        """What the cache holds if it takes all the room there is."""
        if not self._split(1, 0):
            return 0
        return self._most_blocks(self._activations if profiled else 0) * self.layout.card.block_size

    def plan(self, length: int) -> StagePlan:
        """The plan for a context of ``length``, which overfills a card if ``holds`` says so."""
        card, degrees, estimate = self.layout.card, self.layout.degrees, self.estimate
        most = self._most_blocks(self._activations)
        # A host's memory is everybody's, so the cache leaves half unless the user has set a share.
        share = most // 2 if card.host and self.options.gpu_memory_utilization is None else most
        each = -(-length // card.block_size)
        blocks = max(each, min(share, self.sequences * each))
        count = len(estimate.stage.layer_kinds)
        even = [count * part // degrees.pipeline for part in range(degrees.pipeline + 1)]
        bounds = even if self._fits(even, blocks) else self._split(most, self._activations) or even

        ranks = []
        for number, slot in enumerate(self.layout.slots):
            part, rank = number // degrees.tensor % degrees.pipeline, number % degrees.tensor
            held = self._held(part, bounds[part], bounds[part + 1], rank)
            cache = blocks * held.block + self.sequences * held.slot
            ranks.append(self._shares.rank(slot, held.weights, estimate.load_overhead, cache, self._activations))
            ranks[-1].layers, ranks[-1].paged = (bounds[part], bounds[part + 1]), blocks * held.block
        block = sum(layer.block for layer in estimate.layers())
        platform = get_platform(card.platform)
        return StagePlan(
            name=estimate.stage.name,
            kind=estimate.stage.kind,
            dtype=estimate.dtype,
            weights=estimate.weights,
            weight_format=estimate.weight_format,
            limits=self._limits(length, blocks, _KEPT_PREFIXES // max(1, block) if card.host else None),
            ranks=ranks,
            resource=platform.resource,
            environment=platform.rank_environment(),
            tensor_parallel=degrees.tensor,
            expert_parallel=degrees.tensor if estimate.whole_experts else 1,
            pipeline_parallel=degrees.pipeline,
            data_parallel=degrees.data,
            stream_interval=_PACED_INTERVAL if self._shares.crowded else 0.0,
        )

    def _limits(self, length: int, blocks: int, kept: int | None) -> EngineConfig:
        card, parts = self.layout.card, self.layout.degrees.pipeline
        asked = self.options.max_draft_tokens
        drafts = _CPU_DRAFT_TOKENS * card.host if asked is None else min(asked, EngineConfig.spare_rows - 1)
        return EngineConfig(
            max_model_len=length,
            max_num_seqs=self.sequences,
            max_num_batched_tokens=min(
                self.options.max_num_batched_tokens or card.batch_tokens, self.sequences * length
            ),
            block_size=card.block_size,
            blocks=blocks,
            prefix_caching=self.options.enable_prefix_caching,
            max_idle_blocks=kept,
            # A card computes while the host schedules; a CPU has nothing to overlap.
            steps_in_flight=parts if parts > 1 or card.host else 2,
            max_draft_tokens=drafts,
            spare_rows=1 + drafts if card.host else EngineConfig.spare_rows,
        )

    @functools.cached_property
    def _shares(self) -> RankBudgets:
        return RankBudgets(self.layout.slots, self.options)

    @functools.cached_property
    def _activations(self) -> int:
        peak = self.estimate.activations(self._limits(self.length, 1, None))
        return self._shares.activations(peak, self.estimate.load_overhead)

    @functools.cached_property
    def _budgets(self) -> list[int]:
        """For each part of the pipeline, the smallest budget of its ranks in any replica."""
        degrees, budgets = self.layout.degrees, [self._shares.budget(slot) for slot in self.layout.slots]
        parts = [number // degrees.tensor % degrees.pipeline for number in range(len(budgets))]
        return [min(b for b, p in zip(budgets, parts, strict=True) if p == part) for part in range(degrees.pipeline)]

    def _held(self, part: int, start: int, stop: int, rank: int = 0) -> Footprint:
        ends = self.estimate.ends(rank) if part == 0 else Footprint()
        return functools.reduce(Footprint.plus, self.estimate.layers(rank)[start:stop], ends)

    def _bytes(self, part: Footprint, blocks: int) -> int:
        return part.weights + blocks * part.block + self.sequences * part.slot

    def _fits(self, bounds: list[int], blocks: int) -> bool:
        held = (self._held(part, bounds[part], bounds[part + 1]) for part in range(len(self._budgets)))
        return all(self._bytes(h, blocks) + self._activations <= b for h, b in zip(held, self._budgets, strict=True))

    def _split(self, blocks: int, activations: int) -> list[int] | None:
        """Where each part of the pipeline begins and the last ends, filling each in turn. None if layers are left."""
        layers, bounds = self._layers, [0]
        for part, budget in enumerate(self._budgets):
            room = budget - activations - (self.estimate.ends().weights if part == 0 else 0)
            stop, last = bounds[-1], len(layers) - (len(self._budgets) - 1 - part)
            while stop < last and (room := room - self._bytes(layers[stop], blocks)) >= 0:
                stop += 1
            if stop == bounds[-1]:
                return None
            bounds.append(stop)
        return bounds if bounds[-1] == len(layers) else None

    @functools.cached_property
    def _layers(self) -> list[Footprint]:
        return self.estimate.layers()

    def _most_blocks(self, activations: int) -> int:
        return max(0, bisect.bisect(range(1 << 32), False, key=lambda blocks: not self._split(blocks, activations)) - 1)
