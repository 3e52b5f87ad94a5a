"""One version of a model, as its handler uses it: a client for each stage, and whether they can take work now."""

import asyncio
import contextlib
import random
from collections.abc import Iterable

from polystage.actors.protocol.state import ModelInfo, Status
from polystage.cluster.client.deployment_client import DeploymentClient
from polystage.cluster.core.errors import Unavailable


class Pipeline:
    def __init__(self, info: ModelInfo, deployment: DeploymentClient) -> None:
        self.plan, self.deployment = info.plan, deployment
        seed = self.plan.options.seed
        # For requests that have none. Another ingress, or this one's successor, must not repeat them.
        self.seeds = random.Random(seed if seed is None else seed + (deployment.number << 64))
        self.fingerprint: str | None = None  # of its model, once that has been opened
        self.stages = {name: deployment.stages[stage.key] for name, stage in info.stages.items()}
        self.main = self.stages[self.plan.main.name]
        self._info = info

    @property
    def info(self) -> ModelInfo:
        """The last that was known, once the version has gone."""
        found = (each for each in self.deployment.state.models if each.version == self._info.version)
        self._info = next(found, self._info)
        return self._info

    def status(self, stages: Iterable[str] = ()) -> Status:
        """Of these stages, or else of all."""
        return self.deployment.state.status(self.info, stages)

    async def wait_ready(self, stages: list[str]) -> None:
        """Wait for those of them that are restarting. The others' troubles are not this request's."""

        async def recovery() -> None:
            while self.status(stages).stages_state == "restarting":
                await self.deployment.next_change()

        if (status := self.status(stages)).stages_state == "restarting":
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(recovery(), self.plan.options.recovery_timeout)
            status = self.status(stages)
        if status.stages_state != "ready":
            raise unavailable(status)

    def latest(self) -> Status:
        """Of the version that now serves under its name, and so runs its stored jobs."""
        return next((each for each in self.deployment.state.statuses if each.name == self.plan.model), self.status())

    def check_alive(self) -> None:
        """Raises unless the latest version is ready, starting or restarting."""
        if (status := self.latest()).state in ("failed", "unplaced"):
            raise unavailable(status)

    @property
    def ready_replicas(self) -> int:
        """Of its main stage."""
        return sum(each.info.shown_state == "ready" for each in self.main.replicas)


def unavailable(status: Status) -> Unavailable:
    return Unavailable(f"{status.name} is {status.state}. {status.detail or 'Try again shortly.'}")
