"""The replicas of one stage, and how many of them should be awake."""

import math
import time
from collections.abc import Callable

from polystage.actors.protocol.state import BEST_FIRST, StageInfo
from polystage.actors.supervisor.autoscaler import Autoscaler
from polystage.actors.supervisor.ingresses import Ingresses
from polystage.actors.supervisor.placer import Placer
from polystage.actors.supervisor.replica import Replica
from polystage.placement.plan import Plan, StagePlan


class Stage:
    def __init__(
        self,
        key: str,
        plan: Plan,
        stage: StagePlan,
        placer: Placer,
        ingresses: Ingresses,
        changed: Callable[[str | None], None],
    ) -> None:
        """``key`` is as ``StageInfo.key``. ``changed`` hears of each change, with any event for the operator."""
        self.key, self.plan = key, stage
        self.weights: str | None = None
        self.active = False  # it has been rolled out, and is not being replaced. Otherwise the rollout says what runs
        self.answered = False  # a first request has gone through it
        self.autoscaler = Autoscaler(stage.first_replicas, stage.replicas, plan.options.scale_down_delay)
        self._ingresses, self._changed = ingresses, changed
        self.replicas = [Replica(plan, stage, number, placer, self) for number in range(stage.replicas)]

    @property
    def scales(self) -> bool:
        return self.plan.first_replicas < self.plan.replicas

    @property
    def catching_up(self) -> bool:
        return not self.answered or any(self.key in each.replaying for each in self._ingresses.live.values())

    def changed(self, event: str | None = None) -> None:
        self._changed(event)

    def info(self, outgoing: bool, totals: dict[str, int]) -> StageInfo:
        return StageInfo(self.key, self.plan, [each.info(outgoing, self.scales) for each in self.replicas], totals)

    def needed(self) -> list[Replica]:
        """Those that should be awake: the nearest to answering, and then the busiest."""
        order = sorted(self.replicas, key=lambda r: (BEST_FIRST.index(r.state), not r.wanted, -self._in_flight(r)))
        return order[: self.autoscaler.count]

    def autoscale(self) -> None:
        """One that is not needed sleeps at a later call, by when no ingress is still giving it work."""
        for replica in self.replicas:
            if not replica.wanted and replica.state not in ("asleep", "failed") and not self._in_flight(replica):
                replica.sleep("is not needed, and has stopped.")
        unsent = sum(self._ingresses.count(field, self.key) for field in ("waiting", "backlog"))
        depth = self.plan.queue_depth * self.plan.parallel.data
        need = math.ceil((unsent + sum(map(self._in_flight, self.replicas))) / depth)
        queued = unsent or any(each.group.load.waiting for each in self.replicas if each.group)
        if queued and self.plan.kind == "token":  # a cache may be full before a batch is
            need = max(need, 1 + sum(bool(self._in_flight(each)) for each in self.replicas))
        before, count = self.autoscaler.count, self.autoscaler.see(need, time.time())
        needed = self.needed()
        for replica in self.replicas:
            replica.want(replica in needed)
        if count > before:
            self.changed(f"Stage {self.plan.name} has a queue, and grows to {count} replicas.")

    def _in_flight(self, replica: Replica) -> int:
        return self._ingresses.count("in_flight", replica.id)
