"""Taking a deployment from what runs to its current versions: a replica of each stage at a time, or back if one fails.

It goes by the deployment's state alone, so a restarted supervisor or a later update simply begins it again.
"""

import asyncio
import itertools
import time
from collections.abc import Callable

from polystage.actors.supervisor import planning
from polystage.actors.supervisor.deployment import Deployment, Model, stages_of
from polystage.actors.supervisor.replica import Replica
from polystage.actors.supervisor.stage import Stage
from polystage.platforms.errors import PolystageError

_DRAIN_POLL = 0.25  # seconds


async def roll_out(deployment: Deployment) -> None:
    assert deployment.update
    try:
        await _Rollout(deployment).run()
    except PolystageError as failure:
        if deployment.update.state == "rolling back":  # what still serves is left as it is
            for stage in stages_of(deployment.current):
                stage.active = True
            _report(deployment, "failed", f"{deployment.update.detail}\nIt could not be rolled back. {failure}")
        else:
            _report(deployment, "rolling back", str(failure))
            deployment.switch_to(deployment.stable)
            await roll_out(deployment)
    else:
        deployment.drop_outgoing()
        deployment.update = deployment.update._replace(state="rolled back" if deployment.update.detail else "done")
        deployment.changed()


def _report(deployment: Deployment, state: str, detail: str) -> None:
    assert deployment.update
    deployment.update = deployment.update._replace(state=state, detail=detail)
    for name in {each.plan.model for each in deployment.stable}:
        deployment.changed(name, f"Update {state}: {detail}")


