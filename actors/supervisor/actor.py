"""The supervisor: one restartable Ray actor for each deployment, which owns its ranks and never sees a token."""

import asyncio
import contextlib
import logging
import os
import pickle
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple

import ray
from ray.exceptions import OwnerDiedError, RayError

from polystage.actors.protocol.messages import StageExpertLoad
from polystage.actors.protocol.state import DeploymentState, IngressInfo, IngressReport, Totals, Update
from polystage.actors.ray_env import internals, nodes, serve_application
from polystage.actors.supervisor import checkpoint, planning, resources
from polystage.actors.supervisor.deployment import Deployment, stages_of
from polystage.actors.supervisor.expert_loads import ExpertLoads
from polystage.actors.supervisor.ingresses import REPORT_PERIOD
from polystage.actors.supervisor.rollout import roll_out
from polystage.placement.deployment import ModelSpec, inherit
from polystage.placement.version import ModelVersion
from polystage.platforms.errors import PolystageError

DRAIN_MARGIN = 5  # seconds past a drain's deadline, in which its last errors reach their clients
_TICK = 0.5  # seconds
_NODES_TIMEOUT = 3600  # seconds for the workers to join. Pulling a vendor's image takes many minutes
_log = logging.getLogger(__name__)


class Lifetime(NamedTuple):
    """What a deployment lasts as long as: its launcher if it has one, and otherwise its Serve application."""

    application: str | None = None
    launcher: bytes | None = None  # the pickled reference to an object of the launcher's, which goes when that does
    started_serve: bool = False  # the launcher did, so Serve goes with it


class Change(NamedTuple):
    revision: str  # it takes effect once, however many ingresses bring it
    specs: list[ModelSpec]
    workers: int = 0  # a first plan waits for so many nodes to join
    variables: dict[str, str] | None = None  # for the planner, and for ranks that start from now on


class Identity(NamedTuple):
    release: str  # of polystage
    node: str  # where its ingresses are, or else where it is
    going: bool  # it is draining or stopping


class Refusal(NamedTuple):
    """It is returned, since Ray would bury an exception's message in a traceback."""

    message: str


