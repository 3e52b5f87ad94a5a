"""Telling apart an answer's reasoning, its text and its tool calls as it arrives, and ending it at a stop string."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from polystage.cluster.tasks.generate.argument_types import parsed
from polystage.cluster.tasks.generate.detokenizer import StopMatcher
from polystage.cluster.tasks.generate.harmony_parser import HarmonyParser
from polystage.cluster.tasks.generate.scanner import SPACE, Reading, Scanner
from polystage.cluster.tasks.generate.tool_formats import HARMONY, HERMES, Thinking, ToolCallFormat
from polystage.cluster.tasks.generate.tool_parser import CallParser, CallPart, Finished


@dataclass
class ParsedOutput:
    text: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)

    def add(self, later: "ParsedOutput") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for part in later.calls:
            if self.calls and self.calls[-1].number == part.number:
                self.calls[-1].arguments += part.arguments
            else:
                self.calls.append(part)


@dataclass(frozen=True)
class Markup:
    """What to look for in one request's answers."""

    tool_format: ToolCallFormat
    tools: dict[str, dict[str, Any]]  # the schema of each one's arguments
    several: bool = True  # otherwise the answer ends with its first call
    thinking: Thinking | None = None
    thinks_already: bool = False  # the prompt has opened its reasoning
    thought_already: bool = False  # the prompt ends with the tag that closes it, and no line break yet
    continues: bool = False  # the prompt ends within the assistant's text
    earlier_calls: int = 0  # in the conversation
    constrained: bool = False  # by a grammar

    @property
    def words(self) -> tuple[str, ...]:
        """They must reach the parser even if they are special tokens."""
        calls = self.tool_format.words if self.tools or self.tool_format is HARMONY else ()
        return (*calls, *(self.thinking[:2] + self.thinking.wrapper if self.thinking else ()))


class OutputParser:
    """What looks like a call, but goes wrong before it has a name, is given back as text.

    Stop strings are looked for in the text alone. Whole calls in the reasoning are given at the end, unless the
    answer has made calls of its own: then they were only plans, and running both would do the same thing twice.
    """

    def __init__(self, markup: Markup | None, stops: StopMatcher | None = None) -> None:
        """With no ``markup``, all is text."""
        self.finished = False  # by a stop string, the one call that was allowed, or the last of the input
        self._markup = markup = markup or Markup(HERMES, {})
        self._markers = markup.tool_format.markers if markup.tools else ()
        self._scan, self._output = Scanner(), ParsedOutput()
        self._stops, self._may_stop = stops or StopMatcher(()), True
        self._parser = CallParser(self._scan, markup.tools, markup.several, markup.constrained)
        self._reasoning_calls: list[tuple[str, str]] = []  # the name and arguments of each call in the reasoning
        self._reading = self._read()

    @property
    def calls(self) -> int:
        return self._parser.count

    @property
    def stop_string(self) -> str | None:
        """The one that ended it."""
        return self._stops.matched

    def add(self, text: str, last: bool, may_stop: bool = True) -> ParsedOutput:
        """``may_stop`` is false for as long as the answer is too short for stop strings to count."""
        self._scan.text += text
        self._scan.ended, self._may_stop = last, may_stop
        next(self._reading, None)
        output, self._output = self._output, ParsedOutput()
        output.calls = self._parser.take()
        for part in output.calls:
            if part.name:
                part.id = self._markup.tool_format.id_of(part.name, self._markup.earlier_calls + part.number)
        return output

    def _read(self) -> Reading[None]:
        with contextlib.suppress(Finished):
            if self._markup.tool_format is HARMONY:
                harmony = HarmonyParser(self._scan, self._parser, self._thought, self._text)
                yield from harmony.messages(self._markup.tools, self._markup.continues, self._markup.constrained)
            else:
                yield from self._answer((yield from self._reasoning()))
        self._output.text += self._stops.flush()
        with contextlib.suppress(Finished):
            for name, arguments in () if self.calls else dict.fromkeys(self._reasoning_calls):
                self._parser.add(name, arguments)
        self.finished = True

    def _answer(self, closing: tuple[str, ...]) -> Reading[None]:
        scan, markers = self._scan, self._markers
        if markers and self._markup.tool_format.unmarked:
            start = scan.at
            yield from self._parser.objects(known_only=True)
            scan.at = scan.at if self.calls else start
        while marker := (yield from scan.until(markers + closing, self._text, SPACE if markers + closing else "")):
            start, before = scan.at, self.calls
            yield from scan.after_space(marker)
            if marker in markers:
                inside = scan.at
                yield from self._parser.marked(self._markup.tool_format)
                if self.calls == before:
                    scan.at = inside
                    self._text(scan.text[start:inside])
                    continue
            yield from scan.skip()

    def _reasoning(self) -> Reading[tuple[str, ...]]:
        """Returns what closes the answer, if anything has opened it."""
        scan, thinking = self._scan, self._markup.thinking
        if self._markup.thought_already:
            yield from scan.skip_blank_lines()
        if not thinking or not ((yield from scan.after_space(thinking.opening)) or self._markup.thinks_already):
            return ()
        yield from scan.skip("\n")
        while (
            marker := (yield from scan.until((thinking.closing, *self._markers), self._thought, "\n"))
        ) in self._markers:
            start = scan.at
            yield from scan.after_space(marker)
            inside = scan.at
            if not (yield from self._reasoning_call(thinking.closing)):
                scan.at = inside
                self._thought(scan.text[start:inside])
        yield from scan.after_space(thinking.closing)
        wrapped = yield from scan.after_space(*thinking.wrapper[:1]) if thinking.wrapper else scan.peek()
        yield from scan.skip_blank_lines()
        return thinking.wrapper[1:] if wrapped else ()

    def _reasoning_call(self, closing: str) -> Reading[bool]:
        """Keep what follows a marker in the reasoning, if that is whole calls to tools that were offered."""
        scan, start, tools = self._scan, self._scan.at, self._markup.tools
        parser = CallParser(scan, tools, several=True, constrained=self._markup.constrained)
        if not (yield from parser.marked(self._markup.tool_format)):
            return False
        calls, written = [(each.name or "", each.arguments) for each in parser.take()], scan.text[start : scan.at]
        broken_off = closing in written and not self._markup.constrained
        if broken_off or any(name not in tools or parsed(given) is None for name, given in calls):
            return False
        self._reasoning_calls += calls
        return True

    def _text(self, text: str) -> None:
        self._output.text += self._stops.add(text) if self._may_stop else text
        if self._stops.matched:
            raise Finished

    def _thought(self, text: str) -> None:
        self._output.reasoning += text
