"""The models behind one ingress. It holds nothing that another ingress cannot rebuild from the supervisor's state."""

import asyncio
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from polystage.actors.protocol.state import IngressReport, Status
from polystage.cluster.client.deployment_client import DeploymentClient
from polystage.cluster.core.errors import InvalidRequest, NotFound
from polystage.cluster.core.request_context import current_request, log
from polystage.cluster.frontend.admission import Admission
from polystage.cluster.frontend.drain import Drain
from polystage.cluster.frontend.served_model import RouteOf, ServedModel


class Frontend:
    def __init__(self, deployment: DeploymentClient, route_of: RouteOf) -> None:
        self.deployment, self.metrics = deployment, deployment.metrics
        self.admission, self.drain = Admission(0), Drain()
        self.statuses: list[Status] = []
        self.listeners: list[Callable[[], None]] = []  # called after each change of the deployment's state
        self._route_of = route_of
        self._versions: dict[str, ServedModel] = {}
        self._serving: dict[str, list[ServedModel]] = {}  # by name, the versions that take new requests
        self._started = self._leaving = self._drained = False
        self._logged = max((when for each in deployment.state.models for when, _ in each.events), default=0.0)
        self._stopping: asyncio.Task[None] | None = None
        self._changed()
        self.following = asyncio.create_task(deployment.follow(self._report, self._changed))

    @classmethod
    async def join(cls, supervisor: Any, route_of: RouteOf) -> "Frontend":
        while not (state := await supervisor.state.remote()).models:
            await supervisor.watch.remote(state.serial, 1)
        return cls(DeploymentClient(supervisor, state, await supervisor.join.remote()), route_of)

    @property
    def all(self) -> list[ServedModel]:
        """The newest version of each model that is served."""
        return [versions[0] for versions in self._serving.values()]

    @property
    def fingerprints(self) -> list[str | None]:
        """Of every version, including those that an update is bringing up or retiring."""
        return [each.pipeline.fingerprint for each in self._versions.values()]

    @property
    def runs_jobs(self) -> bool:
        """One ingress at a time runs the stored jobs and batches, so that they keep their order."""
        return self.deployment.is_first

    @property
    def open_failure(self) -> str | None:
        """Why it cannot serve a model that another ingress has served."""
        unopened = (each for each in self._versions.values() if not each.opened and each.pipeline.info.current)
        return next((each.failure for each in unopened if each.failure and each.pipeline.info.first_request), None)

    def start(self) -> None:
        """It is about to be sent requests."""
        self._started = True
        self._send_report()

    async def opened(self) -> None:
        """Until it could take a request for any model that is ready."""
        await asyncio.wait([each.opening for each in self._versions.values()])
        await asyncio.sleep(0)  # for their failures to be noted

    async def settled(self) -> None:
        """Until each model has answered or never will."""
        while not (self.deployment.state.launched or all(each.settled for each in self.statuses)):
            await self.deployment.next_change()

    async def leave(self, seconds: float) -> None:
        """Another ingress takes its jobs, and its requests have so long to finish."""
        self._leaving = True
        self._send_report()
        await self.drain.run(seconds)
        self._drained = True
        self._send_report()

    def close(self) -> None:
        self.following.cancel()
        for each in self._versions.values():
            each.stop()
        self.deployment.close()

    def named(self, name: str) -> ServedModel:
        if versions := self._serving.get(name):
            return versions[0]
        message = f"The model {name[:200]} does not exist. This server has {_names(self.all)}."
        raise NotFound(message, "model", "model_not_found")

    def models_for_task(self, wanted: str, name: str | None = None) -> list[ServedModel]:
        """The one that is named, or else all that have this task."""
        among = [self.named(name)] if name else self.all
        if found := [each for each in among if each.task == wanted]:
            return found
        if len(among) > 1:
            raise InvalidRequest(f"No model here gives {wanted}. This server has {_names(among)}.", "model")
        raise InvalidRequest(f"{among[0].name} gives {among[0].task}, not {wanted}. Use {among[0].route}.", "model")

    def admit(self, wanted: str, name: str | None) -> ServedModel:
        """The model that a request is for. Each has its own limit, so that one's backlog turns nobody else away."""
        model, *others = self.models_for_task(wanted, name)
        if others:
            raise InvalidRequest(f"model is missing. Give one of {_names([model, *others])}.", "model")
        if (context := current_request()) and not context.model:
            context.model = model.name
            if not context.background:
                model = self._least_busy(model)
                context.quotas.enter_context(model.admission.counted())
        return model

    def _least_busy(self, newest: ServedModel) -> ServedModel:
        """While new weights are rolled out, each version gets requests in proportion to its replicas."""
        older = [
            each
            for each in self._serving[newest.name][1:]
            if each.task == newest.task and each.pipeline.main is not newest.pipeline.main
        ]
        return min([newest, *older], key=lambda each: each.admission.count / max(1, each.pipeline.ready_replicas))

    def _changed(self) -> None:
        state = self.deployment.state
        for version in self._versions.keys() - {each.version for each in state.models}:
            self._versions.pop(version).stop()
        for info in (each for each in state.models if each.version not in self._versions):
            self._versions[info.version] = ServedModel(info, self.deployment, self._route_of, self._send_report)
        self._route()
        if state.drain_seconds is not None:
            self.drain.refusing = True
            self.drain.shorten(state.drain_seconds)
            self._stopping = self._stopping or asyncio.create_task(self.leave(state.drain_seconds))
        events = sorted({(when, each.plan.model, text) for each in state.models for when, text in each.events})
        for when, name, text in (each for each in events if each[0] > self._logged):
            self._logged = when
            if self.deployment.is_first:  # they share a log
                log(None, "news", model=name, text=text)

    def _route(self) -> None:
        """A version that this ingress has yet to open gives way to one that it has."""
        state = self.deployment.state
        self._serving = {
            name: sorted((self._versions[each.version] for each in infos), key=lambda each: not each.opened)
            for name, infos in state.serving().items()
        }
        self.statuses = [
            status if model.opened or not model.failure else status._replace(state="failed", detail=model.failure)
            for status, model in zip(state.statuses, self.all, strict=True)
        ]
        self.admission.limit = sum(each.admission.limit for each in self.all)
        for admission in (self.admission, *(each.admission for each in self._versions.values())):
            admission.share = math.ceil(admission.limit / max(1, len(state.ingresses)))
        for each in self._versions.values():
            each.run_jobs(self.runs_jobs and each in self.all)
        for listener in self.listeners:
            listener()

    def _report(self) -> IngressReport:
        versions = self._versions.items()
        return dataclasses.replace(
            self.deployment.report(),
            started=self._started,
            leaving=self._leaving,
            drained=self._drained,
            opened={version for version, each in versions if each.opened},
            failures={version: each.failure for version, each in versions if each.failure},
            first_requests={version: each.first_request for version, each in versions if each.first_request},
            open_requests={version: each.open_requests for version, each in versions},
        )

    def _send_report(self) -> None:
        self._route()
        self.deployment.supervisor.report.remote(self.deployment.identity, self._report())


def _names(models: list[ServedModel]) -> str:
    return ", ".join(each.name for each in models)