class Supervisor:
    """Ray repeats any call that a restart interrupts, so each can be repeated."""

    def __init__(self, name: str, lifetime: Lifetime, release: str) -> None:
        self._name, self._lifetime, self._release = name, lifetime, release
        self._deployment = deployment = checkpoint.load(name) or Deployment(name)
        self._launcher = lifetime.launcher and pickle.loads(lifetime.launcher)
        self._planning = asyncio.Lock()
        self._planned: tuple[str, list[ModelVersion]] | None = None  # a revision that has not been applied
        self._expert_loads = ExpertLoads()
        self._stopping = False
        self._rollout: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        # What its last life made too late for the checkpoint, or what an earlier supervisor of this name left.
        groups = (each.group.processes for each in deployment.replicas if each.group)
        spares = (each.allocation.spares for each in deployment.replicas if each.allocation)
        ranks = {process.name for each in (*groups, *spares) for process in each.values()}
        resources.sweep(name, ranks, deployment.placer.recover(each.allocation for each in deployment.replicas))
        deployment.ingresses.reset_heartbeats()
        for replica in deployment.replicas:
            replica.resume()
        if deployment.update and not deployment.update.ended:
            self._roll_out()
        deployment.changed()
        self._tasks = [_logged(each) for each in (self._save(), self._tick(), self._follow_lifetime())]

    async def identify(self) -> Identity:
        going = self._stopping or self._deployment.drain_deadline is not None or await self._launcher_gone()
        ingress_nodes = (each.node for each in self._deployment.ingresses.serving)
        return Identity(self._release, next(ingress_nodes, ray.get_runtime_context().get_node_id()), going)

    # Changing the models.

    async def launch(self, revision: str, versions: list[ModelVersion]) -> None:
        """With plans that a launcher has made."""
        if revision not in self._deployment.revisions:
            self._accept(revision, versions)

    async def plan(self, change: Change) -> list[str] | Refusal:
        """What applying it would do."""
        async with self._planning:
            planned = await self._plan(change)
            return planned if isinstance(planned, Refusal) else self._deployment.summary(planned)

    async def apply(self, change: Change) -> list[str] | Refusal:
        """Plan it, and begin its rollout."""
        deployment, revision = self._deployment, change.revision
        if revision in deployment.revisions:  # an ingress that has restarted does not wait for another change's plan
            return []
        async with self._planning:
            if revision in deployment.revisions:
                return []
            planned = await self._plan(change)
            if not isinstance(planned, Refusal):
                deployment.placer.variables = change.variables or deployment.placer.variables
                return self._accept(revision, planned)
            if deployment.update:
                deployment.revisions.add(revision)
                if deployment.update.ended:
                    deployment.update = Update(revision, "refused", planned.message)
                deployment.changed()
            return planned

    async def inherit(self, specs: list[ModelSpec]) -> list[ModelSpec] | Refusal:
        """With the settings that the running server was started with, where they have none of their own."""
        try:
            return inherit(specs, [each.plan for each in self._deployment.current])
        except PolystageError as error:
            return Refusal(str(error))

    async def _plan(self, change: Change) -> list[ModelVersion] | Refusal:
        deployment, (revision, specs, workers, variables) = self._deployment, change
        if self._planned and self._planned[0] == revision:
            return self._planned[1]
        try:
            if deployment.drain_deadline is not None:
                raise PolystageError("The server is stopping. Start it again with the new settings.")
            await _joined(0 if deployment.models else workers)
            around = await deployment.placer.cluster_resources()
            around = around._replace(variables=variables or around.variables)
            self._planned = revision, await planning.plan_update(specs, deployment.versions(), around)
        except PolystageError as error:
            return Refusal(str(error))
        return self._planned[1]

    def _accept(self, revision: str, versions: list[ModelVersion]) -> list[str]:
        deployment, self._planned = self._deployment, None
        deployment.revisions.add(revision)
        deployment.update = Update(revision, "rolling out")
        summary = deployment.set_target(versions)
        for version, line in zip(versions, summary if deployment.launched else (), strict=False):
            deployment.changed(version.plan.model, None if line.endswith("unchanged.") else f"Update: {line}")
        self._roll_out()
        return summary

    def _roll_out(self) -> None:
        if self._rollout:
            self._rollout.cancel()
        self._rollout = _logged(roll_out(self._deployment))

    # The ingresses' and the launcher's calls.

    async def join(self) -> int:
        """A new ingress's number."""
        self._deployment.ingresses.joined += 1
        return self._deployment.ingresses.joined - 1

    async def report(self, ingress: IngressInfo, report: IngressReport) -> None:
        before = self._deployment.ingresses.serving
        self._deployment.on_report(ingress, report)
        if self._deployment.ingresses.serving != before:
            self._deployment.changed()

    async def sync(self, ingress: IngressInfo, report: IngressReport) -> DeploymentState | None:
        """Take a report, and give the state once it is not the one that the report follows. This is the heartbeat."""
        await self.report(ingress, report)
        scaling = any(each.scales for each in stages_of(self._deployment.current))
        return await self.watch(report.serial, _TICK if scaling else REPORT_PERIOD)

    async def watch(self, serial: int, timeout: float) -> DeploymentState | None:
        """The state once its serial is not this one, or None if that takes so many seconds."""
        deployment = self._deployment
        await deployment.until(lambda: deployment.serial != serial, timeout)
        return deployment.state() if deployment.serial != serial else None

    async def state(self) -> DeploymentState:
        return self._deployment.state()

    async def gather(self) -> tuple[DeploymentState, Totals]:
        """As it all stands at this moment, so that every ingress gives the same account."""
        await self._deployment.refresh()
        return self._deployment.state(), self._deployment.ingresses.totals()

    async def expert_loads(self) -> list[StageExpertLoad]:
        return await self._expert_loads.gather(self._deployment.replicas)

    async def reset_backoff(self, replica: str, event: str) -> None:
        for each in self._deployment.replicas:
            if each.id == replica:
                each.reset_backoff(event)

    async def jobs_changed(self) -> None:
        self._deployment.job_changes += 1
        self._deployment.changed()

    # Stopping.

    async def drain(self, at_once: bool = False) -> None:
        """Refuse new requests, and return once every ingress has ended the rest. The earliest deadline holds."""
        deployment = self._deployment
        seconds = 0 if at_once or not deployment.current else deployment.current[0].plan.options.drain_timeout
        deployment.drain_deadline = min(time.time() + seconds, deployment.drain_deadline or float("inf"))
        deployment.changed()
        timeout = max(0, deployment.drain_deadline - time.time()) + DRAIN_MARGIN
        await deployment.until(lambda: all(each.drained for each in deployment.ingresses.live.values()), timeout)

    async def stop(self, remove_application: bool = False) -> None:
        """End every rank, give Ray its cards back, and then end this actor."""
        self._stopping = True
        for task in (self._rollout, *self._tasks):
            if task and task is not asyncio.current_task():
                task.cancel()
        self._deployment.stop()
        resources.sweep(self._name)
        if remove_application and (application := self._lifetime.application):
            await asyncio.to_thread(serve_application.remove, application, self._lifetime.started_serve)
        internals.kv_delete(self._name)
        asyncio.get_running_loop().call_later(0.05, ray.kill, ray.get_runtime_context().current_actor)

    async def _follow_lifetime(self) -> None:
        """``ray job stop`` kills a launcher three seconds after its SIGTERM, so the drain must go on without it."""
        application, absences = self._lifetime.application, 0
        while absences < 2 and not await self._launcher_gone():  # twice, since Serve's controller may be restarting
            await asyncio.sleep(1)
            if application and not self._lifetime.launcher:
                ingresses = (each for each in self._deployment.ingresses.live.values() if not each.drained)
                with contextlib.suppress(RayError):  # the head is away
                    gone = not any(ingresses) and await asyncio.to_thread(serve_application.is_removed, application)
                    absences = absences + 1 if gone else 0
        await self.drain()
        await self.stop(remove_application=bool(self._lifetime.launcher))

    async def _launcher_gone(self) -> bool:
        try:
            if self._launcher:
                await asyncio.wait_for(self._launcher, 1)
        except OwnerDiedError:
            return True
        except (RayError, asyncio.TimeoutError):
            pass
        return False

    async def _save(self) -> None:
        while True:
            await self._deployment.unsaved.wait()
            self._deployment.unsaved.clear()
            with contextlib.suppress(RayError):  # the head is away, and the next change will try again
                await checkpoint.save(self._name, self._deployment)
            await asyncio.sleep(0.02)

    async def _tick(self) -> None:
        deployment, serving = self._deployment, list[IngressInfo]()
        while True:
            await asyncio.sleep(_TICK)
            deployment.tick()
            if serving != (serving := deployment.ingresses.serving):
                deployment.changed()


async def _joined(workers: int) -> None:
    for _ in range(_NODES_TIMEOUT):
        if (count := sum(bool(each.offered.get("CPU")) for each in await asyncio.to_thread(nodes.alive))) >= workers:
            return
        await asyncio.sleep(1)
    raise PolystageError(f"Only {count} of the {workers} nodes have joined. Check the workers, or lower nodes.")


def _logged(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """An error in one of its own loops ends the process. Ray starts another, which carries on from the checkpoint."""

    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            _log.error("The supervisor is restarting after an error", exc_info=task.exception())
            os._exit(1)

    task = asyncio.create_task(work)
    task.add_done_callback(ended)
    return task
