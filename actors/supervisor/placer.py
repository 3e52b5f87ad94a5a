"""Finding each replica a place: the planned one while it lasts, and afterwards whatever the cluster still has."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from ray.exceptions import RayError
from ray.util.placement_group import remove_placement_group

from polystage.actors.ray_env import nodes
from polystage.actors.supervisor.allocation import Allocation, lost_node
from polystage.actors.supervisor.reservation import Bundle, reserve
from polystage.placement.plan import Cards, Plan, RankPlan, StagePlan
from polystage.platforms.errors import PolystageError

_Place = tuple[str, str]  # a node, and a card's id or "cpu"
_RELEASE = 1.0  # seconds for Ray to count as free the cards that a replica has just left
_RETRY = 60.0  # memory that other programs free is not something Ray reports


class _StandIns:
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

    def __init__(self, plans: list[Plan]) -> None:
        self.faulty: set[_Place] = set()  # nodes and cards that have reported a hardware error
        self._plans = {plan.model: plan for plan in plans}
        self._allocations: list[Allocation] = []
        self._spots: dict[_Place, Bundle] = {}  # every card in a placement group that is in use
        self._joining: list[Bundle] = []  # those of them that a replica will use, once Ray has supplied its others
        self._stand_ins = _StandIns()
        self._turn = asyncio.Lock()  # one at a time, so that each gets the cards that were planned for it

    async def place(self, planned: StagePlan, afresh: bool, shunned: Sequence[RankPlan] = ()) -> Allocation:
        """``planned`` is one replica, from the plan or a berth. Raises ``PolystageError`` with what is missing.

        It is planned again if its place is lost or taken, or ``afresh``, and then gets none of the ``shunned`` places.
        """
        async with self._turn:
            stage = self._stand_ins.actual(planned)
            try:
                if afresh or stage.cards & self.faulty or self._crowded_out(stage) or await lost_node(stage):
                    await asyncio.sleep(_RELEASE)
                    sound = [each.stage for each in list(self._allocations) if await self._sound(each.stage)]
                    placed = [each.stage for each in self._allocations]
                    stage = await asyncio.to_thread(self._replan, stage, placed, sound, shunned)
                return await self._seat(stage, self._barred(shunned))
            except (RayError, asyncio.TimeoutError) as error:
                raise PolystageError(
                    f"Ray did not supply a place ({type(error).__name__}). Check ray status."
                ) from error

    def release(self, allocation: Allocation) -> None:
        self._allocations.remove(allocation)
        allocation.dismiss()
        self._give_back(allocation.spots)

    async def capacity(self) -> object:
        """Something that changes when it is worth trying again."""
        try:
            alive = await asyncio.to_thread(nodes.alive)
        except RayError:
            return None
        resources = [stage.resource or "" for plan in self._plans.values() for stage in plan.stages]
        return [(node.id, *map(node.available.get, resources)) for node in alive], time.monotonic() // _RETRY

    async def _seat(self, stage: StagePlan, barred: Cards) -> Allocation:
        planned = self._stand_ins.planned(stage)
        held = {place: spot for place, spot in self._spots.items() if place in stage.cards}
        lacking = [rank for rank in stage.ranks if rank.place not in held]
        self._joining = list(held.values())
        try:
            ours = frozenset(self._spots)
            fresh = iter(await reserve(stage.name, lacking, stage.resource, ours, barred) if lacking else ())
            spots = [held.get(rank.place) or next(fresh) for rank in stage.ranks]
            for rank, spot in zip(planned.ranks, spots, strict=True):
                if not rank.card.host:
                    self._stand_ins.assign(rank.place, (rank.node, spot.card))
                    self._spots[rank.node, spot.card] = spot
            self._allocations.append(Allocation(planned, self._stand_ins.actual(planned), spots))
            return self._allocations[-1]
        finally:
            self._joining = []
            self._give_back(list(held.values()))

    def _give_back(self, spots: list[Bundle]) -> None:
        """Remove those of their placement groups that nothing uses any more."""
        used = {spot.placement.id for each in (self._joining, *(b.spots for b in self._allocations)) for spot in each}
        self._spots = {place: spot for place, spot in self._spots.items() if spot.placement.id in used}
        for placement in {spot.placement.id: spot.placement for spot in spots}.values():
            if placement.id not in used:
                remove_placement_group(placement)

    def _crowded_out(self, stage: StagePlan) -> bool:
        """Whether one of its cards now has a rank of another replica, and either was planned without the other."""
        return any(
            stage.called_by(allocation.stage) not in other.shares_with
            or allocation.stage.called_by(stage) not in rank.shares_with
            for allocation in self._allocations
            for other in allocation.stage.ranks
            for rank in stage.ranks
            if other.place == rank.place and not rank.card.host
        )

    def _barred(self, shunned: Sequence[RankPlan]) -> Cards:
        return frozenset(self.faulty | {each.place for each in shunned})

    async def _sound(self, stage: StagePlan) -> bool:
        return not stage.cards & self.faulty and not await lost_node(stage)

    def _replan(
        self, stage: StagePlan, placed: list[StagePlan], sound: list[StagePlan], shunned: Sequence[RankPlan]
    ) -> StagePlan:
        """All that are ``placed`` keep their cards. Those that are not ``sound`` will want others too."""
        # Imported only now: they bring in torch, and the first placement should not wait for that.
        from polystage.actors.ray_env.survey import survey
        from polystage.placement.fleet import on_this_machine, read_fleet
        from polystage.placement.replan import Occupancy, replan

        plan = self._plans[stage.model]
        if simulated := plan.options.simulate:
            alive = nodes.alive()
            described = on_this_machine(read_fleet(simulated))
            fleet = [node for node in described if any(each.matches(node.selector) for each in alive)]
        else:
            fleet, _ = survey()
        hosts = [each.selector for each in shunned if each.card.host]
        fleet = [node for node in fleet if all(node.selector != each and each for each in hosts)]
        if not fleet:
            raise PolystageError(f"No node is left for stage {stage.name}. Add one.")
        names = [each.name for each in sound if each.model == stage.model]
        displaced = (each for each in plan.stages if names.count(each.name) < each.first_replicas)
        small = frozenset(each.name for each in displaced if each.kind == "batch")
        return replan(
            plan, stage, fleet, Occupancy(tuple(placed), small, frozenset(self._spots), self._barred(shunned))
        )
