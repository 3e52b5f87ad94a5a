"""Fitting a JSON schema to llguidance: patterns in its syntax, and as many keywords as it can enforce."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]
_Path = tuple[str | int, ...]

# With free white space, a model can fill its whole answer with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_NOTES = {"title", "description", "default", "examples", "$comment"}
_LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern", "format"}
_LIMITS |= {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_FIRST = {"$schema": 0, "$id": 0, "id": 0, "$anchor": 0, "$ref": 1}  # as others are kept or not, these are relied on

_ESCAPE = r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPux]\{[^}]*\}|\\c[A-Za-z]|\\0(?!\d)|\\."
_REPEAT = r"\{ *(?:\d+ *(?:, *\d* *)?|, *\d+ *)\}"  # with the spaces and the {,n} that other dialects allow
_PIECE = re.compile(rf"\[(?:\[:\w+:\]|\\.|[^\]\\])*\]|{_ESCAPE}|{_REPEAT}|[{{}}]", re.DOTALL)
_IN_CLASS = re.compile(rf"\[:\w+:\]|{_ESCAPE}|[\[&~]", re.DOTALL)
_RESPELLED = {r"\0": r"\x00", r"\<": "<", r"\>": ">", "{": r"\{", "}": r"\}", "[^]": r"[\s\S]", "[]": r"[^\s\S]"}
_RESPELLED_IN_CLASS = _RESPELLED | {r"\b": r"\x08", "[": r"\[", "&": r"\&", "~": r"\~"}


def for_llguidance(schema: Schema, strict: bool) -> Schema:
    """Unless it is ``strict``, llguidance passes over the keywords that it does not know."""
    options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return _rebuilt(schema, lambda *_: True) | {"x-guidance": options}


def complaint(schema: Schema) -> str:
    """Why llguidance cannot compile it, if it cannot."""
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def relaxed(schema: Schema, of_tool: bool) -> Schema:
    """For llguidance, without the keywords that it knows but refuses. It allows all that ``schema`` does.

    A tool may lose any keyword. A format loses only limits and patterns, so that a mistake in it is still reported.
    """
    options = for_llguidance({"type": "object"} if of_tool else {}, strict=False)
    ranks: dict[_Path, int] = {}

    def note(path: _Path, alone: Schema | None) -> bool:
        if alone is None:
            ranks[path] = _FIRST.get(str(path[-1]), 2)
        elif _compiles(json.dumps(alone)):
            ranks[path] = 3
        return True

    def keeping(kept: set[_Path]) -> Schema:
        return options | _rebuilt(schema, lambda path, _: path in kept)

    def extended(kept: set[_Path], more: list[_Path]) -> set[_Path]:
        """Keywords may fail only together, so halves are tried until those that do are found."""
        if not complaint(keeping(kept | set(more))):
            return kept | set(more)
        half = len(more) // 2
        return extended(extended(kept, more[:half]), more[half:]) if half else kept

    _rebuilt(schema, note)
    needed = {path for path, rank in ranks.items() if rank < 3 and not of_tool}
    if complaint(least := keeping(needed)):
        return least
    return keeping(extended(needed, sorted((path for path in ranks if path not in needed), key=ranks.__getitem__)))


@functools.lru_cache(4096)
def _compiles(schema: str) -> bool:
    return not complaint(json.loads(schema) | {"x-guidance": {"lenient": True}})


def _rebuilt(schema: Schema, keeps: Callable[[_Path, Schema | None], bool], path: _Path = ()) -> Schema:
    """With its patterns respelled, and with those keywords that ``keeps``. It is also given each limit by itself."""

    def inner(value: Any, *steps: str | int) -> Any:
        if isinstance(value, dict):
            return _rebuilt(value, keeps, (*path, *steps))
        return value if keeps((*path, *steps), None) else True

    made: Schema = {}
    opened = False
    for keyword, value in schema.items():
        if keyword == "x-guidance" or (keyword in _NOTES and not isinstance(value, dict)):
            continue
        if keyword == "patternProperties" and isinstance(value, dict):
            given = {_respelled(key): inner(each, keyword, key) for key, each in value.items()}
            kept = [key for key in given if keeps((*path, keyword, key, "key"), {keyword: {key: {}}})]
            made[keyword], opened = {key: given[key] for key in kept}, len(kept) < len(given)
        elif keyword in _BY_NAME and isinstance(value, dict):
            made[keyword] = {key: inner(each, keyword, key) for key, each in value.items()}
        elif keyword in _LISTS and isinstance(value, list):
            made[keyword] = [inner(each, keyword, at) for at, each in enumerate(value)]
        elif isinstance(value, dict) and keyword not in ("const", "required", "type"):
            made[keyword] = inner(value, keyword)  # a reference may lead anywhere
        else:
            value = _respelled(value) if keyword == "pattern" and isinstance(value, str) else value
            alone = {"type": "integer"} if schema.get("type") == "integer" else {}
            if keeps((*path, keyword), alone | {keyword: value} if keyword in _LIMITS else None):
                made[keyword] = value
    if opened:  # or it would apply to the keys of the patterns that were left out
        made.pop("additionalProperties", None)
    return made


def _respelled(pattern: str) -> str:
    """Schemas have JavaScript's regular expressions, and llguidance has Rust's."""

    def spell(piece: str, table: dict[str, str]) -> str:
        if re.fullmatch(r"\\c[A-Za-z]", piece):
            return rf"\x{ord(piece[2]) % 32:02x}"
        if re.fullmatch(r"(\\u[0-9a-fA-F]{4}){2}", piece):
            return str(json.loads(f'"{piece}"'))
        return table.get(piece, piece)

    def outside(match: re.Match[str]) -> str:
        if re.fullmatch(_REPEAT, match[0]):
            return match[0].replace(" ", "").replace("{,", "{0,")
        if match[0][0] != "[" or match[0] in _RESPELLED:
            return spell(match[0], _RESPELLED)
        return "[" + _IN_CLASS.sub(lambda each: spell(each[0], _RESPELLED_IN_CLASS), match[0][1:])

    return _PIECE.sub(outside, pattern)
