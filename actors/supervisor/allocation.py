"""The bundles that one replica holds through any number of restarts, and the warm spares in them."""

import asyncio
from collections.abc import Callable

from ray.exceptions import RayError

from polystage.actors.supervisor.reservation import Bundle, in_bundle
from polystage.actors.supervisor.resources import RankProcess
from polystage.placement.plan import StagePlan

_SPARE_CHECK, _SPARE_TIMEOUT = 8.0, 30.0  # seconds


class Allocation:
    def __init__(
        self, supervisor: str, variables: dict[str, str], planned: StagePlan, stage: StagePlan, bundles: list[Bundle]
    ) -> None:
        """With a bundle for each rank. ``stage`` is ``planned`` on the cards that Ray gave for it."""
        self.planned, self.stage, self.bundles = planned, stage, bundles
        self.spares: dict[int, RankProcess] = {}
        self._supervisor, self._variables = supervisor, variables

    def check_cards(self) -> None:
        """Each rank has a card that no other rank of the group has, and it is the card of its bundle."""
        on_cards = [each for each in zip(self.stage.ranks, self.bundles, strict=True) if not each[0].card.host]
        if len(self.stage.cards) < len(on_cards) or any(rank.device != bundle.card for rank, bundle in on_cards):
            given = ", ".join(f"card {bundle.card} of {rank.node}" for rank, bundle in on_cards)
            raise RuntimeError(f"each rank needs its own card, but they were given {given}")

    async def process(self, rank: int) -> RankProcess:
        """One that has not been a rank yet."""
        await self._check_spare(rank)
        return self.spares.pop(rank, None) or self._spawn(rank)

    async def keep_spares(self, changed: Callable[[], None]) -> None:
        """One for each rank, until it is cancelled. A spare imports torch and the kernels, but takes no card."""
        while True:
            for number, rank in enumerate(self.stage.ranks):
                await self._check_spare(number)
                if number not in self.spares:
                    self.spares[number] = self._spawn(number)
                    self.spares[number].actor.preload.remote(rank.card)
                    changed()
            await asyncio.sleep(_SPARE_CHECK)

    def stop_spares(self) -> None:
        while self.spares:
            self.spares.popitem()[1].kill()

    async def _check_spare(self, rank: int) -> None:
        if spare := self.spares.get(rank):
            try:
                await asyncio.wait_for(spare.actor.status.remote(), _SPARE_TIMEOUT)
            except (RayError, asyncio.TimeoutError):
                self.spares.pop(rank).kill()  # it died or stuck while it waited

    def _spawn(self, rank: int) -> RankProcess:
        variables = self._variables | self.stage.environment
        environment = {"runtime_env": {"env_vars": variables}} if variables else {}
        options = in_bundle(*self.bundles[rank][:2], self.stage.resource) | environment
        return RankProcess.spawn(self._supervisor, **options)
