"""What a request passes before any route sees it: the key, the count of those in hand, and the limits on its body."""

import asyncio
import contextlib
import time

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polystage.cluster.core.errors import Forbidden, RequestError, Unauthenticated
from polystage.cluster.core.request_context import RequestContext, log, request_context
from polystage.cluster.frontend.admission import Admission
from polystage.cluster.frontend.drain import Drain
from polystage.cluster.http.access import Access
from polystage.cluster.http.console.page import page
from polystage.cluster.http.request_body import BodyReader, ByteBudget
from polystage.cluster.protocols.openai.errors import error_response

PROBES = ("/health", "/live")
_HUNG_UP = 499  # as nginx counts a client that left before any reply


class Guard:
    """A request for work is counted from when its body has arrived until its reply has been made."""

    def __init__(self, app: ASGIApp, access: Access, admission: Admission, drain: Drain, responses: Counter) -> None:
        self._app, self._access, self._admission, self._drain = app, access, admission, drain
        self._responses = responses
        self._budget = ByteBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "GET" and scope["path"] in PROBES):
            return await self._app(scope, receive, send)
        headers, status = Headers(scope=scope), _HUNG_UP

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if "content-length" in Headers(raw=message["headers"]):
                    context.quotas.close()  # its work is done, however slowly the client reads
            await send(message)

        # Serve's proxy gives every request this header, and repeats it in the reply.
        with request_context(headers.get("x-request-id", "")) as context:
            try:
                if refusal := self._refusal(scope, headers):
                    await refusal(scope, receive, noting)
                else:
                    await self._app(scope, self._admitted(scope, receive, headers, context), noting)
            except asyncio.CancelledError:
                if not context.aborted or status != _HUNG_UP:
                    raise
                await error_response(context.aborted)(scope, receive, noting)
            except Exception:
                status = 500
                raise
            finally:
                route = getattr(scope.get("route"), "path", "none")
                self._responses.labels(route, status).inc()
                if scope["method"] != "GET" or status >= 400:  # the rest is mostly polling
                    facts = {"method": scope["method"][:20], "route": route, "model": context.model, "status": status}
                    log(context, "answered", **facts, seconds=f"{time.monotonic() - context.arrived:.3f}")

    def _refusal(self, scope: Scope, headers: Headers) -> Response | None:
        """What can be refused before any of its body has come."""
        try:
            if not self._access.admits(headers):
                if scope["path"] == "/" and "text/html" in headers.get("accept", ""):
                    return page(401)  # it holds no data, and asks for the key
                raise Unauthenticated(self._access.refusal, code="invalid_api_key")
            if scope["method"] == "POST":
                if self._access.is_foreign_page(headers):
                    raise Forbidden("Pages of this origin may not call. List it in --allowed-origins.")
                self._drain.check()
                self._admission.check()
        except RequestError as error:
            return error_response(error)
        return None

    def _admitted(self, scope: Scope, receive: Receive, headers: Headers, context: RequestContext) -> Receive:
        """Until a body is whole its request holds no place, and a drain does not wait for it."""
        if scope["method"] != "POST":
            context.held.enter_context(self._drain.tracking(context))
            return receive

        def take_a_place() -> None:
            self._drain.check()
            context.quotas.enter_context(self._admission.counted())
            context.held.enter_context(self._drain.tracking(context))

        return context.quotas.enter_context(
            contextlib.closing(BodyReader(receive, headers, self._budget, take_a_place))
        )
