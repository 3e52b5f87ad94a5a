"""The Ray Serve deployment. Its one replica owns the pipeline, so the ranks never outlive it."""

import asyncio
from typing import Any

from fastapi import FastAPI
from ray import serve

from polystage.actors.heap import long_lived
from polystage.cluster.api.app import build_app
from polystage.cluster.service import Service, Status
from polystage.placement.plan import Plan

APPLICATION = "polystage"
SERVE_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}


class Ingress:
    async def __init__(self, plan: Plan) -> None:  # type: ignore[misc]  # Serve awaits it, on the replica's loop
        self._service = Service(plan)
        self._settling = asyncio.create_task(self._settle())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._service)

    async def _settle(self) -> None:
        with long_lived():
            await self._service.starting

    async def status(self) -> Status:
        return self._service.status


def application(plan: Plan, selector: dict[str, str]) -> Any:
    """``selector`` picks the nodes that the ingress may run on."""
    return serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        max_ongoing_requests=100_000,  # the engine does the queueing
        health_check_timeout_s=120,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=5,
        ray_actor_options={"num_cpus": 0, "label_selector": selector},
        logging_config=SERVE_LOGGING,
    ).bind(plan)
