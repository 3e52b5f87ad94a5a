"""The cards that one replica holds, through any number of restarts, and the processes that stand by on them."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from polystage.actors import nodes
from polystage.actors.rank import RankActor
from polystage.actors.reservation import in_bundle, reserve
from polystage.placement.plan import StagePlan

_SPARE_TIMEOUT = 30.0


class Berth:
    """Its actors and its placement group belong to the process that made it, and go when that process does."""

    def __init__(self, stage: StagePlan, placement: PlacementGroup) -> None:
        self.stage = stage
        self._placement = placement
        self._spares: list[Any] = []

    @classmethod
    async def reserve(cls, stage: StagePlan, held: set[tuple[str, str]]) -> "Berth":
        """For a stage of one replica. ``held`` is the nodes and cards that other replicas have."""
        return cls(stage, await reserve(stage.name, stage.ranks, stage.resource, held))

    async def actor(self, bundle: int) -> tuple[Any, int, str]:
        """A process that has not been a rank yet, its id, and its card."""
        if self._spares and (spare := self._spares[bundle]) is not None:
            self._spares[bundle] = None
            try:
                return spare, *await asyncio.wait_for(spare.identify.remote(self.stage.resource), _SPARE_TIMEOUT)
            except (RayError, asyncio.TimeoutError):
                ray.kill(spare)  # it died or stuck while it waited
        fresh = self._spawn(bundle)
        return fresh, *await fresh.identify.remote(self.stage.resource)

    def stand_by(self) -> None:
        """Start a spare for each rank. It imports torch and the kernels, and leaves the card alone."""
        self._dismiss()
        self._spares = [self._spawn(bundle) for bundle in range(len(self.stage.ranks))]
        for spare, rank in zip(self._spares, self.stage.ranks, strict=True):
            spare.warm.remote(rank.card)

    def release(self) -> None:
        self._dismiss()
        remove_placement_group(self._placement)

    def _dismiss(self) -> None:
        for spare in filter(None, self._spares):
            ray.kill(spare)
        self._spares = []

    def _spawn(self, bundle: int) -> Any:
        environment = {"runtime_env": {"env_vars": self.stage.environment}} if self.stage.environment else {}
        options = in_bundle(self._placement, bundle, self.stage.resource) | environment
        return RankActor.options(max_concurrency=3, enable_task_events=False, **options).remote()


async def lost_node(stage: StagePlan) -> bool:
    """Whether Ray has given up one of a stage's nodes."""
    try:
        alive = await asyncio.to_thread(nodes.alive)
    except RayError:
        return False  # the head is away, which says nothing about the others
    return not all(any(node.matches(rank.selector) for node in alive) for rank in stage.ranks)
