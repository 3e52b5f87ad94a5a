"""The models behind one endpoint."""

import asyncio
from typing import Any

from polystage.actors.supervisor.placer import Placer
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.core.errors import InvalidRequest, NotFound
from polystage.cluster.core.request_context import current_request
from polystage.cluster.frontend.admission import Admission
from polystage.cluster.frontend.drain import Drain
from polystage.cluster.frontend.served_model import RouteOf, ServedModel, Status
from polystage.placement.plan import Plan


class Frontend:
    def __init__(self, plans: list[Plan], route_of: RouteOf) -> None:
        placer, self.metrics = Placer(plans), Metrics()
        self.all = self.metrics.services = [ServedModel(plan, placer, self.metrics, route_of) for plan in plans]
        self.admission = Admission(sum(each.admission.most for each in self.all))
        self.drain = Drain()
        self.launching = True  # until they have first settled

    @property
    def statuses(self) -> list[Status]:
        return [each.status for each in self.all]

    def stop(self) -> None:
        for each in self.all:
            each.stop()

    async def settled(self) -> None:
        """Until each model has answered or never will."""
        while not all(each.settled for each in self.statuses):
            await asyncio.sleep(0.05)
        self.launching = False

    def named(self, name: str) -> ServedModel:
        if found := next((each for each in self.all if each.name == name), None):
            return found
        message = f"The model {name[:200]} does not exist. This server has {_names(self.all)}."
        raise NotFound(message, "model", "model_not_found")

    def giving(self, wanted: str, name: str | None = None) -> list[ServedModel]:
        """The one that is named, or else all that have this task."""
        among = [self.named(name)] if name else self.all
        if found := [each for each in among if each.task == wanted]:
            return found
        if len(among) > 1:
            raise InvalidRequest(f"No model here gives {wanted}. This server has {_names(among)}.", "model")
        raise InvalidRequest(f"{among[0].name} gives {among[0].task}, not {wanted}. Use {among[0].route}.", "model")

    def admit(self, wanted: str, name: str | None) -> ServedModel:
        """The model that a request is for. Each has its own limit, so that one's backlog turns nobody else away."""
        service, *others = self.giving(wanted, name)
        if others:
            raise InvalidRequest(f"model is missing. Give one of {_names([service, *others])}.", "model")
        if (context := current_request()) and not context.model:
            context.model = service.name
            if not context.background:
                context.quotas.enter_context(service.admission.counted())
        return service

    def describe(self) -> dict[str, Any]:
        ranks = [rank for each in self.all for replica in each.pipeline.replicas for rank in replica.stage.ranks]
        nodes = [
            {
                "name": name,
                "cards": [
                    {"device": f"{each.card.platform}:{each.id}", "card": each.card.name, "capacity": each.capacity}
                    for each in cards
                ],
            }
            for name, cards in sorted({rank.node: rank.node_cards for rank in ranks}.items())
        ]
        return {"models": [each.describe() for each in self.all], "nodes": nodes}


def _names(services: list[ServedModel]) -> str:
    return ", ".join(each.name for each in services)
