"""Ray Serve itself: starting it or joining the cluster's own, putting our application at ``/``, and leaving."""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from polystage.cluster.ingress import APPLICATION, SERVE_LOGGING
from polystage.platforms.errors import PolystageError


class _Running(NamedTuple):
    host: str
    port: int
    root: str | None  # the application at /


@contextlib.contextmanager
def deployed(application: Any, host: str, port: int, shared: bool) -> Iterator[tuple[Any, str]]:
    """A handle to the application, and its URL. A ``shared`` cluster is left as it was found."""
    head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    running = _running()
    if running:
        _check_room(running, host, port)
        host, port = running.host, running.port
    elif port == 0 or head["NodeID"] == ray.get_runtime_context().get_node_id():
        port = free_port(host, port)
    try:
        try:
            proxy = None if running else _start(host, port)
            handle = serve.run(application, name=APPLICATION, route_prefix="/")
            if proxy:
                proxy.result()
        except (RayError, RayServeException, RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise PolystageError(f"Ray Serve did not start on {host}:{port}: {cause}") from None
        shown = head["NodeManagerAddress"] if host in ("0.0.0.0", "::") else host
        yield handle, f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"
    finally:
        if running:
            serve.delete(APPLICATION)
        elif shared:
            serve.shutdown()
        else:
            serve.context._disconnect()  # the whole Ray is about to go


def free_port(host: str, port: int) -> int:
    """``port`` if it is free, or any free one for 0."""
    if not 0 <= port <= 65535:
        raise PolystageError(f"--port must be between 0 and 65535, not {port}.")
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PolystageError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        raise PolystageError(f"Cannot listen on {host}:{port} ({error.strerror}). Check --host and --port.") from None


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
    client = serve.context._get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return None
    details = client.get_serve_details()
    roots = (name for name, app in details["applications"].items() if app["route_prefix"] == "/")
    return _Running(details["http_options"]["host"], details["http_options"]["port"], next(roots, None))


def _check_room(running: _Running, host: str, port: int) -> None:
    if running.root:
        raise PolystageError(
            f"The Serve application {running.root} already answers at /. Stop it, or use another cluster."
        )
    if port not in (0, running.port) or host != running.host:
        raise PolystageError(
            f"Ray Serve already listens on {running.host}:{running.port} in this cluster. "
            f"Use --host {running.host} --port {running.port}, or stop it with serve shutdown."
        )
