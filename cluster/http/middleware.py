"""What every request passes before its route: authentication, admission control, body limits and the access log."""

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
_CLIENT_CLOSED = 499  # as nginx counts a client that left before any reply


class AdmissionMiddleware:
    """A POST counts as in flight from when its body has arrived until its response has been generated."""

    def __init__(self, app: ASGIApp, access: Access, admission: Admission, drain: Drain, responses: Counter) -> None:
        self._app, self._access, self._admission, self._drain = app, access, admission, drain
        self._responses = responses
        self._budget = ByteBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "GET" and _route_path(scope) in PROBES):
            return await self._app(scope, receive, send)
        headers, status = Headers(scope=scope), _CLIENT_CLOSED

        async def send_and_record(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if "content-length" in Headers(raw=message["headers"]):
                    context.quotas.close()  # its work is done, however slowly the client reads
            await send(message)

        # Serve's proxy gives every request this header, and repeats it in the reply.
        with request_context(headers.get("x-request-id", "")) as context:
            context.resuming = "last-event-id" in headers
            try:
                if rejection := self._early_rejection(scope, headers):
                    await rejection(scope, receive, send_and_record)
                else:
                    await self._app(scope, self._admit_after_body(scope, receive, headers, context), send_and_record)
            except asyncio.CancelledError:
                if not context.aborted or status != _CLIENT_CLOSED:
                    raise
                await error_response(context.aborted)(scope, receive, send_and_record)
            except Exception:
                status = 500
                raise
            finally:
                route = getattr(scope.get("route"), "path", "none")
                self._responses.labels(route, status).inc()
                if scope["method"] != "GET" or status >= 400:  # the rest is mostly polling
                    fields = {"method": scope["method"][:20], "route": route, "model": context.model, "status": status}
                    log(context, "answered", **fields, seconds=f"{time.monotonic() - context.arrived:.3f}")

    def _early_rejection(self, scope: Scope, headers: Headers) -> Response | None:
        """The response, if the headers alone are enough to reject the request."""
        try:
            if not self._access.is_authorized(headers):
                if _route_path(scope) == "/" and "text/html" in headers.get("accept", ""):
                    return page(401)  # it holds no data, and asks for the key
                raise Unauthenticated(self._access.refusal, code="invalid_api_key")
            if scope["method"] == "POST":
                if self._access.is_forbidden_origin(headers):
                    raise Forbidden("Pages of this origin may not call. List it in --allowed-origins.")
                self._drain.check()
                self._admission.check()
        except RequestError as error:
            return error_response(error)
        return None

    def _admit_after_body(self, scope: Scope, receive: Receive, headers: Headers, context: RequestContext) -> Receive:
        """Until its body is complete, a request does not count against the limit, and a drain does not wait for it."""
        if scope["method"] != "POST":
            context.held.enter_context(self._drain.tracking(context))
            return receive

        def admit() -> None:
            self._drain.check()
            context.quotas.enter_context(self._admission.counted())
            context.held.enter_context(self._drain.tracking(context))

        return context.quotas.enter_context(contextlib.closing(BodyReader(receive, headers, self._budget, admit)))


def _route_path(scope: Scope) -> str:
    """The path without the Serve application's route prefix."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"
