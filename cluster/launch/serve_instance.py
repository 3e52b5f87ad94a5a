"""Ray Serve itself: starting it or joining the cluster's own, putting our application at ``/``, and leaving."""

import contextlib
import http.client
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from polystage.actors.ray_env import internals, nodes
from polystage.actors.ray_env.tether import any_launcher, tethered
from polystage.cluster.http.access import Access
from polystage.cluster.launch.ingress import APPLICATION, SERVE_LOGGING, Launcher, launched_application
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import free_port

_CLEARING = 20  # seconds
_FIRST_REPLY = 120
_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and where each can be reached


class _Running(NamedTuple):
    host: str
    port: int
    root: str | None  # the application at /
    leaving: bool  # it has our application, or is shutting down
    drain_seconds: float  # the longest that our application, if it is running, takes to stop


class Deployed(NamedTuple):
    ingress: Any  # a handle
    head: nodes.RayNode  # where the proxy listens
    host: str
    port: int

    @property
    def url(self) -> str:
        shown = self.head.address if self.host in _EVERY_INTERFACE else self.host
        return f"http://[{shown}]:{self.port}" if ":" in shown else f"http://{shown}:{self.port}"

    def get(self, path: str, key: str | None) -> Any:
        """JSON, by the way that clients' requests take. It is asked for on the head, whose loopback it may be."""
        address = _EVERY_INTERFACE.get(self.host, self.host), self.port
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
def deployed(plans: list[Plan], access: Access, host: str, port: int, shared: bool) -> Iterator[Deployed]:
    """A ``shared`` cluster is left as it was found."""
    head = next(node for node in nodes.alive() if "node:__internal_head__" in node.offered)
    here, running = ray.get_runtime_context().get_node_id(), room_for(host, port)
    if running:
        host, port = running.host, running.port
    elif port == 0 or head.id == here:
        port = free_port(host, port)
    with contextlib.ExitStack() as stack:
        launcher = Launcher(stack.enter_context(tethered()), started_serve=not running) if shared else None
        stack.callback(_leave, shared, started_serve=not running)
        try:
            proxy = None if running else _start(host, port)
            # The launcher's node is the one that is sure to have the model's folder.
            handle = serve.run(
                launched_application(plans, access, {"ray.io/node-id": here}, launcher),
                name=APPLICATION,
                route_prefix="/",
            )
            if proxy:
                proxy.result()
        except (RayError, RayServeException, RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise PolystageError(f"Ray Serve did not start on {host}:{port}: {cause}") from None
        yield Deployed(handle, head, host, port)


def proxy_host() -> str:
    """The address that the cluster's Serve listens on."""
    running = _running()
    return running.host if running else "0.0.0.0"


def room_for(host: str, port: int, waiting: Callable[[], None] = lambda: None) -> _Running | None:
    """The cluster's own Serve, if it has one. Raises if our application cannot join it at this address."""
    running = _running_for_others(waiting)
    if running and running.root:
        raise PolystageError(
            f"The Serve application {running.root} already answers at /. Stop it, or use another cluster."
        )
    if running and (port not in (0, running.port) or host != running.host):
        raise PolystageError(
            f"Ray Serve already listens on {running.host}:{running.port} in this cluster. "
            f"Use --host {running.host} --port {running.port}, or stop it with serve shutdown."
        )
    return running


def _leave(shared: bool, started_serve: bool) -> None:
    if not shared:
        internals.disconnect_serve()  # the whole Ray is about to go
    elif started_serve and serve.status().applications.keys() <= {APPLICATION}:
        serve.shutdown()
    else:
        serve.delete(APPLICATION)


def _running_for_others(waiting: Callable[[], None]) -> _Running | None:
    """The cluster's Serve, once what an earlier launcher left of ours has drained and gone."""
    began, drain_seconds = time.monotonic(), 0.0
    while (running := _running()) and running.leaving and not any_launcher():
        waiting()
        drain_seconds = max(drain_seconds, running.drain_seconds)
        if time.monotonic() > began + drain_seconds + _CLEARING:
            # The ingress would have seen to it, had it not been lost too.
            with contextlib.suppress(RayError, RayServeException, TimeoutError):
                serve.delete(APPLICATION)
            return _running()
        time.sleep(0.2)
    return running


def _start(host: str, port: int) -> Future[None]:
    """Return once the controller is up, so that the ingress can start beside the proxy instead of after it."""
    proxy: Future[None] = Future()

    def start() -> None:
        try:
            serve.start("HeadOnly", {"host": host, "port": port}, logging_config=SERVE_LOGGING)
            proxy.set_result(None)
        except BaseException as error:
            proxy.set_exception(error)

    threading.Thread(target=start, daemon=True).start()
    while not _running():
        if proxy.done():
            proxy.result()
        time.sleep(0.05)
    return proxy


def _running() -> _Running | None:
    if (details := internals.serve_details()) is None:
        return None
    # A controller that is shutting down kills its proxies first, but goes on listing them.
    actors = {each["name"] for each in ray.util.list_named_actors(all_namespaces=True)}
    proxies = actors & {each["actor_name"] for each in details["proxies"].values()}
    leaving = APPLICATION in details["applications"] or not proxies
    roots = (name for name, app in details["applications"].items() if app["route_prefix"] == "/")
    ours = details["applications"].get(APPLICATION, {})
    deployments = ours["deployments"].values() if ours.get("status") == "RUNNING" else ()
    drain_seconds = max((each["deployment_config"]["graceful_shutdown_timeout_s"] for each in deployments), default=0)
    address = details["http_options"]
    return _Running(address["host"], address["port"], next(roots, None), leaving, drain_seconds)
