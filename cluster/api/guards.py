"""What a request passes before any route sees it: the key, the count of those in hand, and the limits on its body."""

import asyncio
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polystage.cluster.access import Access
from polystage.cluster.admission import Admission
from polystage.cluster.api.errors import ApiError

PROBES = ("/health", "/live")
MOST_BODY = 128 << 20
_DEEPEST = 64
_MOST_VALUES = 1 << 21
_MOST_PARTS = 1 << 18  # objects, lists and keys
_SLICE = 1 << 18
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonGauge:
    """Measures JSON as it arrives. Parsing holds the interpreter, and so every stream, for as long as it takes."""

    def __init__(self) -> None:
        self._depth = self._values = self._parts = self._quotes = 0
        self._escaping = b""

    def add(self, data: bytes) -> None:
        if b"\0" in data:
            raise ApiError("The body must be JSON in UTF-8.")
        data = (self._escaping + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaping, pieces = b"\\" * data.endswith(b"\\"), data.split(b'"')
        outside = b"".join(pieces[self._quotes % 2 :: 2])
        brackets = outside.translate(None, _NOT_BRACKETS)
        self._quotes += len(pieces) - 1
        self._values += outside.count(b",")
        self._parts += len(brackets) + 2 * outside.count(b":")  # twice over
        if self._values > _MOST_VALUES or self._parts > 2 * _MOST_PARTS:
            limits = f"{_MOST_VALUES:,} values, or of {_MOST_PARTS:,} objects, lists and keys"
            raise ApiError(f"The body is over the limit of {limits}. Divide it among requests.", status=413)
        depths = list(accumulate((1 if each in b"[{" else -1 for each in brackets), initial=self._depth))
        if max(depths) > _DEEPEST:
            raise ApiError(f"The body is nested over the limit of {_DEEPEST} deep. Flatten it.")
        self._depth = depths[-1]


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
