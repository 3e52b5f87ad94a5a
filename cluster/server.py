"""Serving a model over HTTP, from the launcher's side."""

import contextlib
import errno
import socket
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from polystage.actors import runtime
from polystage.cluster.ingress import APPLICATION, SERVE_LOGGING, application
from polystage.cluster.launch import launched
from polystage.cluster.service import Status
from polystage.cluster.terminal import Terminal
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError


class Server:
    """A model that is being served. ``polystage.serve`` makes one; close it, or use it in a ``with`` block."""

    url: str  # such as http://127.0.0.1:8000; OpenAI clients take this with /v1 added
    model: str  # the name that requests ask for

    def __init__(self, model: str, options: Options, host: str, port: int, address: str | None, terminal: Terminal) -> None:
        self._terminal = terminal
        shared = runtime.cluster_address(address) is not None
        if not shared:
            port = _free_port(host, port)
        with contextlib.ExitStack() as stack:
            stack.callback(terminal.done)
            plan = stack.enter_context(launched(model, options, address, terminal))
            terminal.doing("starting Ray Serve")
            self.url, self.model = stack.enter_context(_serve(host, port, shared)), plan.model
            # The launcher's node is the one that is sure to have the model's folder.
            here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
            self._ingress = serve.run(application(plan, here), name=APPLICATION, route_prefix="/")
            while (status := self._status()).state != "ready":
                terminal.doing(status.progress.doing, status.progress.fraction)
                time.sleep(0.1)
            terminal.done()
            terminal.notes(status.notes)
            self._first_answer = status.first_answer or ""
            self._stack = stack.pop_all()

    def wait(self) -> None:
        """Block for as long as the model is served. Raises if it fails."""
        while True:
            self._status()
            time.sleep(1)

    def close(self) -> None:
        """Stop serving, and stop Ray if it was started for this server."""
        self._stack.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _status(self) -> Status:
        try:
            status: Status = self._ingress.status.remote().result()
        except (RayError, RayServeException) as error:
            raise PolystageError(f"The ingress stopped ({type(error).__name__}). See Ray Serve's logs.") from None
        if status.failure:
            raise PolystageError(status.failure)
        return status


@contextlib.contextmanager
def _serve(host: str, port: int, shared: bool) -> Iterator[str]:
    """Ray Serve with nothing at ``/``, and its URL. A ``shared`` cluster is left as it was found."""
    running = _listening()
    if running:
        if port not in (0, running["port"]) or host not in ("127.0.0.1", running["host"]):
            raise PolystageError(
                f"Ray Serve already listens on {running['host']}:{running['port']} in this cluster. "
                f"Use --host {running['host']} --port {running['port']}, or stop it with serve shutdown."
            )
        if taken := running["root"]:
            raise PolystageError(f"The Serve application {taken} already answers at /. Stop it, or use another cluster.")
        host, port = running["host"], running["port"]
    head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    on_head = head["NodeID"] == ray.get_runtime_context().get_node_id()
    if not running and (on_head or port == 0):
        port = _free_port(host, port)
    try:
        if not running:
            serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=SERVE_LOGGING)
        shown = head["NodeManagerAddress"] if host in ("0.0.0.0", "::") else host
        yield f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"
    except (RayError, RayServeException, TimeoutError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise PolystageError(f"Ray Serve did not start on {host}:{port}: {cause}") from None
    finally:
        if running:
            serve.delete(APPLICATION)
        elif shared:
            serve.shutdown()
        else:
            serve.context._disconnect()


def _listening() -> dict[str, Any] | None:
    """Where the cluster's Serve listens and which application is at ``/``, if it is running."""
    client = serve.context._get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return None
    details = client.get_serve_details()
    roots = [name for name, app in details["applications"].items() if app["route_prefix"] == "/"]
    return {"host": details["http_options"]["host"], "port": details["http_options"]["port"], "root": "".join(roots)}


def _free_port(host: str, port: int) -> int:
    """``port`` if it is free, or any free one for 0."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return probe.getsockname()[1]
    except OverflowError:
        raise PolystageError(f"--port must be between 0 and 65535, not {port}.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PolystageError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        raise PolystageError(f"Cannot listen on {host}:{port} ({error.strerror}). Check --host and --port.") from None
