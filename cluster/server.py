"""Serving a model over HTTP, from the launcher's side."""

import contextlib
import time

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from polystage.cluster.ingress import application
from polystage.cluster.launch import cluster_address, launched
from polystage.cluster.serve_instance import deployed, free_port
from polystage.cluster.service import Status
from polystage.cluster.terminal import Terminal
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError


class Server:
    """A model that is being served. ``polystage.serve`` makes one; close it, or use it in a ``with`` block."""

    url: str  # such as http://127.0.0.1:8000; OpenAI clients take this with /v1 added
    model: str  # the name that requests ask for

    def __init__(
        self, model: str, options: Options, host: str, port: int, address: str | None, terminal: Terminal
    ) -> None:
        self._terminal = terminal
        shared = cluster_address(address, options) is not None
        if not shared:
            port = free_port(host, port)
        with contextlib.ExitStack() as stack:
            stack.callback(terminal.done)
            plan = stack.enter_context(launched(model, options, address, terminal))
            terminal.doing("starting Ray Serve")
            # The launcher's node is the one that is sure to have the model's folder.
            here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
            self._ingress, self.url = stack.enter_context(deployed(application(plan, here), host, port, shared))
            self.model = plan.model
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
