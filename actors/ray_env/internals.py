"""All that polystage needs of Ray beyond its public API. Written against Ray 2.60 and 2.61.

Ranks import this file, so Serve, which takes over a second to import, is imported by the functions that need it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import ray
from ray._private import ray_constants, state, utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.experimental import internal_kv

_NAMESPACE = b"polystage"


def kv_get(key: str) -> bytes | None:
    """From the cluster's own store, which outlives any actor. Serve keeps its checkpoints there too."""
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def kv_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def kv_delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def available_resources() -> dict[str, dict[str, float]]:
    """By node id. The public call gives only the cluster's total."""
    return state.available_resources_per_node()


def reload_authentication() -> None:
    """Ray reads ``RAY_AUTH_MODE`` and ``RAY_AUTH_TOKEN`` once in a process, the first as it is imported."""
    raylet: Any = ray._raylet
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


def loopback_only() -> contextlib.AbstractContextManager[None]:
    """Ray would take this machine's outward address, even given 127.0.0.1. Its variable is read only on import."""
    return _override(ray_constants, ENABLE_RAY_CLUSTER=False)


def without_monitors() -> contextlib.AbstractContextManager[None]:
    """``ray.init`` starts no autoscaler, log forwarder or dashboard, which starts even when it is turned off.

    An embedded Ray has no use for them, and they take seconds of processor time.
    """
    return _override(Node, start_monitor=_skip, start_log_monitor=_skip, start_api_server=_skip)


def without_dependency_check() -> contextlib.AbstractContextManager[None]:
    """A starting node would import aiohttp, gRPC and more, only to see that they are installed.

    That takes 0.4 s, during which a launcher's other thread imports the same packages for Serve, in another order.
    """
    return _override(utils, get_dashboard_dependency_error=_skip)


def without_error_printing() -> contextlib.AbstractContextManager[None]:
    """Ray would print a paragraph on standard output for each rank that dies, whatever ``log_to_driver`` says."""
    return _override(worker, listen_error_messages=_skip)


def start_node(**resources: Any) -> None:
    """Add a node on this machine to the connected Ray. ``ray start`` would detach its processes from this one."""
    parameters = RayParams(
        gcs_address=ray.get_runtime_context().gcs_address,
        node_ip_address="127.0.0.1",
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,  # type: ignore[arg-type]
        object_store_memory=256 << 20,
        **resources,
    )
    Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=True)


def serve_details() -> dict[str, Any] | None:
    """What Serve's REST API reports, without the dashboard that serves it. None if Serve is not running."""
    from ray.serve import context

    client = context._get_global_client(raise_if_no_controller_running=False)
    try:
        return client.get_serve_details() if client else None
    except ray.exceptions.RayError:
        return None  # it has just shut down


def disconnect_serve() -> None:
    """End this process's use of Serve, which ``ray.shutdown`` does not.

    Its handles go on polling the controller from a thread, and a poll made while Ray shuts down starts another Ray,
    with default settings. It also caches the controller by job id, which is the same for every new Ray's first job.
    """
    from ray.serve import context
    from ray.serve._private.router import SharedRouterLongPollClient, SingletonThreadRouter

    async def stop_routers(controller: Any) -> None:
        shared = SharedRouterLongPollClient.get_or_create(controller, asyncio.get_running_loop())
        shared.long_poll_client.stop()
        for router in [router for routers in shared.routers.values() for router in routers]:
            router.long_poll_client.stop()
            await router.shutdown()

    if (client := context._global_client) and (loop := SingletonThreadRouter._asyncio_loop):
        asyncio.run_coroutine_threadsafe(stop_routers(client._controller), loop).result()
    context._disconnect()


def listen_on_the_nodes_address() -> None:
    """Once a replica's constructor has returned, Serve opens its gRPC port, on every interface."""
    from ray.serve._private import replica

    add_port, host = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()  # type: ignore[attr-defined]
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)  # type: ignore[attr-defined]


def before_shutdown(hook: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Serve tells a replica that it is to stop only once its requests have ended, and kills it if they do not."""
    from ray.serve._private import replica

    shut_down, loop = replica.Replica.perform_graceful_shutdown, asyncio.get_running_loop()

    async def hooked(self: Any) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(hook(), loop))
        await shut_down(self)

    replica.Replica.perform_graceful_shutdown = hooked  # type: ignore[method-assign]


@contextlib.contextmanager
def _override(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _skip(*_: object, **__: object) -> None:
    pass
