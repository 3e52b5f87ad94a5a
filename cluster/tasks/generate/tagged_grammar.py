"""The grammar of a tool's arguments where each stands between tags.

llguidance enforces a schema on JSON alone. So it is given each number, array and object, and the keys and the strings,
which have no quotes, are written out here. All that the grammar allows is read back as arguments that fit the schema.
"""

import itertools
import json
import re
from typing import Any

from polystage.cluster.tasks.generate.argument_types import referred, type_of
from polystage.cluster.tasks.generate.json_schemas import Schema
from polystage.cluster.tasks.generate.lark_rules import LarkRules, quoted
from polystage.cluster.tasks.generate.string_patterns import FORMATS, searched
from polystage.cluster.tasks.generate.tool_formats import Tags, around_value

_Branch = list[Schema]  # all of them hold, and none refers to others or is made of them

_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_OF_THE_ROOT = ("$schema", "$id", "id", "x-guidance")
_TYPES = {"null", "boolean", "string", "integer", "number", "array", "object"}
_JSON_STARTS = {"integer": r"-?[0-9]", "number": r"-?[0-9]", "array": r"\[", "object": r"\{"}
_NUMBERS = {"integer": "/-?(0|[1-9][0-9]*)/", "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const"}
_NOT_ACROSS_TAGS = {"patternProperties", "minProperties", "maxProperties", "enum", "const"}
_KEY = r'/[^\s<>"]([^\n<>"]*[^\s<>"])?/'


class Unenforceable(Exception):
    """The schema asks for what this spelling cannot be held to."""


def tagged_arguments(schema: Schema, strict: bool, tags: Tags, tokens: dict[str, int]) -> str:
    """In Lark, for a ``schema`` that llguidance compiles. Unless it is ``strict``, a limit may go unenforced."""
    rules = _Arguments(schema, strict, tags, tokens)
    shapes = [each for each in rules.branches([schema]) if "object" in _types(each)]
    return rules.grammar(" | ".join(f"({rules.arguments(each)})" for each in shapes))


