"""Reading tool calls in each family's spelling, and giving their arguments as JSON as they arrive."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from polystage.cluster.tasks.generate.argument_types import ArgumentType, parsed
from polystage.cluster.tasks.generate.scanner import SPACE, Reading, Scanner, Sink
from polystage.cluster.tasks.generate.tool_formats import Tags, ToolCallFormat, around_value

_NAME = re.compile(r"[\w.:/-]{0,288}")  # with room for what Kimi puts around the longest
_SLOT = re.compile(r"(functions\.)?NAME(:INDEX)?")
_PIECE = re.compile(r"<[^<>\s]*>?|[^<>\s]+>?|>")


@dataclass
class CallPart:
    """Some of a call's arguments. Its first part has its name, and its id if the model has ids of its own."""

    number: int
    arguments: str = ""
    name: str | None = None
    id: str = ""


class Finished(Exception):
    """The answer is to have nothing more."""


class _Tagged(NamedTuple):
    """A call whose arguments are being read from between tags."""

    schema: dict[str, Any]
    keys: list[str]  # so far
    key: str  # the tag before one
    key_end: str
    value_ends: tuple[str, ...]  # the last is the bare tag
    call_ends: tuple[str, ...]


class CallParser:
    """A call is counted once it has a name. Unless there may be ``several``, the first one's end raises Finished.

    If a grammar has ``constrained`` the calls, no tag is missing, so a value ends only at its own.
    """

    def __init__(self, scan: Scanner, tools: dict[str, dict[str, Any]], several: bool, constrained: bool) -> None:
        self.count = 0
        self._scan, self._tools, self._several, self._constrained = scan, tools, several, constrained
        self._parts: list[CallPart] = []

    def take(self) -> list[CallPart]:
        """What is new, with one part for each call."""
        parts, self._parts = self._parts, []
        return parts

    def add(self, name: str, arguments: str) -> None:
        """A whole call that was read elsewhere."""
        self._begin(name)
        self._end(arguments)

    def marked(self, tool_format: ToolCallFormat) -> Reading[bool]:
        """What follows one of its markers. Returns whether that had an end, and was not just broken off."""
        scan, start, before = self._scan, self._scan.at, self.count
        for each in tool_format.kin:
            closed = yield from self._json_calls() if each.is_json else self._spelled_calls(each)
            if self.count > before:
                return closed
            scan.at = start
        return False

    def named(self, name: str) -> Reading[bool]:
        """A call whose name has been read, and whose JSON is next. Returns whether there was any."""
        self._begin(name)
        yield from self._scan.skip()
        if given := bool((yield from self._scan.peek("{"))):
            yield from self._scan.value(self._arguments)
        self._end("" if given else "{}")
        return given

    def _json_calls(self) -> Reading[bool]:
        scan, start = self._scan, self._scan.at
        yield from self.objects(known_only=False)
        whole = scan.text[start : scan.at].rstrip().endswith(("}", "]"))
        return bool((yield from scan.after_space("</tool_call>"))) or whole

    def objects(self, known_only: bool) -> Reading[None]:
        """JSON: one call, a list of them, or several with semicolons between."""
        scan = self._scan
        listed = yield from scan.after_space("[")
        while True:
            start, before = scan.at, self.count
            if (yield from scan.after_space("{")):
                yield from self._object(known_only)
            if self.count == before:
                scan.at = start
                return
            if not (yield from scan.after_space("," if listed else ";")):
                break
        if listed:
            yield from scan.after_space("]")
        yield from scan.skip()

    def _object(self, known_only: bool) -> Reading[None]:
        scan, named, given, early = self._scan, False, False, ""
        while True:
            yield from scan.skip(SPACE + ",")
            key = parsed((yield from self._value())) if (yield from scan.peek('"')) else None
            if key is None or not (yield from scan.after_space(":")):
                break
            yield from scan.skip()
            if key in ("arguments", "parameters") and not given:
                if given := named and bool((yield from scan.peek("{"))):
                    yield from scan.value(self._arguments)
                else:
                    early = yield from self._value()
            elif isinstance(value := parsed((yield from self._value())), str) and key == "name" and not named:
                if not value or (known_only and value not in self._tools):
                    return
                named = self._begin(value)
            elif known_only and not named and key != "type":
                return
        if named:
            yield from scan.after_space("}")
            quoted = parsed(early)
            self._end("" if given else quoted if isinstance(quoted, str) else "{}" if early in ("", "null") else early)

    def _spelled_calls(self, tool_format: ToolCallFormat) -> Reading[bool]:
        """One call, or a section of them."""
        scan, marker, closed = self._scan, tool_format.markers[0], False
        while True:
            start = scan.at
            for spelling in (tool_format.call, *tool_format.variants):
                head, tail = spelling.removeprefix(marker).split("ARGUMENTS")
                if name := (yield from self._header(head, tool_format.tags)):
                    break
                scan.at = start
            else:
                break
            if tool_format.tags and not (yield from self._is_next("{")):
                yield from self._tagged_call(tool_format.tags, name, _pieces(tail))
                closed = False
            else:
                closed = yield from self.named(name)
            for piece in _pieces(tail):
                closed |= bool((yield from scan.after_space(piece)))
            if not tool_format.opening:
                break
        yield from self._expect(tool_format.closing)
        return closed

    def _header(self, spelling: str, tags: Tags | None) -> Reading[str]:
        """The name in what stands before a call's arguments, or nothing if this is not that."""
        scan = self._scan
        before, space, index, after = _SLOT.split(spelling)
        if not (yield from self._expect(before)):
            return ""
        yield from scan.skip()
        name = (yield from scan.run(_NAME)).removeprefix(space or "")
        name = re.sub(r":\d+$", "", name) if index else name
        if not after.strip():  # with no tag to say that it is a name, it must be a known one
            yield from scan.skip(" ")
            return name if name in self._tools and (yield from scan.peek("\n", "<", "{")) else ""
        if not tags and (yield from self._is_next("{")):
            return name
        first, *rest = re.split(r"\bID\b", after)
        found = yield from self._expect(first)
        if found and rest:
            yield from scan.run(_NAME)
            found = yield from self._expect(rest[0])
        return name if found else ""

    def _tagged_call(self, tags: Tags, tool: str, call_ends: tuple[str, ...]) -> Reading[None]:
        before, middle, after = around_value(tags.string)
        value_ends = tuple(dict.fromkeys((after.rstrip(), after.strip())))
        call = _Tagged(self._tools.get(tool, {}), [], before, _pieces(middle)[0], value_ends, call_ends)
        self._begin(tool)
        while (yield from self._expect(before)):
            key, marker = yield from self._scan.past(call.key_end)
            self._scan.at -= len(marker or "")
            call.keys.append(key.strip())
            yield from self._argument(call, (yield from self._after_key(tags, call)))
        self._end("}" if call.keys else "{}")

    def _after_key(self, tags: Tags, call: _Tagged) -> Reading[bool | None]:
        """Up to the value. Returns whether the tags say that it is a string, if they say."""
        scan, middle = self._scan, around_value(tags.string)[1]
        if tags.other:
            for spelling in (tags.string, tags.other):
                if (yield from self._expect(around_value(spelling)[1])):
                    return spelling == tags.string
        if not (yield from self._expect(middle)):
            yield from scan.take(call.key_end)
            yield from scan.take(">") if tags.other else scan.peek()
        yield from scan.take("\n") if middle.endswith("\n") else scan.peek()
        return None

    def _argument(self, call: _Tagged, is_string: bool | None) -> Reading[None]:
        """The value for the last of its keys. With no quotes and no word from the tags, its schema says what it is."""
        self._arguments(f"{', ' if call.keys[1:] else '{'}{_written(call.keys[-1])}: ")
        kind = ArgumentType(call.schema, call.keys[-1])
        if kind.is_string if is_string is None else is_string:
            self._arguments('"')
            yield from self._tagged_value(call, lambda part: self._arguments(_written(part)[1:-1]))
            self._arguments('"')
            return
        parts: list[str] = []
        if self._constrained and (is_string is False or not kind.may_be_string) and (yield from self._scan.peek(*"[{")):
            yield from self._scan.value(parts.append)  # whose strings may quote the closing tag
        yield from self._tagged_value(call, parts.append)
        self._arguments(kind.as_json("".join(parts)))

    def _tagged_value(self, call: _Tagged, sink: Sink) -> Reading[None]:
        """Up to its closing tag or, where the model has left that out, up to the next argument or the call's end."""
        scan, tags = self._scan, () if self._constrained else (call.key, *call.call_ends)
        others = tuple(lead + tag for tag in tags for lead in ("\n", ""))
        while (marker := (yield from scan.until(call.value_ends + others, sink))) in others:
            start = scan.at
            over = yield from self._is_next_key(call) if call.key in marker else self._is_call_end(call)
            scan.at = start
            if over:
                return
            sink(marker)
            scan.at += len(marker)
        scan.at += len(marker or "")

    def _is_next_key(self, call: _Tagged) -> Reading[bool]:
        """A value may quote such a tag, so it must name an argument that is still to come."""
        yield from self._scan.after_space(call.key)
        key, marker = yield from self._scan.past(call.key_end, "\n")
        key = key.strip()
        return marker == call.key_end and key not in call.keys and ArgumentType(call.schema, key).declared

    def _is_call_end(self, call: _Tagged) -> Reading[bool]:
        """A value may quote these tags too, but then its own closing tag comes before any other argument."""
        scan = self._scan
        yield from scan.after_space(*call.call_ends[:-1]) if call.call_ends[1:] else scan.peek()
        yield from scan.skip()
        if not (yield from scan.take(call.call_ends[-1])):
            return scan.at == len(scan.text)
        _, marker = yield from scan.past(call.key, call.value_ends[-1])
        return marker != call.value_ends[-1]

    def _expect(self, spelling: str) -> Reading[bool]:
        """Take it, with any white space before and between its pieces, or else nothing."""
        start = self._scan.at
        for piece in _pieces(spelling):
            if not (yield from self._scan.after_space(piece)):
                self._scan.at = start
                return False
        return True

    def _is_next(self, text: str) -> Reading[bool]:
        start = self._scan.at
        found = yield from self._scan.after_space(text)
        self._scan.at = start
        return bool(found)

    def _value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._scan.value(parts.append)
        return "".join(parts)

    def _begin(self, name: str) -> bool:
        self._parts.append(CallPart(self.count, "", name))
        self.count += 1
        return True

    def _arguments(self, text: str) -> None:
        if not self._parts:
            self._parts.append(CallPart(self.count - 1))
        self._parts[-1].arguments += text

    def _end(self, rest: str) -> None:
        if rest:
            self._arguments(rest)
        if not self._several:
            raise Finished


@functools.cache
def _pieces(spelling: str) -> tuple[str, ...]:
    return tuple(_PIECE.findall(spelling))


def _written(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
