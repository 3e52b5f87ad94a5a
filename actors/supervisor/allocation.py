"""The place that one replica has, through any number of restarts, and the processes that stand by there."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError

from polystage.actors.ray_env import nodes
from polystage.actors.supervisor.reservation import Bundle, in_bundle
from polystage.actors.worker.rank import RankActor
from polystage.placement.plan import StagePlan

_SPARE_TIMEOUT = 30.0


class Allocation:
    """Its actors belong to the process that made it, and go when that process does."""

    def __init__(self, planned: StagePlan, stage: StagePlan, spots: list[Bundle]) -> None:
        """For one replica, with a spot for each rank. ``stage`` is ``planned`` on the cards that Ray gave for it."""
        self.planned, self.stage, self.spots = planned, stage, spots
        self._spares: list[Any] = []

    def check_cards(self) -> None:
        """Each rank has a card that no other rank of the group has, and it is the card of its bundle."""
        on_cards = [each for each in zip(self.stage.ranks, self.spots, strict=True) if not each[0].card.host]
        if len(self.stage.cards) < len(on_cards) or any(rank.device != spot.card for rank, spot in on_cards):
            given = ", ".join(f"card {spot.card} of {rank.node}" for rank, spot in on_cards)
            raise RuntimeError(f"each rank needs its own card, but they were given {given}")

    async def actor(self, rank: int) -> tuple[Any, int]:
        """A process that has not been a rank yet, and its id."""
        if self._spares and (spare := self._spares[rank]) is not None:
            self._spares[rank] = None
            try:
                return spare, await asyncio.wait_for(spare.pid.remote(), _SPARE_TIMEOUT)
            except (RayError, asyncio.TimeoutError):
                ray.kill(spare)  # it died or stuck while it waited
        fresh = self._spawn(rank)
        return fresh, await fresh.pid.remote()

    def stand_by(self) -> None:
        """Start a spare for each rank. It imports torch and the kernels, and leaves the card alone."""
        self.dismiss()
        self._spares = [self._spawn(rank) for rank in range(len(self.stage.ranks))]
        for spare, rank in zip(self._spares, self.stage.ranks, strict=True):
            spare.warm.remote(rank.card)

    def dismiss(self) -> None:
        for spare in filter(None, self._spares):
            ray.kill(spare)
        self._spares = []

    def _spawn(self, rank: int) -> Any:
        environment = {"runtime_env": {"env_vars": self.stage.environment}} if self.stage.environment else {}
        options = in_bundle(*self.spots[rank][:2], self.stage.resource) | environment
        return RankActor.options(max_concurrency=3, enable_task_events=False, **options).remote()


async def lost_node(stage: StagePlan) -> bool:
    """Whether Ray has given up one of a stage's nodes."""
    try:
        alive = await asyncio.to_thread(nodes.alive)
    except RayError:
        return False  # the head is away, which says nothing about the others
    return not all(any(node.matches(rank.selector) for node in alive) for rank in stage.ranks)