class _Arguments(LarkRules):
    def __init__(self, root: Schema, strict: bool, tags: Tags, tokens: dict[str, int]) -> None:
        super().__init__(tokens)
        self._root, self._strict, self._tags = root, strict, tags
        self._typed: dict[str, set[str]] = {}  # of each key's value

    def branches(self, schemas: list[Any]) -> list[_Branch]:
        """The ways in which a value can fit all of them."""
        factors: list[list[_Branch]] = []
        for schema in schemas:
            if not isinstance(schema, dict):
                factors.append([] if schema is False else [[]])
                continue
            factors.append([[{key: value for key, value in schema.items() if key not in _COMBINING}]])
            factors.append(self.branches([referred(self._root, schema.get("$ref")), *schema.get("allOf", ())]))
            for options in (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema):
                factors.append([branch for option in options for branch in self.branches([option])])
        return [list(itertools.chain(*chosen)) for chosen in itertools.product(*factors)]

    def arguments(self, shape: _Branch) -> str:
        """In the schema's order, and then any others that it allows."""
        if any(_NOT_ACROSS_TAGS & each.keys() for each in shape):
            self._give_up()
        required = [key for each in shape for key in each.get("required", ())]
        keys = list(dict.fromkeys([*(key for each in shape for key in each.get("properties", ())), *required]))
        ways = []
        for key in keys:
            branches = self._value_of(shape, key)
            types = set().union(*map(_types, branches))
            if self._typed.setdefault(key, types) != types and not self._tags.other:
                self._give_up()  # its type depends on other arguments, and the parser looks at one at a time
            if key != key.strip() or not key or re.search(r'[\n<>"]', key):
                self._give_up(always=key in required)
            elif argument := self._argument(quoted(key), branches):
                ways.append(argument + "?" * (key not in required))
        other_key = self.terminal(f"{_KEY} & ~({' | '.join(map(quoted, keys))})" if keys else _KEY)
        if argument := self._argument(other_key, self._value_of(shape, None)):
            ways.append(f"{argument}*")
        none = f" | {quoted(self._tags.none)}" if self._tags.none and not required else ""
        return (" ".join(ways) or '""') + none

    def _value_of(self, shape: _Branch, key: str | None) -> list[_Branch]:
        others = (True if "patternProperties" in each else each.get("additionalProperties") for each in shape)
        return self.branches([each.get("properties", {}).get(key, o) for each, o in zip(shape, others, strict=True)])

    def _argument(self, key: str, branches: list[_Branch]) -> str:
        """Empty if no value fits."""
        tags = self._tags
        before, middle, after = around_value(tags.string)
        strings = [self._string(each) for each in branches if "string" in _types(each)]
        words = list(dict.fromkeys(word for each in branches for word in self._words(each)))
        in_json = [(each, types) for each in branches if (types := _types(each) & _JSON_STARTS.keys())]
        if strings and not tags.other:  # the lexer must be able to tell them apart from the first character on
            plain = [each for each, _ in in_json if not any(_OF_NUMBERS & schema.keys() for schema in each)]
            words += [_NUMBERS[name] for each in plain for name in sorted(_types(each) & _NUMBERS.keys())]
            in_json = [(each, types - _NUMBERS.keys() if each in plain else types) for each, types in in_json]
            if starts := "|".join(sorted({_JSON_STARTS[name] for _, types in in_json for name in types})):
                if any(_may_need_start(each, starts) for each in branches if "string" in _types(each)):
                    self._give_up(always=True)
                strings = [f"{each} & ~(/\\s*({starts})/ TEXT)" for each in strings]
            strings, words = strings + words, []
            if not all(map(any, branches)):  # one has no keyword, and any text is read as some value
                strings, in_json = ["TEXT"], []
        ways = [f"{self.literal(middle)} {self._text(strings, after)}"] if strings else []
        if others := words + [self._json(each, types) for each, types in in_json if types]:
            middle = around_value(tags.other or tags.string)[1]
            ways.append(f"{self.literal(middle)} ({' | '.join(others)}) {self.literal(after)}")
        return self.rule(f"{self.literal(before)} {key} ({' | '.join(ways)})") if ways else ""

    def _text(self, options: list[str], after: str) -> str:
        space, tag, rest = after.partition(after.strip())
        if "TEXT" in options:
            return f"{self.through(tag)} {self.literal(rest)}"
        text = self.terminal(self.without(f"({' | '.join(options)})", tag))
        return f"{self.through(tag, self.terminal(f'{text} {quoted(space)}') if space else text)} {self.literal(rest)}"

    def _string(self, branch: _Branch) -> str:
        """For a terminal."""
        limits = []
        if (listed := _listed(branch)) is not None:
            limits.append(f"({' | '.join(quoted(each) for each in listed if isinstance(each, str))})")
        for schema in branch:
            if "minLength" in schema or "maxLength" in schema:
                limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
            for keyword, found in (("pattern", searched), ("format", FORMATS.get)):
                if keyword in schema and (regex := found(schema[keyword])):
                    limits.append(f"/{regex}/")
                elif keyword in schema:
                    self._give_up()
        return " & ".join(limits) or "TEXT"

    def _words(self, branch: _Branch) -> list[str]:
        """How null and the booleans are spelled, if it allows them."""
        listed, types = _listed(branch), _types(branch)
        values = [each for each in (None, True, False) if type_of(each) in types]
        values = [each for each in values if listed is None or any(each is other for other in listed)]
        return [quoted(word) for each in values for word in (json.dumps(each), repr(each))[: 1 + self._tags.python]]

    def _json(self, branch: _Branch, types: set[str]) -> str:
        schema = {"allOf": [*branch, {"type": sorted(types)}]}
        if '"$ref"' in json.dumps(schema):
            root = {key: value for key, value in self._root.items() if key not in _OF_THE_ROOT}
            schema = _moved(schema | {"$defs": {"root": root}})
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': self._root['x-guidance']})}")

    def _give_up(self, always: bool = False) -> None:
        """``always`` is for where going on would forbid a call that the tool needs."""
        if self._strict or always:
            raise Unenforceable


def _listed(branch: _Branch) -> list[Any] | None:
    """The only values that it allows, if it lists them."""
    lists = [each["enum"] for each in branch if "enum" in each] + [[e["const"]] for e in branch if "const" in e]
    return [value for value in lists[0] if all(value in each for each in lists[1:])] if lists else None


def _may_need_start(branch: _Branch, starts: str) -> bool:
    """Whether a string may have to begin as the regex ``starts`` does, as a date does with a digit."""
    if (listed := _listed(branch)) is not None:
        return any(isinstance(each, str) and re.match(rf"\s*({starts})", each) for each in listed)
    return any("pattern" in each or each.get("format") in FORMATS for each in branch)


def _types(branch: _Branch) -> set[str]:
    types = set(_TYPES)
    for given in (each["type"] for each in branch if "type" in each):
        names = {given} if isinstance(given, str) else set(given)
        types &= names | ({"integer"} if "number" in names else set())
    listed = _listed(branch)
    return types if listed is None else types & set(map(type_of, listed))


def _moved(value: Any) -> Any:
    """With its references leading to where the root now is."""
    if isinstance(value, list):
        return list(map(_moved, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(each) for key, each in value.items()}
    if isinstance(reference := value.get("$ref"), str):
        moved["$ref"] = re.sub("^#(?=/|$)", "#/$defs/root", reference)
    return moved
