"""One model's running stages, and how they stand as a whole."""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from polystage.actors.protocol.messages import Progress
from polystage.actors.supervisor.placer import Placer
from polystage.actors.supervisor.replica import Replica
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.stage_client import BEST_FIRST, StageClient
from polystage.cluster.core.errors import Unavailable
from polystage.cluster.core.request_context import log
from polystage.placement.plan import Plan


class Pipeline:
    def __init__(self, plan: Plan, placer: Placer, metrics: Metrics) -> None:
        self.plan = plan
        self.seeds = random.Random(plan.options.seed)  # for requests that have none
        self.fingerprint: str | None = None  # of its model, once that has been opened
        self.failure: str | None = None  # why its model could not be opened or proven
        self.news: deque[tuple[float, str]] = deque(maxlen=50)  # what the operator should hear of, and when
        self._change = asyncio.Event()
        # The main stage reserves its cards first, and the others then find theirs among them.
        in_turn = sorted(plan.stages, key=lambda stage: stage is not plan.main)
        self.stages = {stage.name: StageClient(plan, stage, placer, metrics, self._changed) for stage in in_turn}
        self.main = self.stages[plan.main.name]

    @property
    def replicas(self) -> list[Replica]:
        return [replica for stage_client in self.stages.values() for replica in stage_client.replicas]

    def weakest(self, stages: Iterable[str] = ()) -> Replica:
        """The best replica of the stage that is furthest from answering, among these or else all."""
        bests = (self.stages[name].best for name in stages or self.stages)
        return max(bests, key=lambda each: BEST_FIRST.index(each.state))

    async def next_change(self) -> None:
        await self._change.wait()

    async def wait_ready(self, stages: list[str]) -> None:
        """Wait for those of them that are restarting. The others' troubles are not this request's."""

        async def recovery() -> None:
            while self.weakest(stages).state == "restarting":
                await self.next_change()

        if self.weakest(stages).state == "restarting":
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(recovery(), self.plan.options.recovery_timeout)
        if (weakest := self.weakest(stages)).state != "ready":
            raise self.unavailable(weakest.state, weakest.detail)

    def check_alive(self) -> None:
        """Raises unless it is ready, starting or restarting."""
        if self.failure:
            raise self.unavailable("failed", self.failure)
        if (weakest := self.weakest()).state in ("failed", "unplaced"):
            raise self.unavailable(weakest.state, weakest.detail)

    def unavailable(self, state: str, detail: str | None) -> Unavailable:
        return Unavailable(f"{self.plan.model} is {state}. {detail or 'Try again shortly.'}")

    @property
    def ready_replicas(self) -> int:
        """Of its main stage."""
        return sum(each.shown_state == "ready" for each in self.main.replicas)

    def stop(self) -> None:
        for stage_client in self.stages.values():
            stage_client.stop()

    def _changed(self, news: str | None) -> None:
        if news:
            self.news.append((time.time(), news))
            log(None, "news", model=self.plan.model, text=news)
        self._change.set()
        self._change = asyncio.Event()

    @property
    def progress(self) -> Progress:
        """That of the rank furthest behind."""
        ranks = [rank for replica in self.replicas if replica.wanted for rank in replica.ranks]
        loading = [rank.progress or Progress("starting ranks") for rank in ranks if rank.state != "ready"]
        return min(loading, key=lambda each: each.fraction or 0, default=Progress("answering a first request"))

    @property
    def notes(self) -> list[str]:
        found = (note for replica in self.replicas if replica.group for note in replica.group.notes)
        return [*self.plan.notes, *dict.fromkeys(found)]

    def describe(self) -> dict[str, Any]:
        return self.plan.as_json() | {
            "notes": self.notes,
            "problems": list(dict.fromkeys(each.detail for each in self.replicas if each.detail)),
            "fits": all(each.state != "unplaced" for each in self.replicas),
            "stages": [self.stages[stage.name].describe() for stage in self.plan.stages],
            "events": [{"time": when, "text": text} for when, text in self.news],
        }
