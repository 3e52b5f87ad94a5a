"""The limits on JSON, which are checked before it is parsed."""

import json
from itertools import accumulate
from typing import Any

from polystage.cluster.core.errors import InvalidRequest, TooLarge

MOST_BODY = 128 << 20  # bytes
_DEEPEST = 64
_MOST_VALUES = 1 << 21
_MOST_PARTS = 1 << 18  # objects, lists and keys
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonLimitChecker:
    """Measures JSON as it arrives. Parsing holds the interpreter, and so every stream, for as long as it takes."""

    def __init__(self) -> None:
        self._depth = self._values = self._parts = self._quotes = 0
        self._escaping = b""

    def add(self, data: bytes) -> None:
        if b"\0" in data:
            raise InvalidRequest("The body must be JSON in UTF-8.")
        data = (self._escaping + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaping, pieces = b"\\" * data.endswith(b"\\"), data.split(b'"')
        outside = b"".join(pieces[self._quotes % 2 :: 2])
        brackets = outside.translate(None, _NOT_BRACKETS)
        self._quotes += len(pieces) - 1
        self._values += outside.count(b",")
        self._parts += len(brackets) + 2 * outside.count(b":")  # twice over
        if self._values > _MOST_VALUES or self._parts > 2 * _MOST_PARTS:
            limits = f"{_MOST_VALUES:,} values, or of {_MOST_PARTS:,} objects, lists and keys"
            raise TooLarge(f"The body is over the limit of {limits}. Divide it among requests.")
        depths = list(accumulate((1 if each in b"[{" else -1 for each in brackets), initial=self._depth))
        if max(depths) > _DEEPEST:
            raise InvalidRequest(f"The body is nested over the limit of {_DEEPEST} deep. Flatten it.")
        self._depth = depths[-1]


def parse(data: bytes) -> Any:
    """Raises ``RequestError`` beyond the limits, and ``ValueError`` for what is not JSON."""
    JsonLimitChecker().add(data)
    return json.loads(data)
