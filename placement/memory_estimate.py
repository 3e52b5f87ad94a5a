"""A rank's memory use, found by building its real modules on the meta device."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from polystage.engine.kv_cache import KVCache, quantizable
from polystage.engine.request import EngineConfig
from polystage.models.batch import SlotSpec, TokenModel
from polystage.models.stage import TokenStage
from polystage.models.weight_builder import LOADERS, ModelContext, WeightBuilder
from polystage.placement.profile_run import AttentionCosts, profile_graphs, profile_run
from polystage.placement.stage_cache import cached_per_stage
from polystage.platforms.cards import Card
from polystage.platforms.collectives import Mesh
from polystage.platforms.kernels import Kernels
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.reference.latent_attention import LatentCacheSpec
from polystage.platforms.reference.paged_attention import KVCacheSpec
from polystage.platforms.registry import get_platform


class Footprint(NamedTuple):
    """The bytes that some layers take on one rank."""

    weights: int = 0
    paged: tuple[tuple[int, int], ...] = ()  # each size of window, with 0 for none, and what a block of it takes
    slot: int = 0  # for each sequence that may run, and for each snapshot

    @classmethod
    def total(cls, parts: Iterable["Footprint"]) -> "Footprint":
        weights, slot, paged = 0, 0, Counter[int]()
        for part, count in Counter(parts).items():
            weights, slot = weights + count * part.weights, slot + count * part.slot
            for window, size in part.paged:
                paged[window] += count * size
        return cls(weights, tuple(sorted(paged.items())), slot)

    @property
    def block(self) -> int:
        """For a block in every group."""
        return sum(size for _, size in self.paged)

    def cache(self, limits: EngineConfig) -> int:
        pools = {each.window: each.blocks for each in limits.windows}
        paged = sum(size * pools.get(window, limits.blocks) for window, size in self.paged)
        return paged + (limits.max_num_seqs + limits.snapshots) * self.slot


_Settings = tuple[Card, str, str, ParallelConfig, str, bool]  # an estimate's fields after its stage


@dataclass(frozen=True)
class MemoryEstimate:
    """For one way of holding and splitting a stage. Layers that are alike are built once."""

    stage: TokenStage
    card: Card
    dtype: str
    weights: str  # as ``ModelContext.weights``
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False

    def layers(self, rank: int = 0) -> list[Footprint]:
        """One footprint for each layer. Rank 0's are the largest.

        Any cache outside the layers is counted with the first layer, which is always on the same rank.
        """
        parts = {kind: self._part(rank, (kind,)) for kind in self.kinds}
        first, *rest = (parts[kind] for kind in self.stage.layer_kinds)
        return [Footprint.total([first, self._part(rank, ())._replace(weights=0)]), *rest]

    def ends(self, rank: int = 0) -> Footprint:
        """The weights outside the layers: the embedding, the LM head, and any code predictor or drafter."""
        return Footprint(self._part(rank, ()).weights)

    def activations(self, limits: EngineConfig) -> int:
        buffers = get_platform(self.card.platform).kernels(self.card).dispatch.buffer_bytes(self.parallel)
        return _activations(self.stage, self._settings, limits) + buffers

    @functools.cached_property
    def weight_format(self) -> str:
        return self.build(0, self.kinds, ends=False)[1].weight_format

    @functools.cached_property
    def load_overhead(self) -> int:
        # Several loaders may each be at the same matrix of a different layer.
        return self.build(0, self.kinds * LOADERS, ends=True)[1].load_overhead

    @property
    def key_width(self) -> int:
        """The values in one position's keys, or its latent, in the layer that has most."""
        specs = self.build(0, self.kinds, ends=bool(self.stage.drafter))[1].states
        keys = [each.kv_heads * each.head_size for each in specs if isinstance(each, KVCacheSpec)]
        return max(keys + [each.rank for each in specs if isinstance(each, LatentCacheSpec)], default=1)

    @property
    def kinds(self) -> tuple[int, ...]:
        """One layer of each kind."""
        return tuple(sorted(set(self.stage.layer_kinds)))

    def build(
        self, rank: int, layers: tuple[int, ...], ends: bool, fast: bool = True
    ) -> tuple[TokenModel, WeightBuilder]:
        mesh = Mesh.unconnected(self.parallel, rank, layers, first=ends)
        kernels = get_platform(self.card.platform).kernels(self.card) if fast else Kernels()
        return self.stage.build(
            ModelContext(torch.device("meta"), getattr(torch, self.dtype), kernels, mesh, self.weights)
        )

    @property
    def _settings(self) -> _Settings:
        return self.card, self.dtype, self.weights, self.parallel, self.kv_cache_dtype, self.enforce_eager

    def _part(self, rank: int, layers: tuple[int, ...]) -> Footprint:
        parallel = self.parallel
        if parallel.eplb and self.stage.experts:
            # Each rank declares all experts, which is slow. Attention groups then differ only in their number of slots.
            slots = self.stage.experts.experts + parallel.redundant_experts
            longer = rank % parallel.expert < slots % parallel.expert
            rank = rank % parallel.tensor + (0 if longer else parallel.expert - parallel.tensor)
        return _part(self.stage, self._settings, rank, layers)


class CacheTraits(NamedTuple):
    quantizable: bool
    shares_prefixes: bool


@cached_per_stage
def cache_traits(stage: TokenStage) -> CacheTraits:
    mesh = Mesh(layers=tuple(sorted(set(stage.layer_kinds))), first=False)
    model, builder = stage.build(ModelContext(torch.device("meta"), torch.float32, mesh=mesh))
    return CacheTraits(any(map(quantizable, builder.states)), model.shares_prefixes)


@cached_per_stage
def _part(stage: TokenStage, settings: _Settings, rank: int, layers: tuple[int, ...]) -> Footprint:
    estimate = MemoryEstimate(stage, *settings)
    model, builder = estimate.build(rank, layers, ends=not layers)
    limits = EngineConfig(2, 1, 1, estimate.card.block_size, 1, kv_cache_dtype=estimate.kv_cache_dtype)
    states = zip(builder.states, KVCache(builder.states, builder.ctx, limits).states, strict=True)
    whole = model.drafter.states if model.drafter else ()
    parts = (
        Footprint(slot=state.nbytes)
        if isinstance(spec, SlotSpec)
        else Footprint(paged=((0 if number in whole else spec.window, state.nbytes),))
        for number, (spec, state) in enumerate(states)
    )
    return Footprint.total([Footprint(builder.nbytes), *parts])


@cached_per_stage
def _attention_costs(stage: TokenStage, card: Card) -> dict[Any, AttentionCosts]:
    """Filled by the profile runs, of which layouts with the same heads on a rank then share the slowest part."""
    return {}


@cached_per_stage
def _activations(stage: TokenStage, settings: _Settings, limits: EngineConfig) -> int:
    estimate = MemoryEstimate(stage, *settings)
    # A layer frees all it makes but its output, so the peak is that of each kind with another layer before it.
    layers = (*estimate.kinds, estimate.kinds[0])
    model, builder = estimate.build(0, layers, ends=True)
    known = _attention_costs(stage, estimate.card)
    peak = profile_run(model, builder, limits, known=known)
    if not estimate.card.host and builder.ctx.kernels != Kernels():
        # Whether a card's kernels pass their check is known only on the card, and the references need room too.
        peak = max(peak, profile_run(*estimate.build(0, layers, ends=True, fast=False), limits, known=known))
    return peak if estimate.enforce_eager else peak + profile_graphs(model, builder, limits)
