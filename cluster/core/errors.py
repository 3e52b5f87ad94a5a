"""Errors in OpenAI's shape."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse

from polystage.platforms.errors import PolystageError

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class Fault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(BaseModel):
    """The body of any reply that is an error."""

    error: Fault


class ApiError(PolystageError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        # A message may quote a request, and a request may hold a lone surrogate, which UTF-8 cannot carry.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.param = param and param.encode(errors="backslashreplace").decode()
        self.status = status
        self.code = code

    @property
    def of_the_disk(self) -> bool:
        return self.code in ("disk_full", "disk_limit", "storage_error")

    def as_json(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        # OpenAI's clients repeat a request that got a 5xx, and this one would only do the same damage again.
        otherwise = {"X-Should-Retry": "false"} if self.status >= 500 else None
        return JSONResponse(self.as_json(), self.status, _HEADERS.get(self.status, otherwise))


def unexpected(error: Exception) -> ApiError:
    """Only its kind is told, since its text may hold paths or another request's data."""
    return ApiError(f"polystage failed with {type(error).__name__}. Please report this.", status=500)


def invalid(problems: Sequence[Any]) -> ApiError:
    """The first of pydantic's complaints, naming its field."""
    problem = problems[0]
    path = list(problem["loc"])
    if path[:1] in (["body"], ["query"]):
        del path[0]
    if path[2:3] == ["content"]:
        del path[4:5]  # pydantic puts a part's type in the path
    if path[:1] == ["tool_choice"]:
        return ApiError('tool_choice must be auto, none, required, or {"function": {"name": NAME}}.', "tool_choice")
    if problem["type"] == "json_invalid" or not path:
        return ApiError("The body must be a JSON object, sent with Content-Type: application/json.")
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")[:200]
    return ApiError(f"{param}: {problem['msg'].removeprefix('Value error, ')[:300]}.", param)
