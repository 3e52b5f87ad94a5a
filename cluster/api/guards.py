"""What a request passes before any route sees it: the key, the count of those in hand, and the limits on its body."""

import asyncio
import time

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polystage.cluster.access import Access
from polystage.cluster.admission import Admission
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.gauge import JsonGauge
from polystage.cluster.console.page import page
from polystage.cluster.visit import log, visiting

PROBES = ("/health", "/live")
MOST_BODY = 128 << 20
_SLICE = 1 << 18
_HUNG_UP = 499  # as nginx counts a client that left before any reply


class Refused(HTTPException):
    """FastAPI lets only its own kind of error out of reading a body."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(error.status)
        self.error = error


class Guard:
    """A request for work is counted from before its body is read until its reply has ended."""

    def __init__(self, app: ASGIApp, access: Access, admission: Admission, responses: Counter) -> None:
        self._app, self._access, self._admission, self._responses = app, access, admission, responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "GET" and scope["path"] in PROBES):
            return await self._app(scope, receive, send)
        headers, status = Headers(scope=scope), _HUNG_UP

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        # Serve's proxy gives every request this header, and repeats it in the reply.
        with visiting(headers.get("x-request-id", "")) as visit:
            try:
                await self._pass(scope, receive, noting, headers)
            except Exception:
                status = 500
                raise
            finally:
                route = getattr(scope.get("route"), "path", "none")
                self._responses.labels(route, status).inc()
                if scope["method"] != "GET" or status >= 400:  # the rest is mostly polling
                    facts = {"method": scope["method"][:20], "route": route, "model": visit.model, "status": status}
                    log(visit, "answered", **facts, seconds=f"{time.monotonic() - visit.arrived:.3f}")

    async def _pass(self, scope: Scope, receive: Receive, send: Send, headers: Headers) -> None:
        if not self._access.admits(headers):
            if scope["path"] == "/" and "text/html" in headers.get("accept", ""):
                return await page(401)(scope, receive, send)  # it holds no data, and asks for the key
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            return await ApiError(message, status=401, code="invalid_api_key").response()(scope, receive, send)
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        if refused := self._admission.refusal():
            return await refused.response()(scope, receive, send)
        with self._admission.counted():
            return await self._app(scope, _limited(receive, headers), send)


def _limited(receive: Receive, headers: Headers) -> Receive:
    gauge = None if headers.get("content-type", "").lower().startswith("multipart/form-data") else JsonGauge()
    length, size = headers.get("content-length", ""), 0
    declared = int(length[:18]) if length.isdecimal() else 0

    async def limited() -> Message:
        nonlocal size
        message = await receive()
        size += len(data := message.get("body", b""))
        try:
            if max(size, declared) > MOST_BODY:
                raise ApiError(f"The body is over the limit of {MOST_BODY >> 20} MiB. Send files by URL.", status=413)
            for start in range(0, len(data), _SLICE) if gauge else ():
                assert gauge
                if start:
                    await asyncio.sleep(0)
                gauge.add(data[start : start + _SLICE])
        except ApiError as error:
            raise Refused(error) from None
        return message

    return limited
