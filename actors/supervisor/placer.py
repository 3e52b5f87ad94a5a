"""Finding each replica a place: the planned one while it lasts, and afterwards whatever the cluster still has."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ray.exceptions import RayError
from ray.util.placement_group import remove_placement_group

from polystage.actors.supervisor import planning
from polystage.actors.supervisor.allocation import Allocation
from polystage.actors.supervisor.node_monitor import NodeMonitor
from polystage.actors.supervisor.reservation import Bundle, reserve
from polystage.actors.supervisor.resources import new_name
from polystage.placement.plan import Cards, Plan, RankPlan, StagePlan
from polystage.platforms.errors import PolystageError

_Place = tuple[str, str]  # a node, and a card's id or "cpu"
_RELEASE = 1.0  # seconds for Ray to count as free the cards that a replica has just left
_RETRY = 60.0  # memory that other programs free is not something Ray reports


class _CardMap:
    """Which card is used for each one that plans name. Ray gives another when other work has the planned one.

    Cards only ever trade names, so ranks that were planned apart stay apart, and those planned together stay together.
    """

    def __init__(self) -> None:
        self._actual: dict[_Place, _Place] = {}
        self._planned: dict[_Place, _Place] = {}

    def actual(self, stage: StagePlan) -> StagePlan:
        return _renamed(stage, self._actual)

    def planned(self, stage: StagePlan) -> StagePlan:
        return _renamed(stage, self._planned)

    def assign(self, planned: _Place, given: _Place) -> None:
        displaced, left = self._planned.get(given, given), self._actual.get(planned, planned)
        self._actual |= {displaced: left, planned: given}
        self._planned |= {left: displaced, given: planned}


def _renamed(stage: StagePlan, names: dict[_Place, _Place]) -> StagePlan:
    ranks = [replace(rank, device=names[rank.place][1] if rank.place in names else rank.device) for rank in stage.ranks]
    return replace(stage, ranks=ranks)


class Placer:
    """It owns the placement groups. Stages, of any model, share a card by running in the same bundle."""

    def __init__(self, supervisor: str) -> None:
        self.monitor = NodeMonitor()
        self.variables: dict[str, str] = {}  # as ``Change.variables``
        self.faulty: set[_Place] = set()  # nodes and cards that have reported a hardware error
        self._supervisor = supervisor
        self._sharing: set[tuple[_Place, str, str]] = set()  # a planned card, and two models that may both be on it
        self._allocations: list[Allocation] = []
        self._bundles: dict[_Place, Bundle] = {}  # every card in a placement group that is in use
        self._joining: list[Bundle] = []  # those of them that a replica will use, once Ray has supplied its others
        self._card_map = _CardMap()
        self._lock = asyncio.Lock()  # one at a time, so that each gets the cards that were planned for it

    def as_planned(self, stage: StagePlan) -> StagePlan:
        """For a plan that was made on the cluster as it now is."""
        return self._card_map.planned(stage)

    def as_actual(self, planned: StagePlan) -> StagePlan:
        return self._card_map.actual(planned)

    def allow_sharing(self, replicas: Iterable[StagePlan]) -> None:
        """A model that an update adds is planned beside others whose own plans know nothing of it."""
        on_cards = {(card, each.model) for each in replicas for card in each.cards}
        pairs = itertools.permutations(on_cards, 2)
        self._sharing = {(card, one, other) for (card, one), (same, other) in pairs if card == same}

    async def place(self, plan: Plan, planned: StagePlan, afresh: bool, shunned: Sequence[RankPlan] = ()) -> Allocation:
        """``planned`` is one replica, from the plan or an allocation. Raises ``PolystageError`` with what is missing.

        It is planned again if its place is lost or taken, or ``afresh``, and then gets none of the ``shunned`` places.
        """
        async with self._lock:
            stage = self._card_map.actual(planned)
            try:
                if afresh or self._crowded_out(stage) or not await self.sound(stage):
                    stage = await self._replan(plan, stage, shunned)
                return await self._allocate(stage, self._barred(shunned))
            except (RayError, asyncio.TimeoutError) as error:
                raise PolystageError(
                    f"Ray did not supply a place ({type(error).__name__}). Check ray status."
                ) from error

    def recover(self, allocations: Iterable[Allocation | None]) -> set[str]:
        """From a checkpoint, only these are in use. Returns the ids of their placement groups."""
        self._allocations, self._joining = list(filter(None, allocations)), []
        used = {bundle.placement.id for each in self._allocations for bundle in each.bundles}
        self._bundles = {place: bundle for place, bundle in self._bundles.items() if bundle.placement.id in used}
        return {each.hex() for each in used}

    def release(self, allocation: Allocation) -> None:
        self._allocations.remove(allocation)
        allocation.stop_spares()
        self._give_back(allocation.bundles)

    async def sound(self, stage: StagePlan) -> bool:
        return not stage.cards & self.faulty and not await self.monitor.lost(stage)

    async def cluster_resources(self, shunned: Sequence[RankPlan] = ()) -> planning.ClusterResources:
        reachable = [each.id for each in await self.monitor.reachable()]
        return planning.ClusterResources(reachable, frozenset(self._bundles), self._barred(shunned), self.variables)

    async def capacity(self, plan: Plan) -> object:
        """Something that changes when it is worth trying again."""
        try:
            alive = await self.monitor.reachable()
        except RayError:
            return None
        resources = [stage.resource or "" for stage in plan.stages]
        return [(node.id, *map(node.available.get, resources)) for node in alive], time.monotonic() // _RETRY

    async def _allocate(self, stage: StagePlan, barred: Cards) -> Allocation:
        planned = self._card_map.planned(stage)
        held = {place: bundle for place, bundle in self._bundles.items() if place in stage.cards}
        lacking = [rank for rank in stage.ranks if rank.place not in held]
        self._joining = list(held.values())
        try:
            name, ours = new_name(self._supervisor), frozenset(self._bundles)
            fresh = iter(await reserve(name, stage.name, lacking, stage.resource, ours, barred) if lacking else ())
            bundles = [held.get(rank.place) or next(fresh) for rank in stage.ranks]
            for rank, bundle in zip(planned.ranks, bundles, strict=True):
                if not rank.card.host:
                    self._card_map.assign(rank.place, (rank.node, bundle.card))
                    self._bundles[rank.node, bundle.card] = bundle
            self._allocations.append(
                Allocation(self._supervisor, self.variables, planned, self._card_map.actual(planned), bundles)
            )
            return self._allocations[-1]
        finally:
            self._joining = []
            self._give_back(list(held.values()))

    def _give_back(self, bundles: list[Bundle]) -> None:
        """Remove those of their placement groups that nothing uses any more."""
        used = {
            bundle.placement.id for each in (self._joining, *(b.bundles for b in self._allocations)) for bundle in each
        }
        self._bundles = {place: bundle for place, bundle in self._bundles.items() if bundle.placement.id in used}
        for placement in {bundle.placement.id: bundle.placement for bundle in bundles}.values():
            if placement.id not in used:
                remove_placement_group(placement)

    def _crowded_out(self, stage: StagePlan) -> bool:
        """Whether one of its cards now has a rank of another replica, and either was planned without the other."""
        planned = self._card_map.planned(stage)
        return any(
            stage.called_by(allocation.stage) not in other.shares_with
            or allocation.stage.called_by(stage) not in rank.shares_with
            for allocation in self._allocations
            for other in allocation.stage.ranks
            for rank, as_planned in zip(stage.ranks, planned.ranks, strict=True)
            if other.place == rank.place and not rank.card.host
            if (as_planned.place, stage.model, allocation.stage.model) not in self._sharing
        )

    def _barred(self, shunned: Sequence[RankPlan]) -> Cards:
        return frozenset(self.faulty | {each.place for each in shunned})

    async def _replan(self, plan: Plan, stage: StagePlan, shunned: Sequence[RankPlan]) -> StagePlan:
        """All that are placed keep their cards. Small stages whose places are not sound will want others too."""
        await asyncio.sleep(_RELEASE)
        mine = [each.stage for each in self._allocations if each.stage.model == stage.model]
        names = [each.name for each in mine if await self.sound(each)]
        if not stage.required and plan.main.name not in names:
            raise PolystageError(f"Stage {stage.name} is given no cards until stage {plan.main.name} has its own.")
        displaced = (each for each in plan.stages if names.count(each.name) < each.first_replicas)
        small = frozenset(each.name for each in displaced if each.kind == "batch")
        resources = await self.cluster_resources(shunned)
        return await planning.replan(plan, stage, [each.stage for each in self._allocations], small, shunned, resources)
