"""Serving a model over HTTP, from the launcher's side."""

import contextlib
import functools
import importlib
import json
import re
import shlex
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple
from urllib.request import getproxies

import ray
from ray.exceptions import RayError

from polystage.actors.protocol.state import Status
from polystage.actors.ray_env import runtime
from polystage.cluster.http.access import KEY_VARIABLES, Access, api_keys
from polystage.cluster.launch.local_servers import LocalServer, registered
from polystage.cluster.launch.planning import cluster_address, launched, supervised
from polystage.cluster.launch.terminal import Terminal
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import free_port

_QUIET = 10  # seconds between calls while nothing happens, since each takes time from ranks on the CPU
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
    route_prefix: str = "/"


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
        self._terminal, self._open, self._serial = terminal, True, 0
        host, port, prefix = http.host, http.port, http.route_prefix.removesuffix("/") or "/"
        if not re.fullmatch(r"/|(/[A-Za-z0-9_][A-Za-z0-9_.-]*)+", prefix):
            raise PolystageError(f"--route-prefix {prefix} is not a plain path. Give one such as /team-a.")
        keys = api_keys(http.api_key, host, http.no_api_key, options.state_dir)
        access = Access.of(keys, http.allowed_origins)
        self.api_key, self._key_file = next(iter(keys.keys), None), keys.file
        # Serve takes over a second to import, which a thread can spend while Ray starts.
        importing = threading.Thread(
            target=importlib.import_module, args=["polystage.cluster.launch.serve_instance"], daemon=True
        )
        with contextlib.ExitStack() as stack:
            stack.callback(terminal.done)
            has_serve = False
            if shared := cluster_address(address, options):
                from polystage.cluster.launch.serve_instance import Endpoint, make_room

                # Before planning, since a server that is draining still has its cards.
                stack.enter_context(runtime.connected(shared))
                waiting = functools.partial(terminal.doing, "waiting for the server before this one to drain")
                has_serve = make_room(Endpoint(host, port, prefix), waiting)
            else:
                port = free_port(host, port)
            launch = stack.enter_context(launched(wanted, address, terminal, lambda _: importing.start()))
            terminal.doing("starting Ray Serve")
            importing.join()
            from polystage.cluster.launch.serve_instance import Endpoint, deployed

            endpoint = Endpoint(host, port, prefix)
            self._supervisor = stack.enter_context(supervised(launch, endpoint.application, not has_serve))
            serving = stack.enter_context(deployed(endpoint, options, access, bool(shared)))
            self.url, self.models = serving.url, [each.model for each in launch.plans]
            self.model = self.models[0]
            while not terminal.follow(self._statuses()):
                time.sleep(0.1)
            self._answering = [m for m in serving.get("/v1/cluster", self.api_key)["models"] if m["first_request"]]
            if launch.embedded:
                stack.enter_context(registered(LocalServer(self.url, endpoint.application, *launch.embedded)))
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
            self._terminal.show_events(self._statuses(_QUIET))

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
        with contextlib.suppress(RayError):
            ray.get(self._supervisor.drain.remote(at_once))

    def _statuses(self, timeout: float = 0) -> list[Status]:
        """With a ``timeout``, only once something has changed. Ray restarts the supervisor meanwhile, if it must."""
        try:
            state = ray.get(self._supervisor.watch.remote(self._serial if timeout else 0, timeout))
        except RayError:
            if not self._open:
                return []
            raise PolystageError("The supervisor has stopped and is not coming back. See Ray's logs.") from None
        self._serial = state.serial if state else self._serial
        return list(state.statuses) if state else []
