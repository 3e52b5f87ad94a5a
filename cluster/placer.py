"""Finding each replica a place: the planned one while it lasts, and afterwards whatever the cluster still has."""

import asyncio
import time

from ray.exceptions import RayError
from ray.util.placement_group import remove_placement_group

from polystage.actors import nodes
from polystage.actors.berth import Berth, lost_node
from polystage.actors.reservation import Spot, reserve
from polystage.placement.plan import Cards, Plan, RankPlan, StagePlan
from polystage.platforms.errors import PolystageError

_RELEASE = 1.0  # seconds for Ray to count as free the cards that a replica has just left
_RETRY = 60.0  # memory that other programs free is not something Ray reports


class Placer:
    """It owns the placement groups. Stages, of any model, share a card by running in the same bundle."""

    def __init__(self, plans: list[Plan]) -> None:
        self.faulty: set[tuple[str, str]] = set()  # nodes and cards that have reported a hardware error
        self._plans = {plan.model: plan for plan in plans}
        self._berths: list[Berth] = []
        self._spots: dict[tuple[str, str], Spot] = {}  # every card in a placement group that is in use
        self._instead: dict[tuple[str, str], str] = {}  # the card that Ray gave, for each that a plan named
        self._turn = asyncio.Lock()  # one at a time, so that each gets the cards that were planned for it

    async def place(self, stage: StagePlan, afresh: bool, shunned: RankPlan | None = None) -> Berth:
        """``stage`` is one replica, where it last was. Raises ``PolystageError`` with what is missing."""
        async with self._turn:
            try:
                for rank in stage.ranks:
                    rank.device = self._instead.get(rank.place, rank.device)
                if afresh or stage.cards & self.faulty or self._crowded_out(stage) or await lost_node(stage):
                    await asyncio.sleep(_RELEASE)
                    sound = [each.stage for each in list(self._berths) if await self._sound(each.stage)]
                    stage = await asyncio.to_thread(self._replan, stage, sound, shunned)
                    self._instead.clear()
                self._berths.append(Berth(stage, await self._seat(stage)))
            except (RayError, asyncio.TimeoutError) as error:
                raise PolystageError(
                    f"Ray did not supply a place ({type(error).__name__}). Check ray status."
                ) from error
            return self._berths[-1]

    def release(self, berth: Berth) -> None:
        self._berths.remove(berth)
        berth.dismiss()
        used = {spot.placement.id for each in self._berths for spot in each.spots}
        for placement in {spot.placement.id: spot.placement for spot in berth.spots}.values():
            if placement.id not in used:
                remove_placement_group(placement)
        self._spots = {place: spot for place, spot in self._spots.items() if spot.placement.id in used}

    async def capacity(self) -> object:
        """Something that changes when it is worth trying again."""
        try:
            alive = await asyncio.to_thread(nodes.alive)
        except RayError:
            return None
        resources = [stage.resource or "" for plan in self._plans.values() for stage in plan.stages]
        return [(node.id, *map(node.available.get, resources)) for node in alive], time.monotonic() // _RETRY

    async def _seat(self, stage: StagePlan) -> list[Spot]:
        held = {place: spot for place, spot in self._spots.items() if place in stage.cards}
        lacking = [rank for rank in stage.ranks if rank.place not in held]
        fresh = iter(await reserve(stage.name, lacking, stage.resource, frozenset(self._spots)) if lacking else ())
        spots = [held.get(rank.place) or next(fresh) for rank in stage.ranks]
        for rank, spot in zip(stage.ranks, spots, strict=True):
            if not rank.card.host:
                self._instead[rank.place] = rank.device = spot.card
                self._spots[rank.place] = spot
        return spots

    def _crowded_out(self, stage: StagePlan) -> bool:
        """Whether one of its cards now has a rank that its plan left no room for."""
        return any(
            other.place == rank.place
            and other.place in stage.cards
            and stage.called_by(berth.stage) not in other.shares_with
            for berth in self._berths
            for other in berth.stage.ranks
            for rank in stage.ranks
        )

    async def _sound(self, stage: StagePlan) -> bool:
        return not stage.cards & self.faulty and not await lost_node(stage)

    def _replan(self, stage: StagePlan, placed: list[StagePlan], shunned: RankPlan | None) -> StagePlan:
        # Imported only now: they bring in torch, and the first placement should not wait for that.
        from polystage.actors.survey import survey
        from polystage.placement.fleet import on_this_machine, read_fleet
        from polystage.placement.replan import Standing, replan

        plan = self._plans[stage.model]
        if simulated := plan.options.simulate:
            alive = nodes.alive()
            described = on_this_machine(read_fleet(simulated))
            fleet = [node for node in described if any(each.matches(node.selector) for each in alive)]
        else:
            fleet, _ = survey()
        if shunned and shunned.card.host:
            fleet = [node for node in fleet if node.selector != shunned.selector and shunned.selector]
        if not fleet:
            raise PolystageError(f"No node is left for stage {stage.name}. Add one.")
        names = [each.name for each in placed if each.model == stage.model]
        displaced = (each for each in plan.stages if names.count(each.name) < each.first_replicas)
        faulty: Cards = frozenset(self.faulty | ({shunned.place} if shunned else set()))
        small = frozenset(each.name for each in displaced if each.kind == "batch")
        return replan(plan, stage, fleet, Standing(tuple(placed), small, frozenset(self._spots), faulty))
