"""Reading text that is still arriving. Each way of reading is a generator, which yields while it needs more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]
SPACE = " \t\r\n"
_NOTABLE = re.compile(r'["\\\[\]{},\s]')


class Scanner:
    """What comes of a reading never depends on where the text was cut as it arrived."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self, *options: str) -> Reading[str | None]:
        """The one that comes next, if any. None of them may begin another."""
        while not (found := next((each for each in options if self.text.startswith(each, self.at)), None)):
            if self.ended or not any(each.startswith(self.text[self.at : self.at + len(each)]) for each in options):
                return None
            yield
        return found

    def take(self, *options: str) -> Reading[str | None]:
        found = yield from self.peek(*options)
        self.at += len(found or "")
        return found

    def after_space(self, *options: str) -> Reading[str | None]:
        """Take one of them with the white space before it, or else nothing."""
        start = self.at
        yield from self.skip()
        if not (found := (yield from self.take(*options))):
            self.at = start
        return found

    def skip(self, characters: str = SPACE) -> Reading[None]:
        while (yield from self.take(*characters)):
            pass

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take the characters that ``pattern``, which is any number of one kind, matches next."""
        while (found := pattern.match(self.text, self.at)) and found.end() == len(self.text) and not self.ended:
            yield
        taken = found[0] if found else ""
        self.at += len(taken)
        return taken

    def skip_blank_lines(self) -> Reading[None]:
        """The next line keeps its indentation."""
        start = self.at
        yield from self.skip()
        self.at = max(start, self.text.rfind("\n", start, self.at) + 1)

    def until(self, markers: tuple[str, ...], sink: Sink, trim: str = "") -> Reading[str | None]:
        """Pass text on up to the first of the markers, or the end. Any of ``trim`` just before a marker is not passed.

        Neither is taken: they are still next.
        """
        while True:
            found = min(((at, each) for each in markers if (at := self.text.find(each, self.at)) >= 0), default=None)
            if self.ended and not found:
                stop = len(self.text)
            else:
                stop = found[0] if found else self._first_doubt(markers)
                stop = self.at + len(self.text[self.at : stop].rstrip(trim)) if trim else stop
            if stop > self.at:
                sink(self.text[self.at : stop])
                self.at = stop
            if found or self.ended:
                return found and found[1]
            yield

    def past(self, *markers: str) -> Reading[tuple[str, str | None]]:
        """The text before the first of the markers, and that marker. Both are taken."""
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        self.at += len(marker or "")
        return "".join(parts), marker

    def value(self, sink: Sink) -> Reading[None]:
        """Pass on one JSON value as it is written. Only its quotes and brackets are looked at."""
        depth, quoted, scan, done = 0, False, self.at, False
        while True:
            while not done and (match := _NOTABLE.search(self.text, scan)):
                marker, scan = match[0], match.end()
                if quoted:
                    scan += marker == "\\"
                    quoted = marker != '"'
                    done = not quoted and not depth
                elif marker in '"[{':
                    quoted, depth = marker == '"', depth + (marker != '"')
                elif not depth:
                    scan, done = match.start(), True
                elif marker in "]}":
                    depth -= 1
                    done = not depth
            scan = scan if done else max(scan, len(self.text))
            if (stop := min(scan, len(self.text))) > self.at:
                sink(self.text[self.at : stop])
                self.at = stop
            if done or self.ended:
                return
            yield

    def _first_doubt(self, markers: tuple[str, ...]) -> int:
        """Where the text ends in what could be the beginning of a marker."""
        text = self.text
        near = range(max(self.at, len(text) - max(map(len, markers), default=0)), len(text))
        return next((at for at in near if any(each.startswith(text[at:]) for each in markers)), len(text))
