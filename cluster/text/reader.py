"""Telling apart a chat answer's reasoning, its text and its tool calls, as it arrives."""

import contextlib
import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from polystage.cluster.api.body import plain_json
from polystage.cluster.text.dialects import WORDS, Dialect, Thinking
from polystage.cluster.text.scanner import SPACE, Reading, Scanner

_END = "</tool_call>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as a template prints them


@dataclass
class CallPart:
    """Some of a call's arguments. Its first part has its name."""

    number: int
    arguments: str = ""
    name: str | None = None
    id: str = ""


@dataclass
class Said:
    text: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)

    def add_call(self, part: CallPart) -> None:
        if self.calls and self.calls[-1].number == part.number:
            self.calls[-1].arguments += part.arguments
        else:
            self.calls.append(part)


@dataclass(frozen=True)
class Markup:
    """What to look for in one request's answers."""

    dialect: Dialect
    tools: dict[str, dict[str, Any]]  # the schema of each one's arguments
    several: bool = True  # otherwise the answer ends with its first call
    thinking: Thinking | None = None
    thinks_already: bool = False  # the prompt has opened its reasoning

    @property
    def words(self) -> tuple[str, ...]:
        """They must reach the reader even if they are special tokens."""
        return (*(WORDS if self.tools else ()), *(self.thinking[:2] + self.thinking.wrapper if self.thinking else ()))


class _Enough(Exception):
    pass


