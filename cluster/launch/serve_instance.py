"""Ray Serve, for a launcher: starting it or joining the cluster's own, and adding our application to it."""

import contextlib
import functools
import http.client
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from polystage.actors.ray_env import internals, nodes, serve_application
from polystage.actors.supervisor.handle import find_supervisor
from polystage.cluster.http.access import Access
from polystage.cluster.launch import ingress
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import free_port

_SHUTTING_DOWN = 20  # seconds
_FIRST_REPLY = 120
_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and where each can be reached


class Endpoint(NamedTuple):
    host: str
    port: int
    prefix: str = "/"

    @property
    def application(self) -> str:
        return "polystage-serve" + self.prefix.rstrip("/").replace("/", "-")


class _Running(NamedTuple):
    host: str
    port: int
    applications: dict[str, str | None]  # each one's route prefix
    shutting_down: bool


class Deployed(NamedTuple):
    head: nodes.RayNode  # where the proxy listens
    endpoint: Endpoint

    @property
    def url(self) -> str:
        host, port, prefix = self.endpoint
        shown = self.head.address if host in _EVERY_INTERFACE else host
        return (f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}") + prefix.rstrip("/")

    def get(self, path: str, key: str | None) -> Any:
        """JSON, by the way that clients' requests take. It is asked for on the head, whose loopback it may be."""
        host, port, prefix = self.endpoint
        address, path = (_EVERY_INTERFACE.get(host, host), port), prefix.rstrip("/") + path
        on_the_head: dict[str, Any] = {"num_cpus": 0, "label_selector": self.head.selector}

        def fetch() -> tuple[int, bytes]:  # it travels by value, since the head may lack polystage
            with contextlib.closing(http.client.HTTPConnection(*address, timeout=_FIRST_REPLY)) as connection:
                connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
                reply = connection.getresponse()
                return reply.status, reply.read()

        try:
            here = self.head.id == ray.get_runtime_context().get_node_id()
            status, body = fetch() if here else ray.get(ray.remote(fetch).options(**on_the_head).remote())
            if status == 200:
                return json.loads(body)
            cause = f"status {status}"
        except (OSError, ValueError, http.client.HTTPException, RayError) as error:
            cause = str(error).strip().rpartition("\n")[2]
        raise PolystageError(
            f"The models have loaded, but {self.url} does not answer ({cause}). See the log of Ray Serve's proxy, and "
            "if Serve was running before, check that its nodes' addresses are in no_proxy."
        )


@contextlib.contextmanager
def deployed(endpoint: Endpoint, options: Options, access: Access, shared: bool) -> Iterator[Deployed]:
    """For a supervisor that has been started under the application's name. A ``shared`` cluster is left as it was."""
    head = next(node for node in nodes.alive() if "node:__internal_head__" in node.offered)
    here, running = ray.get_runtime_context().get_node_id(), _running()
    if running:
        endpoint = endpoint._replace(port=running.port)
    elif endpoint.port == 0 or head.id == here:
        endpoint = endpoint._replace(port=free_port(endpoint.host, endpoint.port))
    with contextlib.ExitStack() as stack:
        if shared:
            stack.callback(serve_application.remove, endpoint.application, started_serve=not running)
        try:
            if not running:
                address = {"host": endpoint.host, "port": endpoint.port}
                # Many ranks that start beside the proxy can make it late. ``serve.run`` waits for it again.
                with contextlib.suppress(TimeoutError):
                    serve.start("HeadOnly", address, logging_config=ingress.SERVE_LOGGING)
            # The launcher's node is the one that is sure to have the model's folder, and the state folder.
            actor, replicas = {"label_selector": {"ray.io/node-id": here}}, ingress.replica_count(options, shared)
            application = ingress.application(functools.partial(_connect, access), options, None, replicas, actor)
            serve.run(application, name=endpoint.application, route_prefix=endpoint.prefix)
        except (RayError, RayServeException, RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise PolystageError(f"Ray Serve did not start on {endpoint.host}:{endpoint.port}: {cause}") from None
        yield Deployed(head, endpoint)


def proxy_host() -> str:
    """The address that the cluster's Serve listens on."""
    running = _running()
    return running.host if running else "0.0.0.0"


def make_room(endpoint: Endpoint, waiting: Callable[[], None]) -> bool:
    """Wait for what an earlier launcher left to go. Raises if our application cannot join the cluster's Serve.

    Returns whether the cluster has a Serve.
    """
    name = endpoint.application
    while _is_going(supervisor := find_supervisor(name)):
        waiting()
        time.sleep(0.2)
    if not supervisor and (running := _running()) and name in running.applications:
        serve.delete(name)  # its supervisor would have seen to it, had it not been lost too
    deadline = time.monotonic() + _SHUTTING_DOWN
    while (running := _running()) and running.shutting_down and time.monotonic() < deadline:
        time.sleep(0.2)
    others = (each for each, prefix in (running.applications if running else {}).items() if prefix == endpoint.prefix)
    if other := name if supervisor else next(others, None):
        raise PolystageError(
            f"The Serve application {other} already answers at {endpoint.prefix}. "
            "Change it with polystage apply, stop it, or give another --route-prefix."
        )
    if running and (endpoint.port not in (0, running.port) or endpoint.host != running.host):
        raise PolystageError(
            f"Ray Serve already listens on {running.host}:{running.port} in this cluster. "
            f"Use --host {running.host} --port {running.port}, or stop it with serve shutdown."
        )
    return bool(running)


async def _connect(access: Access, application: str) -> tuple[Any, Access]:
    if (supervisor := find_supervisor(application)) is None:
        raise PolystageError("The supervisor has gone for good.")
    return supervisor, access


def _is_going(supervisor: Any) -> bool:
    try:
        return bool(supervisor and ray.get(supervisor.identify.remote()).going)
    except RayError:
        return True


def _running() -> _Running | None:
    if (details := internals.serve_details()) is None:
        return None
    # A controller that is shutting down kills its proxies first, but goes on listing them.
    actors = {each["name"] for each in ray.util.list_named_actors(all_namespaces=True)}
    proxies = actors & {each["actor_name"] for each in details["proxies"].values()}
    applications = {name: each["route_prefix"] for name, each in details["applications"].items()}
    return _Running(details["http_options"]["host"], details["http_options"]["port"], applications, not proxies)
