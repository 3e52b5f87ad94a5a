"""Turning a stream of tokens into a stream of text that never splits a character or leaks part of a stop string."""

from collections.abc import Callable, Container, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT = 4  # tokens: enough for a decoder to know whether a space leads the next one
_LONGEST = 32  # tokens in a window


class Detokenizer:
    """A token's text depends on its neighbours, so a short window is decoded and what is new in it is returned."""

    def __init__(self, decode: Callable[[list[int]], str], skipped: Container[int], before: Sequence[int] = ()) -> None:
        self._decode = decode
        self.skipped = skipped
        self._window = [token for token in before[-_CONTEXT:] if token not in skipped]
        # With byte tokens, one stray continuation byte would spoil the whole run that it begins.
        while self._window and decode(self._window).startswith(_INCOMPLETE):
            del self._window[0]
        self._given = len(decode(self._window).rstrip(_INCOMPLETE))  # characters of the window's text
        self._anchor = len(self._window)  # where the window can next be cut: the end of a whole character

    def add(self, token: int) -> str:
        if token in self.skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if new and whole == text:
            del self._window[: self._anchor]
            self._anchor, self._given = len(self._window), len(self._decode(self._window))
        elif len(self._window) > _LONGEST:
            # Only the last few tokens can still become a character. Whatever is before them never will.
            del self._window[:-_CONTEXT]
            tail = self._decode(self._window)
            held = len(tail) - len(tail.rstrip(_INCOMPLETE))
            new += text[self._given : len(text) - held]
            self._anchor, self._given = 0, len(tail) - held
        return new

    def flush(self) -> str:
        """The replacement characters for bytes that never became a character."""
        return self._decode(self._window)[self._given :]


class StopMatcher:
    """Holds back text for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: Sequence[str], include: bool = False) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include = include
        self._held = ""

    def add(self, text: str) -> str:
        """The text that is now safe to send. Once ``matched`` is set, that is the last of it."""
        text, self._held = self._held + text, ""
        # The string that is completed first wins, so that the result does not depend on where tokens divide the text.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            return text[: end if self._include else start]
        safe = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
