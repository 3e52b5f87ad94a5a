"""How much of an answer a client has had, so that a stream can be resumed with the rest of that very answer."""

import zlib
from array import array
from typing import NamedTuple

from polystage.cluster.core.errors import Gone


class Position(NamedTuple):
    """It is the same however the answer was divided into events."""

    length: int = 0  # tokens, or bytes of audio
    digest: int = 0  # their CRC-32
    finished: bool = False
    cached: int = 0  # prompt tokens that came from the prefix cache, for its usage

    def after(self, more: list[int] | bytes, finished: bool = False, cached: int = 0) -> "Position":
        data = more if isinstance(more, bytes) else array("i", more)
        return Position(self.length + len(more), zlib.crc32(data, self.digest), finished, cached)

    def is_in(self, tokens: list[int]) -> bool:
        """Whether they begin with what the client has had."""
        return Position().after(tokens[: self.length], self.finished, self.cached) == self


def stream_gone(cause: str) -> Gone:
    message = f"This stream cannot be resumed: {cause}. Send the request without Last-Event-ID for a new answer."
    return Gone(message, code="stream_gone")
