"""The Ray Serve deployment. Its one replica owns the pipelines, so the ranks never outlive it."""

import asyncio
import contextlib
from typing import Any, NamedTuple

from fastapi import FastAPI
from ray import serve
from ray.util.placement_group import PlacementGroup

from polystage.actors.ray_env.gc_freeze import long_lived
from polystage.actors.ray_env.internals import before_shutdown, begin_deleting, listen_on_the_nodes_address
from polystage.actors.ray_env.tether import until_cut
from polystage.cluster.batch.service import BatchService
from polystage.cluster.core.request_context import logging_to
from polystage.cluster.frontend.drain import MARGIN
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.frontend.served_model import Status
from polystage.cluster.http.access import Access
from polystage.cluster.http.app import build_app
from polystage.cluster.http.back_pressure import BackPressure
from polystage.cluster.protocols.registry import route_of
from polystage.placement.plan import Plan

APPLICATION = "polystage-serve"
SERVE_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}


class Launcher(NamedTuple):
    """On a shared cluster: what the ingress watches, and how much it takes down if the launcher is killed."""

    tether: PlacementGroup
    started_serve: bool


class Ingress:
    async def __init__(self, plans: list[Plan], access: Access, launcher: Launcher | None) -> None:  # type: ignore[misc]
        """Serve awaits this."""
        self.open(plans, access)
        if launcher:
            self._tasks.append(asyncio.create_task(self._follow(launcher)))

    def open(self, plans: list[Plan], access: Access) -> None:
        self._log = contextlib.ExitStack()
        self._log.enter_context(logging_to(plans[0].options.log_file))
        self.services, self._access = Frontend(plans, route_of), access
        self._desk = BatchService(self.services)
        self._tasks = [asyncio.create_task(self._live())]
        self._drain_timeout = plans[0].options.drain_timeout
        listen_on_the_nodes_address()
        before_shutdown(self.drain)

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = build_app(self.services, self._desk, self._access)
        app.add_middleware(BackPressure)
        return app

    async def statuses(self, patience: int, heard: float) -> list[Status]:
        """Once there is later news than was ``heard``, or after so many seconds. Calls take time from CPU ranks."""
        for _ in range(2 * patience):
            await asyncio.sleep(0.5)
            latest = [each.pipeline.news[-1][0] for each in self.services.all if each.pipeline.news]
            if self.services.drain.begun or max(latest, default=0) > heard:
                break
        return self.services.statuses

    async def drain(self, at_once: bool = False) -> None:
        await self.services.drain.run(0 if at_once else self._drain_timeout)

    async def _live(self) -> None:
        with long_lived():
            await asyncio.wait([each.opening for each in self.services.all])
        await self.services.settled()
        await self._desk.batches.run()

    async def _follow(self, launcher: Launcher) -> None:
        """``ray job stop`` kills a launcher three seconds after its SIGTERM, so the drain must go on without it."""
        await until_cut(launcher.tether)
        await self.drain()
        self.services.stop()
        if launcher.started_serve and serve.status().applications.keys() == {APPLICATION}:
            await serve.shutdown_async()
        else:
            begin_deleting(APPLICATION)


def deployment(kind: type[Ingress], actor: dict[str, Any], drain_timeout: int, **settings: Any) -> Any:
    """``actor`` adds to Ray's options, and ``settings`` to Serve's."""
    return serve.deployment(
        serve.ingress()(kind),
        name="ingress",
        max_ongoing_requests=1_000_000,  # the services do the counting, so that probes always get through
        health_check_period_s=3,
        health_check_timeout_s=120,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=drain_timeout + MARGIN,
        ray_actor_options={"num_cpus": 0} | actor,
        logging_config=SERVE_LOGGING,
        **settings,
    )


def launched_application(plans: list[Plan], access: Access, selector: dict[str, str], launcher: Launcher | None) -> Any:
    """``selector`` picks the nodes that the ingress may run on."""
    made = deployment(Ingress, {"label_selector": selector}, plans[0].options.drain_timeout)
    return made.bind(plans, access, launcher)
