"""Errors as OpenAI's clients read them: a status, headers and a JSON body."""

from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse

from polystage.cluster.core import errors
from polystage.cluster.core.errors import RequestError

_STATUSES: dict[type[RequestError], int] = {
    errors.InvalidRequest: 400,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.RequestTimeout: 408,
    errors.Conflict: 409,
    errors.Gone: 410,
    errors.TooLarge: 413,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.StorageFull: 507,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class ErrorInfo(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    """The body of any reply that is an error."""

    error: ErrorInfo


def status_of(error: RequestError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_body(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: RequestError, status: int | None = None) -> JSONResponse:
    """``status`` is for the framework's own refusals, such as 405."""
    status = status or status_of(error)
    # OpenAI's clients repeat a request that got a 5xx, and this one would only do the same damage again.
    otherwise = {"X-Should-Retry": "false"} if status >= 500 else None
    return JSONResponse(error_body(error), status, _HEADERS.get(status, otherwise))
