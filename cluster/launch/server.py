"""Serving a model over HTTP, from the launcher's side."""

import contextlib
import importlib
import json
import shlex
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from urllib.request import getproxies

from ray.exceptions import RayError

from polystage.actors.ray_env import runtime
from polystage.cluster.frontend.drain import MARGIN
from polystage.cluster.http.access import KEY_VARIABLES, Access, api_keys
from polystage.cluster.launch.planning import cluster_address, launched
from polystage.cluster.launch.terminal import Terminal
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import free_port

if TYPE_CHECKING:
    from polystage.cluster.frontend.served_model import Status

_INGRESS_RESTART = 300  # seconds
_QUIET = 10
_EXAMPLES: dict[str, tuple[dict[str, object], str]] = {
    "/v1/chat/completions": ({"messages": [{"role": "user", "content": "Tell me a joke."}]}, ""),
    "/v1/completions": ({"prompt": "Once upon a"}, ""),
    "/v1/audio/speech": ({"input": "Hello there.", "voice": "alloy"}, " -o hello.mp3"),
    "/v1/videos": ({"prompt": "A red train crosses a bridge at dawn.", "seconds": "4"}, ""),
}


class HttpOptions(NamedTuple):
    host: str
    port: int
    api_key: str | Sequence[str] | None
    no_api_key: bool
    allowed_origins: str | Sequence[str] | None


class Server:
    """Models that are being served. ``polystage.serve`` makes one; close it, or use it in a ``with`` block."""

    url: str  # such as http://127.0.0.1:8000; OpenAI clients take this with /v1 added
    model: str  # the name that requests ask for; the first, if there are several
    models: list[str]
    api_key: str | None  # one that it takes, or None if it is open

    def __init__(
        self,
        model: str,
        options: Options,
        http: HttpOptions,
        address: str | None,
        terminal: Terminal,
    ) -> None:
        wanted = resolve(model, options)
        options = wanted[0].options
        self._terminal, self._drain_timeout, self._open = terminal, options.drain_timeout, True
        host, port = http.host, http.port
        keys = api_keys(http.api_key, host, http.no_api_key, options.state_dir)
        access = Access.of(keys, http.allowed_origins)
        self.api_key, self._key_file = next(iter(keys.keys), None), keys.file
        # Serve takes over a second to import, which a thread can spend while Ray starts.
        importing = threading.Thread(
            target=importlib.import_module, args=["polystage.cluster.launch.serve_instance"], daemon=True
        )
        with contextlib.ExitStack() as stack:
            stack.callback(terminal.done)
            if shared := cluster_address(address, options):
                from polystage.cluster.launch.serve_instance import room_for

                # Before planning, since a server that is draining still has its cards.
                stack.enter_context(runtime.connected(shared))
                room_for(host, port, lambda: terminal.doing("waiting for the server before this one to drain"))
            else:
                port = free_port(host, port)
            plans = stack.enter_context(launched(wanted, address, terminal, lambda _: importing.start()))
            terminal.doing("starting Ray Serve")
            importing.join()
            from polystage.cluster.launch.serve_instance import deployed

            serving = stack.enter_context(deployed(plans, access, host, port, bool(shared)))
            self._ingress, self.url = serving.ingress, serving.url
            self.model, self.models = plans[0].model, [each.model for each in plans]
            while not terminal.follow(self._statuses()):
                time.sleep(0.1)
            self._answering = [m for m in serving.get("/v1/cluster", self.api_key)["models"] if m["first_request"]]
            if self._key_file:
                terminal.warn(f"Requests need the API key in {self._key_file}, since other machines can reach {host}.")
            stack.callback(self._drain, at_once=True)  # what is still open ends in an error, not in silence
            self._stack = stack.pop_all()

    def __str__(self) -> str:
        """Where it is, and for each model its first answer and a request to try."""
        names = ", ".join(each["model"] for each in self._answering)
        parts = [f"Serving {names} at {self.url}/v1, with a console at {self.url}/"]
        key = f"$(cat {shlex.quote(str(self._key_file))})" if self._key_file else f"${KEY_VARIABLES[0]}"
        flags = f' -H "Authorization: Bearer {key}"' if self.api_key else ""
        flags += " --noproxy '*'" if getproxies().keys() & {"http", "all"} else ""
        for each in self._answering:
            (asking, ending), first = _EXAMPLES[each["route"]], each["first_request"]
            body = shlex.quote(json.dumps({"model": each["model"], **asking}))
            parts.append(f"  > {first['prompt']}\n  {json.dumps(first['answer'], ensure_ascii=False)}")
            parts.append(f"curl {self.url}{each['route']}{flags} -H 'Content-Type: application/json' -d {body}{ending}")
        return "\n\n".join(parts)

    def wait(self) -> None:
        """Block while the model is served, showing failures and recoveries as they happen."""
        while self._open:
            self._terminal.news(self._statuses(patience=_QUIET))

    def close(self) -> None:
        """Let the requests in flight finish, for up to ``drain_timeout``, then stop. An embedded Ray stops too."""
        with self._stack:
            if self._open:
                self._open = False
                self._drain(at_once=False)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._open &= failure is None  # Ctrl-C and errors do not wait for anyone
        self.close()

    def _drain(self, at_once: bool) -> None:
        from ray.serve.exceptions import RayServeException

        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            self._ingress.drain.remote(at_once).result(timeout_s=MARGIN + (0 if at_once else self._drain_timeout))

    def _statuses(self, patience: int = 0) -> list["Status"]:
        """Waits for Serve to restart the ingress, if it must."""
        from ray.serve.exceptions import RayServeException

        deadline = time.monotonic() + _INGRESS_RESTART
        while time.monotonic() < deadline:
            if not self._open:
                return []
            try:
                return self._ingress.statuses.remote(patience, self._terminal.heard).result(timeout_s=10 + patience)
            except (RayError, TimeoutError):
                time.sleep(0.5)
            except RayServeException:
                break
        raise PolystageError("The ingress has stopped and is not coming back. See serve status, and Ray Serve's logs.")
