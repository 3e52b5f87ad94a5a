"""Speculative decoding by prompt lookup: draft tokens are what followed the latest match of the last n-gram."""

from array import array

_NEAR = 1 << 16  # bytes of tokens that are searched
_LEAST, _MOST = 3, 48  # tokens that must match


class NgramProposer:
    """One for each sequence. Rejected drafts raise the n-gram length, and accepted ones lengthen the next draft."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._needed, self._reach = _LEAST, 1

    def propose(self, tokens: list[int]) -> list[int]:
        data = self._data
        data += array("i", tokens[len(data) // 4 :])
        ending, stop = data[-4 * self._needed :], len(data) - 4
        while (at := data.rfind(ending, max(0, len(data) - _NEAR), stop)) >= 0:
            if at % 4 == 0:
                after = at // 4 + self._needed
                return (tokens[after : after + self._reach] * self._reach)[: self._reach]  # a short loop goes round
            stop = at + len(ending) - 1
        return []

    def update(self, proposed: int, accepted: int) -> None:
        if accepted == proposed:
            self._needed, self._reach = max(_LEAST, self._needed // 2), 2 * proposed + 1
        elif 2 * accepted < proposed:
            self._needed, self._reach = min(_MOST, 2 * self._needed), 1