class Reader:
    """What looks like a call, but goes wrong before it has a name, is given back as text."""

    def __init__(self, markup: Markup) -> None:
        self.calls = 0
        self.satisfied = False  # it has the one call that was allowed
        self._markup, self._scan, self._said = markup, Scanner(), Said()
        self._reading = self._read()

    def add(self, text: str, last: bool) -> Said:
        self._scan.text += text
        self._scan.ended = last
        try:
            next(self._reading, None)
        except _Enough:
            self.satisfied = True
        said, self._said = self._said, Said()
        return said

    def _read(self) -> Reading[None]:
        scan, markup = self._scan, self._markup
        closing = yield from self._reasoning()
        marks = markup.dialect.marks if markup.tools else ()
        if marks and markup.dialect.unmarked:
            start = scan.at
            yield from self._objects(known_only=True)
            scan.at = scan.at if self.calls else start
        while mark := (yield from scan.until(marks + closing, self._text, SPACE if marks + closing else "")):
            start, before = scan.at, self.calls
            yield from scan.after_space(mark)
            if mark in marks:
                inside = scan.at
                yield from self._marked(mark)
                if self.calls == before:
                    scan.at = inside
                    self._text(scan.text[start:inside])
                    continue
                yield from scan.after_space(_END)
            yield from scan.skip()

    def _reasoning(self) -> Reading[tuple[str, ...]]:
        """Returns what closes the answer, if anything has opened it."""
        scan, thinking = self._scan, self._markup.thinking
        if not thinking or not ((yield from scan.after_space(thinking.opening)) or self._markup.thinks_already):
            return ()
        yield from scan.skip("\n")
        yield from scan.until((thinking.closing,), self._thought, "\n")
        yield from scan.after_space(thinking.closing)
        wrapped = yield from scan.after_space(*thinking.wrapper[:1]) if thinking.wrapper else scan.peek()
        yield from scan.skip("\n")
        return thinking.wrapper[1:] if wrapped else ()

    def _marked(self, mark: str) -> Reading[None]:
        scan = self._scan
        yield from scan.skip()
        if (yield from scan.peek("{", "[")):
            yield from self._objects(known_only=False)
        elif (yield from scan.take("<function=")):
            yield from self._parameters()
        elif mark == "[TOOL_CALLS]":
            yield from self._bare_name()
        else:
            yield from self._keys_and_values()

    def _objects(self, known_only: bool) -> Reading[None]:
        """JSON: one call, a list of them, or several with semicolons between."""
        scan = self._scan
        listed = yield from scan.after_space("[")
        while True:
            start, before = scan.at, self.calls
            if (yield from scan.after_space("{")):
                yield from self._object(known_only)
            if self.calls == before:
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
            key = _parsed((yield from self._value())) if (yield from scan.peek('"')) else None
            if key is None or not (yield from scan.after_space(":")):
                break
            yield from scan.skip()
            if key in ("arguments", "parameters") and not given:
                if given := named and bool((yield from scan.peek("{"))):
                    yield from scan.value(self._arguments)
                else:
                    early = yield from self._value()
            elif isinstance(value := _parsed((yield from self._value())), str) and key == "name" and not named:
                if not value or (known_only and value not in self._markup.tools):
                    return
                named = self._begin(value)
            elif known_only and not named and key != "type":
                return
        if named:
            yield from scan.after_space("}")
            quoted = _parsed(early)
            self._end("" if given else quoted if isinstance(quoted, str) else "{}" if early in ("", "null") else early)

    def _bare_name(self) -> Reading[None]:
        """Mistral's newer spelling."""
        scan = self._scan
        name, mark = yield from scan.past("[ARGS]", "[CALL_ID]", "{")
        if mark and self._is_name(name):
            self._begin(name.strip())
            scan.at -= mark == "{"
            if mark == "[CALL_ID]":
                yield from scan.past("[ARGS]")
            yield from scan.skip()
            yield from scan.value(self._arguments)
            self._end("")

    def _parameters(self) -> Reading[None]:
        """Qwen3.5's spelling."""
        scan, lead = self._scan, "{"
        name, mark = yield from scan.past(">")
        if mark and self._is_name(name):
            self._begin(name := name.strip())
            while (yield from scan.after_space("<parameter=")):
                key, _ = yield from scan.past(">")
                yield from scan.take("\n")
                yield from self._tagged(name, lead, key.strip(), ("\n</parameter>", "</parameter>"))
                lead = ", "
            yield from scan.after_space("</function>")
            self._end("{}" if lead == "{" else "}")

    def _keys_and_values(self) -> Reading[None]:
        """GLM's spelling."""
        scan, lead = self._scan, "{"
        name, mark = yield from scan.past("\n", "<")
        if mark and name.strip() in self._markup.tools:
            scan.at -= len(mark)
            self._begin(name := name.strip())
            while (yield from scan.after_space("<arg_key>")):
                key, _ = yield from scan.past("</arg_key>")
                yield from scan.after_space("<arg_value>")
                yield from self._tagged(name, lead, key.strip(), ("</arg_value>",))
                lead = ", "
            self._end("{}" if lead == "{" else "}")

    def _tagged(self, tool: str, lead: str, key: str, ends: tuple[str, ...]) -> Reading[None]:
        """One argument that is written without quotes, so that only its schema says whether it is a string."""
        self._arguments(f"{lead}{_written(key)}: ")
        kinds = _types(self._markup.tools.get(tool, {}), key)
        if kinds == {"string"}:
            self._arguments('"')
            yield from self._scan.until(ends, lambda part: self._arguments(_written(part)[1:-1]))
            yield from self._scan.take(*ends)
            self._arguments('"')
            return
        text, _ = yield from self._scan.past(*ends)
        as_json = _PYTHON.get(text.strip(), text.strip())
        valid = as_json == "null" or (_parsed(as_json) is not None and kinds != {"string", "null"})
        self._arguments(as_json if valid else _written(text))

    def _value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._scan.value(parts.append)
        return "".join(parts)

    def _is_name(self, name: str) -> bool:
        return name.strip() in self._markup.tools or (len(name.split()) == 1 and len(name) <= 256)

    def _text(self, text: str) -> None:
        self._said.text += text

    def _thought(self, text: str) -> None:
        self._said.reasoning += text

    def _begin(self, name: str) -> bool:
        self._said.add_call(CallPart(self.calls, "", name, f"call_{secrets.token_hex(12)}"))
        self.calls += 1
        return True

    def _arguments(self, text: str) -> None:
        self._said.add_call(CallPart(self.calls - 1, text))

    def _end(self, rest: str) -> None:
        if rest:
            self._arguments(rest)
        if not self._markup.several:
            raise _Enough


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return plain_json(json.loads(text))
    return None


def _written(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _types(schema: dict[str, Any], key: str) -> set[str]:
    """Those that a tool's schema allows for one argument. Empty if it does not say."""
    properties = schema.get("properties")
    own = properties.get(key) if isinstance(properties, dict) else None
    if not isinstance(own, dict):
        return set()
    options = own.get("anyOf") or own.get("oneOf")
    found = [each.get("type") for each in (options if isinstance(options, list) else [own]) if isinstance(each, dict)]
    return {str(kind) for each in found for kind in (each if isinstance(each, list) else [each])}
