"""An ingress's link to the supervisor. While that is away, the ingress carries on by the last state it had."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from polystage.actors.protocol.state import DeploymentState, IngressInfo, IngressReport, Totals
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.prefill_client import PrefillClient
from polystage.cluster.client.stage_client import StageClient
from polystage.cluster.core.errors import Unavailable
from polystage.placement.plan import PREFILL

_TICK = 0.5  # seconds
_GATHER_TIMEOUT = 8  # within Prometheus's time-out for a scrape


class DeploymentClient:
    def __init__(self, supervisor: Any, state: DeploymentState, number: int) -> None:
        """``number`` counts the ingresses that the deployment had before this one."""
        self.supervisor, self.number = supervisor, number
        self.identity = IngressInfo(uuid.uuid4().hex, ray.get_runtime_context().get_node_id(), os.getpid())
        self.metrics = Metrics()
        self.stages: dict[str, StageClient] = {}  # by key
        self.state = state
        self._changed = asyncio.Event()
        self._gathered: tuple[DeploymentState, Totals] | None = None
        self._job_listeners: list[Callable[[], None]] = []
        self._take(state)

    @property
    def is_first(self) -> bool:
        return self.state.ingresses[:1] == [self.identity]

    async def next_change(self) -> None:
        await self._changed.wait()

    def jobs_changed(self) -> None:
        """Tell the ingress that runs the jobs and batches to look at the store now."""
        if self._job_listeners:
            self._wake_jobs()
        else:
            self.supervisor.jobs_changed.remote()

    @contextlib.contextmanager
    def watching_jobs(self, listener: Callable[[], None]) -> Iterator[None]:
        """For whatever runs them. ``listener`` is called after each ``jobs_changed`` of any ingress."""
        self._job_listeners.append(listener)
        try:
            yield
        finally:
            self._job_listeners.remove(listener)

    async def follow(self, report: Callable[[], IngressReport], changed: Callable[[], None]) -> None:
        """Until the supervisor has gone for good. ``changed`` is called with each new state."""
        ticking = asyncio.create_task(self._tick())
        try:
            while True:
                try:
                    state = await self.supervisor.sync.remote(self.identity, report())
                except ActorDiedError:
                    return
                except RayError:
                    await asyncio.sleep(_TICK)
                    continue
                if state:
                    self._take(state)
                    changed()
        finally:
            ticking.cancel()

    def report(self) -> IngressReport:
        """The part that the stages know."""
        stages = self.stages.items()
        return IngressReport(
            self.state.serial,
            waiting={key: len(stage.waiting) for key, stage in stages},
            backlog={key: stage.backlog() for key, stage in stages},
            replaying={key for key, stage in stages if stage.replaying},
            in_flight={each.info.id: len(each.entries) for _, stage in stages for each in stage.replicas},
            counters=self.metrics.counters(),
        )

    async def gather(self) -> tuple[DeploymentState, Totals]:
        """The whole deployment now, the same whichever ingress asks, or as it was if the supervisor is away."""
        with contextlib.suppress(RayError, asyncio.TimeoutError):
            self._gathered = await asyncio.wait_for(self.supervisor.gather.remote(), _GATHER_TIMEOUT)
        if self._gathered is None:
            raise Unavailable("The supervisor does not answer. Requests are still served. Check ray status.")
        return self._gathered

    def close(self) -> None:
        for replica in (each for stage in self.stages.values() for each in stage.replicas):
            replica.disconnect()

    def _wake_jobs(self) -> None:
        for listener in self._job_listeners:
            listener()

    def _take(self, state: DeploymentState) -> None:
        if state.job_changes != self.state.job_changes:
            self._wake_jobs()
        self.state, gone, self.stages = state, self.stages, {}
        for model in state.models:
            for stage in (each for each in model.stages.values() if each.key not in self.stages):
                kind = PrefillClient if stage.plan.role == "prefill" else StageClient
                client = gone.pop(stage.key, None) or kind(
                    stage.plan, self.metrics, self.supervisor.reset_backoff.remote
                )
                client.update(state.replicas(stage.key), model.plan.options, state.clients)
                self.stages[stage.key] = client
        self._pair_roles()
        for client in gone.values():
            client.update([], state.models[0].plan.options, ingresses=1)
        self._changed.set()
        self._changed = asyncio.Event()

    def _pair_roles(self) -> None:
        """Only replicas of one version work together. Another's may hold other weights, or another kind of cache."""
        for client in self.stages.values():
            client.prefill = None
            if isinstance(client, PrefillClient):
                client.partners = {}
                client.keep_caches({each.epoch for model in self.state.models for each in model.replicas})
        for model in (each for each in self.state.models if each.plan.prefill):
            ours, theirs = model.stages[PREFILL], model.stages[model.plan.main.name]
            prefill, decode = self.stages[ours.key], self.stages[theirs.key]
            assert isinstance(prefill, PrefillClient)
            prefill.partners |= {each.id: {replica.id for replica in ours.replicas} for each in theirs.replicas}
            decode.prefill, prefill.dispatch_decode = prefill, decode.dispatch

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for stage in self.stages.values():
                stage.tick(_TICK)
