"""Serving a model over HTTP, from the launcher's side."""

import contextlib
import importlib
import json
import shlex
import threading
import time
from typing import TYPE_CHECKING

from ray.exceptions import RayError

from polystage.cluster.access import KEY_VARIABLES, Access
from polystage.cluster.launch import cluster_address, launched
from polystage.cluster.terminal import Terminal
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import free_port

if TYPE_CHECKING:
    from polystage.cluster.service import Status

_INGRESS_RESTART = 300  # seconds
_QUIET = 10
_EXAMPLES: dict[str, tuple[dict[str, object], str]] = {
    "chat/completions": ({"messages": [{"role": "user", "content": "Tell me a joke."}]}, ""),
    "completions": ({"prompt": "Once upon a"}, ""),
    "audio/speech": ({"input": "Hello there.", "voice": "alloy"}, " -o hello.mp3"),
    "videos": ({"prompt": "A red train crosses a bridge at dawn.", "seconds": "4"}, ""),
}


class Server:
    """Models that are being served. ``polystage.serve`` makes one; close it, or use it in a ``with`` block."""

    url: str  # such as http://127.0.0.1:8000; OpenAI clients take this with /v1 added
    model: str  # the name that requests ask for; the first, if there are several
    models: list[str]

    def __init__(
        self,
        model: str,
        options: Options,
        host: str,
        port: int,
        access: Access,
        address: str | None,
        terminal: Terminal,
    ) -> None:
        wanted = resolve(model, options)
        options = wanted[0].options
        self._terminal, self._drain_timeout, self._open = terminal, options.drain_timeout, True
        self._header = f' -H "Authorization: Bearer ${KEY_VARIABLES[0]}"' if access.digests else ""
        if warning := access.warning(host):
            terminal.warn(warning)
        shared = cluster_address(address, options) is not None
        if not shared:
            port = free_port(host, port)
        # Serve takes over a second to import, which a thread can spend while Ray starts.
        importing = threading.Thread(
            target=importlib.import_module, args=["polystage.cluster.serve_instance"], daemon=True
        )

        def accepted(_: object) -> None:
            importing.start()
            if shared:
                from polystage.cluster.serve_instance import room_for

                room_for(host, port)

        with contextlib.ExitStack() as stack:
            stack.callback(terminal.done)
            plans = stack.enter_context(launched(wanted, address, terminal, accepted))
            terminal.doing("starting Ray Serve")
            importing.join()
            from polystage.cluster.serve_instance import deployed

            self._ingress, self.url = stack.enter_context(deployed(plans, access, host, port, shared))
            self.model, self.models = plans[0].model, [each.model for each in plans]
            while not terminal.follow(statuses := self._statuses()):
                time.sleep(0.1)
            self._proofs = {each.model: each.proof for each in statuses if each.proof}
            self._stack = stack.pop_all()

    def __str__(self) -> str:
        """Where it is, and for each model its first answer and a request to try."""
        parts = [f"Serving {', '.join(self._proofs)} at {self.url}/v1, with a console at {self.url}/"]
        for name, (question, answer, route) in self._proofs.items():
            asking, ending = _EXAMPLES[route]
            body = shlex.quote(json.dumps({"model": name, **asking}))
            parts.append(f"  > {question}\n  {json.dumps(answer, ensure_ascii=False)}")
            parts.append(
                f"curl {self.url}/v1/{route}{self._header} -H 'Content-Type: application/json' -d {body}{ending}"
            )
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
                with contextlib.suppress(RayError, TimeoutError):
                    self._ingress.drain.remote().result(timeout_s=self._drain_timeout)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._open &= failure is None  # Ctrl-C and errors do not wait for anyone
        self.close()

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
