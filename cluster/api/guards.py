"""What a request passes before any route sees it: the key, the count of those in hand, and the limits on its body."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polystage.cluster.access import Access
from polystage.cluster.admission import Admission
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.gauge import JsonGauge

PROBES = ("/health", "/live")
MOST_BODY = 128 << 20
_SLICE = 1 << 18


class Refused(HTTPException):
    """FastAPI lets only its own kind of error out of reading a body."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(error.status)
        self.error = error


class Guard:
    """A request for work is counted from before its body is read until its reply has ended."""

    def __init__(self, app: ASGIApp, access: Access, admission: Admission) -> None:
        self._app, self._access, self._admission = app, access, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "GET" and scope["path"] in PROBES):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if not self._access.admits(headers):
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
