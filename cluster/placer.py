"""Finding each replica a place: the planned one while it lasts, and afterwards whatever the cluster still has."""

import asyncio
import time

from ray.exceptions import RayError

from polystage.actors import nodes
from polystage.actors.berth import Berth, lost_node
from polystage.placement.plan import Plan, RankPlan, StagePlan
from polystage.platforms.errors import PolystageError

_RELEASE = 1.0  # seconds for Ray to count as free the cards that a replica has just left
_RETRY = 60.0  # memory that other programs free is not something Ray reports


class Placer:
    def __init__(self, plan: Plan) -> None:
        self.faulty: set[tuple[str, str]] = set()  # nodes and cards that have reported a hardware error
        self._plan = plan
        self._berths: list[Berth] = []
        self._turn = asyncio.Lock()  # one at a time, so that each gets the cards that were planned for it

    async def place(self, stage: StagePlan, afresh: bool, shunned: RankPlan | None = None) -> Berth:
        """``stage`` is one replica, where it last was. Raises ``PolystageError`` with what is missing."""
        async with self._turn:
            held = {card for berth in self._berths for card in berth.stage.cards}
            try:
                if afresh or stage.cards & (held | self.faulty) or await lost_node(stage):
                    await asyncio.sleep(_RELEASE)
                    stage = await asyncio.to_thread(self._replan, stage, held, shunned)
                self._berths.append(await Berth.reserve(stage, held))
            except (RayError, asyncio.TimeoutError) as error:
                raise PolystageError(
                    f"Ray did not supply a place ({type(error).__name__}). Check ray status."
                ) from error
            return self._berths[-1]

    def release(self, berth: Berth) -> None:
        self._berths.remove(berth)
        berth.release()

    async def capacity(self) -> object:
        """Something that changes when it is worth trying again."""
        try:
            alive = await asyncio.to_thread(nodes.alive)
        except RayError:
            return None
        resource = self._plan.stages[0].resource or ""
        return [(node.id, node.available.get(resource)) for node in alive], time.monotonic() // _RETRY

    def _replan(self, stage: StagePlan, held: set[tuple[str, str]], shunned: RankPlan | None) -> StagePlan:
        # Imported only now: they bring in torch, and the first placement should not wait for that.
        from polystage.actors.survey import survey
        from polystage.placement.fleet import on_this_machine, read_fleet
        from polystage.placement.replan import replan

        if simulated := self._plan.options.simulate:
            alive = nodes.alive()
            described = on_this_machine(read_fleet(simulated))
            fleet = [node for node in described if any(each.matches(node.selector) for each in alive)]
        else:
            fleet, _ = survey()
        if shunned and shunned.card.host:
            fleet = [node for node in fleet if node.selector != shunned.selector and shunned.selector]
        if not fleet:
            raise PolystageError(f"No node is left for stage {stage.name}. Add one.")
        return replan(
            self._plan, stage, fleet, held, self.faulty | ({(shunned.node, shunned.device)} if shunned else set())
        )
