"""Shedding load in Ray Serve's proxy, so that probes and refusals do not queue behind a burst of requests.

Taking a request from the proxy to an ingress costs milliseconds in each, in order of arrival. ``LoadShedder`` runs in
the proxy: it refuses what is over the server's limit, and forwards the rest no faster than the ingresses take it in.
It is optional, and each ingress enforces its own limit with or without it.

``LimitReporter`` is its counterpart in the ingress. They talk through one more key in the ASGI scope and in the
response's first message. Serve carries both whole, and no client can see or set them.
"""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polystage.actors.ray_env.gc_freeze import defer_full_collections
from polystage.cluster.core.errors import Overloaded
from polystage.cluster.core.request_context import log
from polystage.cluster.protocols.openai.errors import error_response

_KEY = "polystage.load_shedding"
_PATHS = ("/v1/", "/tokenize", "/detokenize", "/metrics")  # under a route prefix. Others may be another application's
WINDOW = 32  # requests on their way to an ingress, which is as many as a probe waits behind
_BODY_WAIT = 0.25  # seconds after the headers
_ARRIVAL_GAP = 0.005  # seconds in which no more pile up, after which the listen backlog is taken to be empty
_MAX_PAUSE = 0.25  # seconds, so that a flood that never ends does not stop all forwarding
_PING_TIMEOUT = 5.0  # seconds. After that the window opens anyway, since only one of the ingresses may be stuck


def proxy_middleware() -> list[Middleware]:
    """What ``RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH`` names."""
    defer_full_collections()
    return [Middleware(LoadShedder)]


class LimitReporter:
    """Tells the proxy the ``limit`` of all ingresses together, and counts and logs what the proxy has refused."""

    def __init__(self, app: ASGIApp, limit: Callable[[], int], responses: Counter) -> None:
        self._app, self._limit, self._responses = app, limit, responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _KEY not in scope:
            await self._app(scope, receive, send)
            return
        if refused := scope[_KEY]:
            self._responses.labels("none", 429).inc(refused)
            log(None, "shed", status=429, requests=refused)

        async def reporting(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, _KEY: (scope.get("root_path", ""), self._limit())}
            await send(message)

        await self._app(scope, receive, reporting)


class LoadShedder:
    """It leaves alone every application that has not reported a limit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._servers: dict[str, _AppLimiter] = {}  # by route prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        server = next((each for each in self._servers.values() if scope["path"].startswith(each.paths)), None)

        async def learning(message: Message) -> None:
            if _KEY in message:
                prefix, limit = message.pop(_KEY)
                if prefix not in self._servers:
                    self._servers[prefix] = _AppLimiter(self._app, prefix)
                self._servers[prefix].limit = limit
            elif server and message["type"] == "http.response.start" and message["status"] < 400:
                self._servers.pop(server.prefix, None)  # another application has taken its place
            await send(message)

        if not server:
            await self._app({**scope, _KEY: 0}, receive, learning)
            return
        if scope["method"] != "POST":
            await server.forward(scope, receive, learning)
            return
        uploaded, receive = await _peek(receive)
        if not server.is_full():
            await server.submit(scope, receive, learning, uploaded)
        elif "origin" in Headers(scope=scope):  # a browser can read a refusal only with the ingress's CORS headers
            await server.forward(scope, receive, learning)
        else:
            response = error_response(server.refuse())
            response.headers["X-Request-ID"] = Headers(scope=scope).get("x-request-id") or str(uuid.uuid4())
            await response(scope, receive, send)


async def _peek(receive: Receive) -> tuple[bool, Receive]:
    """Whether the body comes whole and at once, and a ``receive`` that still gives all of it."""
    first = asyncio.ensure_future(receive())
    await asyncio.wait([first], timeout=_BODY_WAIT)
    unread = [first]
    return first.done() and not first.result().get("more_body"), lambda: unread.pop() if unread else receive()


class _AppLimiter:
    """One proxy's requests to one polystage application."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self.prefix, self.paths = prefix, tuple(prefix + each for each in _PATHS)
        self.limit = 0
        self._app = app
        self._in_flight: set[int] = set()
        self._unacknowledged: set[int] = set()  # forwarded, with no sign yet that an ingress has got to them
        self._arrived = self._answered = 0  # a refusal counts as the first only
        self._forwarded = itertools.count(1)
        self._unreported = 0  # refusals
        self._queue, self._room = asyncio.Lock(), asyncio.Event()
        self._pinging: asyncio.Task[None] | None = None

    def is_full(self) -> bool:
        """A server with no model yet reports 0, and only a request that is forwarded can bring its next limit."""
        return 0 < self.limit <= len(self._in_flight)

    def refuse(self) -> Overloaded:
        self._arrived += 1
        self._unreported += 1
        return Overloaded(f"The server has its limit of {self.limit} open requests. Try again shortly.")

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused, self._unreported = self._unreported, 0
        await self._app({**scope, _KEY: refused}, receive, send)

    async def submit(self, scope: Scope, receive: Receive, send: Send, uploaded: bool) -> None:
        """Forward it in its turn. It does not count while it waits for its client, so slow ones shut nobody out."""
        self._arrived = number = self._arrived + 1
        uploading, ended = True, False

        async def receiving() -> Message:
            nonlocal uploading
            if not uploading:
                return await receive()
            self._in_flight.discard(number)
            message = await receive()
            uploading = message.get("more_body", False)
            if not ended:
                self._in_flight.add(number)
            return message

        async def sending(message: Message) -> None:
            nonlocal ended
            self._acknowledge(number)
            self._in_flight.discard(number)
            ended = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)
            if not ended:
                self._in_flight.add(number)

        if uploaded:
            self._in_flight.add(number)
        try:
            await self._enter_window(number, scope)
            await self.forward(scope, receiving, sending)
        finally:
            ended = True
            self._answered += 1
            self._in_flight.discard(number)
            self._acknowledge(number)

    async def _enter_window(self, number: int, scope: Scope) -> None:
        """First come, first served."""
        async with self._queue:
            if next(self._forwarded) % WINDOW == 0:
                await self._accept_backlog()
            while len(self._unacknowledged) >= WINDOW:
                if not self._pinging or self._pinging.done():
                    self._pinging = asyncio.create_task(self._ping(scope))
                self._room.clear()
                await self._room.wait()
            self._unacknowledged.add(number)

    def _acknowledge(self, *numbers: int) -> None:
        if not self._unacknowledged.isdisjoint(numbers):
            self._unacknowledged.difference_update(numbers)
            self._room.set()

    async def _accept_backlog(self) -> None:
        """Pause while requests pile up. The event loop accepts one connection a turn, and forwarding slows it."""
        excess, deadline = -1, time.monotonic() + _MAX_PAUSE
        while self._arrived - self._answered > excess and time.monotonic() < deadline:
            excess = self._arrived - self._answered
            await asyncio.sleep(_ARRIVAL_GAP)

    async def _ping(self, scope: Scope) -> None:
        """A probe's reply acknowledges all that went before it. An unstreamed reply gives no sign until it is whole."""

        async def give_up() -> Message:
            await asyncio.sleep(_PING_TIMEOUT)
            return {"type": "http.disconnect"}

        async def discard(message: Message) -> None:
            pass

        path = f"{self.prefix}/live"
        probe = {"method": "GET", "path": path, "raw_path": path.encode(), "query_string": b"", "headers": []}
        before = tuple(self._unacknowledged)
        try:
            await self._app({**scope, **probe}, give_up, discard)
        finally:
            self._acknowledge(*before)
            self._room.set()  # so that the next ping is sent, if others have filled the window meanwhile
