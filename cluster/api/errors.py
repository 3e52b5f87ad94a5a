"""Errors in OpenAI's shape."""

from collections.abc import Sequence
from typing import Any

from polystage.platforms.errors import PolystageError


class ApiError(PolystageError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        # A message may quote a request, and a request may hold a lone surrogate, which UTF-8 cannot carry.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.param = param and param.encode(errors="backslashreplace").decode()
        self.status = status
        self.code = code

    def as_json(self) -> dict[str, Any]:
        kind = (
            "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
            if self.status < 500
            else "server_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid(problems: Sequence[Any]) -> ApiError:
    """The first of pydantic's complaints, naming its field."""
    problem = problems[0]
    path = list(problem["loc"])
    if path[:1] in (["body"], ["query"]):
        del path[0]
    if path[2:3] == ["content"]:
        del path[4:5]  # pydantic puts a part's type in the path
    if problem["type"] == "json_invalid" or not path:
        return ApiError("The body must be a JSON object, sent with Content-Type: application/json.")
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    return ApiError(f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param)
