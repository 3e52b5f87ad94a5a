"""Reading tool calls in each family's spelling, and giving their arguments as JSON as they arrive."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from polystage.cluster.tasks.generate.argument_types import ArgumentType, parsed
from polystage.cluster.tasks.generate.scanner import SPACE, Reading, Scanner, Sink

CALL_END = "</tool_call>"
FUNCTION_END = "</function>"


@dataclass
class CallPart:
    """Some of a call's arguments. Its first part has its name."""

    number: int
    arguments: str = ""
    name: str | None = None


class Finished(Exception):
    """The answer is to have nothing more."""


class _Tags(NamedTuple):
    """A spelling that puts each argument between tags."""

    key: str
    key_end: str
    value: str  # if there is no such tag, a value begins on the next line
    value_ends: tuple[str, ...]  # the last is the bare tag


_QWEN = _Tags("<parameter=", ">", "", ("\n</parameter>", "</parameter>"))
_GLM = _Tags("<arg_key>", "</arg_key>", "<arg_value>", ("</arg_value>",))


class CallParser:
    """A call is counted once it has a name. Unless there may be ``several``, the first one's end raises Finished."""

    def __init__(self, scan: Scanner, tools: dict[str, dict[str, Any]], several: bool) -> None:
        self.count = 0
        self._scan, self._tools, self._several = scan, tools, several
        self._parts: list[CallPart] = []

    def take(self) -> list[CallPart]:
        """What is new, with one part for each call."""
        parts, self._parts = self._parts, []
        return parts

    def add(self, name: str, arguments: str) -> None:
        """A whole call that was read elsewhere."""
        self._begin(name)
        self._end(arguments)

    def marked(self, marker: str) -> Reading[None]:
        """What follows one of a tool format's markers."""
        scan = self._scan
        yield from scan.skip()
        if (yield from scan.peek("{", "[")):
            yield from self.objects(known_only=False)
        elif (yield from scan.take("<function=")):
            yield from self._parameters()
        elif marker == "[TOOL_CALLS]":
            yield from self._bare_name()
        else:
            yield from self._keys_and_values()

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

    def _bare_name(self) -> Reading[None]:
        """Mistral's newer spelling."""
        scan = self._scan
        name, marker = yield from scan.past("[ARGS]", "[CALL_ID]", "{")
        if marker and self._is_name(name):
            self._begin(name.strip())
            scan.at -= marker == "{"
            if marker == "[CALL_ID]":
                yield from scan.past("[ARGS]")
            yield from scan.skip()
            yield from scan.value(self._arguments)
            self._end("")

    def _parameters(self) -> Reading[None]:
        """Qwen3.5's spelling."""
        name, marker = yield from self._scan.past(">")
        if marker and self._is_name(name):
            yield from self._tagged_call(_QWEN, name.strip())

    def _keys_and_values(self) -> Reading[None]:
        """GLM's spelling."""
        name, marker = yield from self._scan.past("\n", "<")
        if marker and name.strip() in self._tools:
            self._scan.at -= len(marker)
            yield from self._tagged_call(_GLM, name.strip())

    def _tagged_call(self, tags: _Tags, tool: str) -> Reading[None]:
        scan, keys = self._scan, list[str]()
        self._begin(tool)
        while (yield from scan.after_space(tags.key)):
            key, _ = yield from scan.past(tags.key_end)
            yield from scan.after_space(tags.value) if tags.value else scan.take("\n")
            keys.append(key.strip())
            yield from self._tagged(tags, tool, keys)
        yield from scan.after_space(FUNCTION_END)
        self._end("}" if keys else "{}")

    def _tagged(self, tags: _Tags, tool: str, keys: list[str]) -> Reading[None]:
        """The argument for the last of ``keys``. It has no quotes, so only its schema says whether it is a string."""
        self._arguments(f"{', ' if keys[1:] else '{'}{_written(keys[-1])}: ")
        kind = ArgumentType(self._tools.get(tool, {}), keys[-1])
        if kind.is_string:
            self._arguments('"')
            yield from self._tagged_value(tags, tool, keys, lambda part: self._arguments(_written(part)[1:-1]))
            self._arguments('"')
        else:
            parts: list[str] = []
            yield from self._tagged_value(tags, tool, keys, parts.append)
            self._arguments(kind.as_json("".join(parts)))

    def _tagged_value(self, tags: _Tags, tool: str, keys: list[str], sink: Sink) -> Reading[None]:
        """Up to its closing tag or, where the model has left that out, up to the next argument or the call's end."""
        scan = self._scan
        others = tuple(lead + tag for tag in (tags.key, FUNCTION_END, CALL_END) for lead in ("\n", ""))
        while (marker := (yield from scan.until(tags.value_ends + others, sink))) in others:
            start = scan.at
            over = yield from self._is_next_key(tags, tool, keys) if tags.key in marker else self._is_call_end(tags)
            scan.at = start
            if over:
                return
            sink(marker)
            scan.at += len(marker)
        scan.at += len(marker or "")

    def _is_next_key(self, tags: _Tags, tool: str, keys: list[str]) -> Reading[bool]:
        """A value may quote such a tag, so it must name an argument that is still to come."""
        yield from self._scan.after_space(tags.key)
        key, marker = yield from self._scan.past(tags.key_end, "\n")
        key, schema = key.strip(), self._tools.get(tool, {})
        return marker == tags.key_end and key not in keys and ArgumentType(schema, key).declared

    def _is_call_end(self, tags: _Tags) -> Reading[bool]:
        """A value may quote these tags too, but then its own closing tag comes before any other argument."""
        scan = self._scan
        yield from scan.after_space(FUNCTION_END)
        yield from scan.skip()
        if not (yield from scan.take(CALL_END)):
            return scan.at == len(scan.text)
        _, marker = yield from scan.past(tags.key, tags.value_ends[-1])
        return marker != tags.value_ends[-1]

    def _value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._scan.value(parts.append)
        return "".join(parts)

    def _is_name(self, name: str) -> bool:
        return name.strip() in self._tools or (len(name.split()) == 1 and len(name) <= 256)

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


def _written(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