class _Rollout:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._new = [each for each in deployment.current if deployment.can_roll_back(each)]  # whose failure undoes it
        self._outgoing = deployment.outgoing_stages
        # Those whose replicas must start. Going back from one that serves to one that cannot would help nobody.
        undoing = deployment.update and deployment.update.state == "rolling back"
        self._watched = deployment.current if undoing else self._new

    async def run(self) -> None:
        """Raises ``PolystageError`` with why a new version cannot serve."""
        deployment = self._deployment
        await self._check(self._opened)
        pending = [each for each in stages_of(deployment.current) if not each.active and not self._model(each).failure]
        await asyncio.gather(*map(self._prefetch, pending))
        replacing = [each for each in pending if self._predecessors(each)]
        added = [each for each in pending if each not in replacing]
        # What is added waits only if it needs the place of something that is still serving.
        blocked = {self._model(each) for each in added if any(map(self._in_the_way, each.needed()))}
        for replica in (r for each in added if self._model(each) not in blocked for r in each.needed()):
            replica.want(True)
        for wave in itertools.zip_longest(*([(each, r) for r in self._in_order(each)] for each in replacing)):
            await self._replace([each for each in wave if each])
        await self._replace([(each, replica) for each in added for replica in each.needed()], wait=bool(self._new))
        await self._check(lambda model: model.first_request or _is_down(model))
        for stage in pending:
            stage.active = not self._model(stage).failure
        await self._retire([replica for stage in self._outgoing for replica in stage.replicas])

    async def _replace(self, wave: list[tuple[Stage, Replica]], wait: bool = True) -> None:
        """A new replica starts beside the one that it replaces if there is room, and otherwise in its place."""
        beside = []
        for stage, replica in wave:
            if not replica.wanted:
                blocking = self._in_the_way(replica)
                beside += [stage] * (not blocking)
                await self._retire(blocking)
                replica.want(True)
        if wait:
            await self._deployment.until(
                lambda: self._failure() or all(r.state == "ready" or r.startup_error for _, r in wave)
            )
            await self._check(lambda model: model.first_request or not self._answers_alone(model))
            await self._retire([old for stage in beside for old in self._predecessors(stage)[:1]])

    async def _retire(self, replicas: list[Replica]) -> None:
        """Ingresses move the work that a ready replica can carry on. The rest has ``--drain-timeout`` to finish."""
        deployment, began = self._deployment, time.monotonic()
        for replica in replicas:
            replica.want(False)
        while awake := [each for each in replicas if each.state != "asleep"]:
            await deployment.refresh()
            busy = [each for each in awake if self._busy(each, time.monotonic() - began)]
            for replica in (each for each in awake if each not in busy):
                replica.sleep()
            await asyncio.sleep(_DRAIN_POLL * bool(busy))

    def _busy(self, replica: Replica, waited: float) -> bool:
        ingresses, stage = self._deployment.ingresses, next(s for s in self._outgoing if replica in s.replicas)
        models = [each for each in self._deployment.outgoing if stage in each.stages.values()]
        if replica.state != "ready" or waited > models[0].plan.options.drain_timeout:
            return False
        # An open request may yet come to this stage, and have no other replica to go to.
        last = stage.plan.required and not any(each.wanted for each in stage.replicas) and not self._succeeded(stage)
        open_requests = sum(ingresses.count("open_requests", each.id) for each in models)
        return bool(ingresses.count("in_flight", replica.id) or (last and open_requests))

    def _in_order(self, stage: Stage) -> list[Replica]:
        """Those that should be awake. The ones that put no serving replica out of its place come first."""

        def cost(replica: Replica) -> tuple[bool, int]:
            return not replica.wanted, sum(each.state == "ready" for each in self._in_the_way(replica))

        return sorted(stage.replicas, key=cost)[: stage.autoscaler.count]

    def _in_the_way(self, replica: Replica) -> list[Replica]:
        """The outgoing replicas that have one of its cards, or host memory that it needs."""
        if replica.state != "asleep":
            return []
        stage = self._deployment.placer.as_actual(replica.planned)
        awake = [each for each in self._deployment.replicas if each.state != "asleep"]
        old = [each for each in awake if any(each in other.replicas for other in self._outgoing)]
        old.sort(key=lambda each: (each.stage.model, each.stage.name) != (stage.model, stage.name))
        found = [each for each in old if each.stage.cards & stage.cards]
        for rank in (each for each in stage.ranks if each.card.host):
            for other in (each for each in old if any(r.place == rank.place for r in each.stage.ranks)):
                staying = [stage, *(each.stage for each in awake if each not in found)]
                if sum(r.claim for each in staying for r in each.ranks if r.place == rank.place) > rank.capacity:
                    found += [other] * (other not in found)
        return found

    async def _prefetch(self, stage: Stage) -> None:
        """New weights are downloaded before anything stops to make room for them."""
        model = self._model(stage)
        known = any(each.version.files == model.version.files for each in self._deployment.outgoing)
        if model in self._new and not known and any(map(self._in_the_way, stage.needed())):
            await planning.fetch_weights(model.plan, stage.plan, self._deployment.placer.variables)

    async def _check(self, passed: Callable[[Model], object]) -> None:
        await self._deployment.until(lambda: self._failure() or all(map(passed, self._new)))
        if failure := self._failure():
            raise PolystageError(failure)

    def _failure(self) -> str | None:
        reports = self._deployment.ingresses.live.values()
        for model in self._watched:
            unopened = (each.failures.get(model.id) for each in reports if model.id not in each.opened)
            failure = model in self._new and (model.failure or next(filter(None, unopened), None))
            starting = (each for stage in model.stages.values() if not stage.active for each in stage.replicas)
            if cause := failure or next((each.startup_error for each in starting if each.startup_error), None):
                return f"{model.plan.model} did not start: {cause}"
        return None

    def _opened(self, model: Model) -> bool:
        reports = [each for each in self._deployment.ingresses.live.values() if not each.leaving]
        return bool(reports) and all(model.id in each.opened for each in reports)

    def _answers_alone(self, model: Model) -> bool:
        """Whether its first request can be made now, and cannot be waiting on an old replica that is stuck."""
        states = [{each.state for each in stage.replicas} for stage in model.stages.values()]
        shared = {each.key for each in self._outgoing} & {each.key for each in model.stages.values()}
        return not shared and all("ready" in each and "starting" not in each for each in states)

    def _model(self, stage: Stage) -> Model:
        return next(each for each in self._deployment.current if stage in each.stages.values())

    def _predecessors(self, stage: Stage) -> list[Replica]:
        same = (
            each for each in self._outgoing if (each.plan.model, each.plan.name) == (stage.plan.model, stage.plan.name)
        )
        return [replica for each in same for replica in each.replicas if replica.wanted]

    def _succeeded(self, stage: Stage) -> bool:
        return any(each.key == stage.key for each in stages_of(self._deployment.current))


def _is_down(model: Model) -> bool:
    """For reasons older than the update, which must not wait for those to pass."""
    stages = (each for each in model.stages.values() if each.active and each.plan.required)
    return any(all(each.state != "ready" for each in stage.replicas) for stage in stages)
