"""Finding each replica a place: the planned one while it lasts, and afterwards whatever the cluster still has."""

import asyncio
import time

from polystage.actors import nodes
from polystage.actors.berth import Berth, lost_node
from polystage.placement.plan import Plan, StagePlan

_RETRY = 60.0  # memory that other programs free is not something Ray reports


class Placer:
    def __init__(self, plan: Plan) -> None:
        self.faulty: set[tuple[str, str]] = set()  # nodes and cards that have reported a hardware error
        self._plan = plan
        self._berths: list[Berth] = []
        self._turn = asyncio.Lock()  # one at a time, so that each gets the cards that were planned for it

    async def place(self, stage: StagePlan, afresh: bool) -> Berth:
        """``stage`` is one replica, where it last was. Raises ``PolystageError`` with what is missing."""
        async with self._turn:
            held = {card for berth in self._berths for card in berth.stage.cards}
            if afresh or stage.cards & (held | self.faulty) or await lost_node(stage):
                stage = await asyncio.to_thread(self._replan, stage, held)
            self._berths.append(await Berth.reserve(stage, held))
            return self._berths[-1]

    def release(self, berth: Berth) -> None:
        self._berths.remove(berth)
        berth.release()

    async def capacity(self) -> object:
        """Something that changes when it is worth trying again."""
        alive = await asyncio.to_thread(nodes.alive)
        resource = self._plan.stages[0].resource or ""
        return [(node.id, node.available.get(resource)) for node in alive], time.monotonic() // _RETRY

    def _replan(self, stage: StagePlan, held: set[tuple[str, str]]) -> StagePlan:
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
        return replan(self._plan, stage, fleet, held, self.faulty)
