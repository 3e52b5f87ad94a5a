"""Fitting a batch stage onto devices, each of which holds a whole replica."""

import functools
from typing import NamedTuple

import torch

from polystage.engine.request import Limits
from polystage.models.scope import Site
from polystage.models.stage import BatchStage
from polystage.placement.layouts import Seat, Shares
from polystage.placement.options import Options
from polystage.placement.plan import StagePlan
from polystage.placement.precision import choose_dtype
from polystage.placement.rehearsal import rehearse_jobs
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
    limits: Limits


@functools.lru_cache(maxsize=64)
def _needs(stage: BatchStage, card: Card, dtype: str, weights: str) -> _Needs:
    kernels = get_platform(card.platform).kernels(card)
    model, scope = stage.build(Site(torch.device("meta"), getattr(torch, dtype), kernels, weights=weights))
    largest = stage.blank(largest=True)
    size = stage.size(largest)
    # One job already fills a CPU, and the first result comes sooner for not waiting on the others.
    count = 1 if card.host else min(max(1, _FULL // size), _MOST_LARGEST)
    limits = Limits(size, 1 if card.host else _MOST_JOBS, count * size, card.block_size, blocks=0)
    peak = rehearse_jobs(stage.name, model, [largest] * count)
    return _Needs(scope.nbytes, scope.weight_format, scope.load_overhead, peak, limits)


def size_batch(stage: BatchStage, seats: list[Seat], options: Options) -> StagePlan:
    """The plan for a replica on each seat, whether or not it fits."""
    card, shares = seats[0].device.card, Shares(seats, options)
    dtype, _ = choose_dtype(stage, card, options.dtype)
    weights = options.quantization if options.quantization in ("int8", "int4") else "expanded"
    needs, platform = _needs(stage, card, dtype, weights), get_platform(card.platform)
    activations = shares.activations(needs.activations, needs.load_overhead)
    return StagePlan(
        name=stage.name,
        kind=stage.kind,
        dtype=dtype,
        weights=weights,
        weight_format=needs.weight_format,
        limits=needs.limits,
        ranks=[shares.rank(seat, needs.weights, needs.load_overhead, 0, activations) for seat in seats],
        resource=platform.resource,
        environment=platform.rank_environment(),
        data_parallel=len(seats),
    )
