"""The Ray Serve deployment. Its one replica owns the pipeline, so the ranks never outlive it."""

import asyncio
from typing import Any, NamedTuple

from fastapi import FastAPI
from ray import serve
from ray.util.placement_group import PlacementGroup

from polystage.actors.heap import long_lived
from polystage.actors.tether import until_cut
from polystage.cluster.access import Access
from polystage.cluster.api.app import build_app
from polystage.cluster.service import Service, Status
from polystage.placement.plan import Plan

APPLICATION = "polystage-serve"
SERVE_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}


class Launcher(NamedTuple):
    """On a shared cluster: what the ingress watches, and how much it takes down if the launcher is killed."""

    tether: PlacementGroup
    started_serve: bool


class Ingress:
    async def __init__(self, plan: Plan, access: Access, launcher: Launcher | None) -> None:  # type: ignore[misc]
        """Serve awaits this."""
        self._service, self._access = Service(plan), access
        self._tasks = [asyncio.create_task(self._settle())]
        if launcher:
            self._tasks.append(asyncio.create_task(self._follow(launcher)))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._service, self._access)

    async def status(self) -> Status:
        return self._service.status

    async def drain(self) -> None:
        await self._service.admission.drain()

    async def _settle(self) -> None:
        with long_lived():
            await asyncio.wait([self._service.intake])

    async def _follow(self, launcher: Launcher) -> None:
        await until_cut(launcher.tether)
        self._service.stop()
        if launcher.started_serve and serve.status().applications.keys() == {APPLICATION}:
            await serve.shutdown_async()
        else:
            serve.delete(APPLICATION, _blocking=False)


def application(plan: Plan, access: Access, selector: dict[str, str], launcher: Launcher | None) -> Any:
    """``selector`` picks the nodes that the ingress may run on."""
    return serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        max_ongoing_requests=1_000_000,  # the service does the counting, so that probes always get through
        health_check_period_s=1,
        health_check_timeout_s=120,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=5,
        ray_actor_options={"num_cpus": 0, "label_selector": selector},
        logging_config=SERVE_LOGGING,
    ).bind(plan, access, launcher)
