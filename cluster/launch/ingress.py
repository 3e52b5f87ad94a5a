"""The Ray Serve deployment. Any of its replicas can answer any request, and losing one loses no rank."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from polystage.actors.ray_env import internals, nodes, serve_application
from polystage.actors.ray_env.gc_freeze import long_lived
from polystage.actors.supervisor.actor import DRAIN_MARGIN
from polystage.cluster.batch.service import BatchService
from polystage.cluster.core.request_context import logging_to
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.http.access import Access
from polystage.cluster.http.app import build_app
from polystage.cluster.http.back_pressure import BackPressure
from polystage.cluster.protocols.registry import route_of
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from polystage.platforms.folders import state_folder

SERVE_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_HANDOVER = 1800  # seconds for a replica that Serve is replacing to finish its requests
_LARGE_HOST = 16  # cores
Connect = Callable[[str], Awaitable[tuple[Any, Access]]]  # from an application's name: its supervisor, and who may call


class Ingress:
    async def __init__(self, connect: Connect, options: Options, revision: str | None) -> None:  # type: ignore[misc]
        """Serve awaits this, and sends no request until it returns. ``options`` are the first model's.

        With the ``revision`` of a Serve config, it returns only once that is served: Serve and KubeRay take that
        for the sign that it is.
        """
        self._name = serve.get_replica_context().app_name
        self._log = contextlib.ExitStack()
        self._log.enter_context(logging_to(options.log_file))
        with long_lived():
            supervisor, self._access = await connect(self._name)
            self._frontend = frontend = await Frontend.join(supervisor, route_of)
            await frontend.opened()
        await _check_shared(options, {each.node for each in (await supervisor.state.remote()).ingresses})
        if revision:
            await self._rolled_out(revision)
        if (failure := frontend.open_failure) and self._has_peers:
            raise PolystageError(failure)
        self._batches = BatchService(frontend)
        internals.listen_on_the_nodes_address()
        internals.before_shutdown(self._leave)
        frontend.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = build_app(self._frontend, self._batches, self._access)
        app.add_middleware(BackPressure)
        return app

    async def check_health(self) -> None:
        if self._frontend.following.done():
            self._frontend.following.result()
            raise PolystageError("The supervisor has gone for good.")

    @property
    def _has_peers(self) -> bool:
        """Whether other replicas take requests. If none does, whatever this one can serve is better than nothing."""
        deployment = self._frontend.deployment
        return bool(deployment.state.ingresses) and deployment.identity not in deployment.state.ingresses

    async def _rolled_out(self, revision: str) -> None:
        frontend, deployment = self._frontend, self._frontend.deployment
        await frontend.settled()
        if not deployment.state.launched:
            deployment.supervisor.stop.remote()
            raise PolystageError("\n".join(f"{each.name}: {each.startup_error}" for each in frontend.statuses))
        while self._has_peers and (update := deployment.state.update) and update.revision == revision:
            if update.ended and update.detail:
                raise PolystageError(f"Update {update.state}: {update.detail}")
            if update.ended:
                return
            await deployment.next_change()

    async def _leave(self) -> None:
        """If the application goes on without this replica, its streams are in no hurry."""
        frontend = self._frontend
        leaving = asyncio.create_task(frontend.leave(_HANDOVER))
        while not (await asyncio.wait([leaving], timeout=0.2))[0]:
            if frontend.following.done() or await asyncio.to_thread(serve_application.is_removed, self._name):
                frontend.drain.shorten(frontend.deployment.state.models[0].plan.options.drain_timeout)
                await leaving
            await asyncio.wait([leaving], timeout=1)


def replica_count(options: Options, on_a_cluster: bool) -> int:
    """With a ``--seed``, requests get theirs in order of arrival, which only one ingress can tell."""
    several = options.seed is None and (on_a_cluster or (os.cpu_count() or 1) >= _LARGE_HOST)
    return options.api_server_count or (2 if several else 1)


def application(connect: Connect, options: Options, revision: str | None, replicas: int, actor: dict[str, Any]) -> Any:
    """``actor`` adds to Ray's options for a replica."""
    made = serve.deployment(
        serve.ingress()(Ingress),
        name=serve_application.INGRESS,
        num_replicas=replicas,
        max_surge_percent=100,  # in an update, the old replicas serve until the new ones can
        max_ongoing_requests=1_000_000,  # the frontend does the counting, so that probes always get through
        max_constructor_retry_count=3,
        health_check_period_s=1,
        health_check_timeout_s=120,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=max(_HANDOVER, options.drain_timeout) + DRAIN_MARGIN,
        ray_actor_options={"num_cpus": 0} | actor,
        logging_config=SERVE_LOGGING,
    )
    return made.bind(connect, options, revision)


async def _check_shared(options: Options, others: set[str]) -> None:
    """Ingresses that saw different folders would disagree about jobs, files and voices."""
    elsewhere = others - {ray.get_runtime_context().get_node_id()}
    alive = await asyncio.to_thread(nodes.alive) if elsewhere else []
    if node := next((each for each in alive if each.id in elsewhere), None):
        folder = Path(options.state_dir or state_folder())
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=folder) as marker:
            if not await asyncio.to_thread(node.call, os.path.exists, marker.name, timeout=60):
                raise PolystageError(
                    f"The ingress on {node.name} does not see this node's {folder}. Put state_dir on a volume that "
                    "they share, or set api_server_count to 1."
                )
