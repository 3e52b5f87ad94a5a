"""Typing an argument that is written without quotes, by what its tool's schema allows."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from polystage.cluster.core.schema import plain_json

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as a template prints them
_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ANY = ...


class _Kind(NamedTuple):
    type: str
    value: Any = _ANY  # unless an enum or a const allows only this one


_Kinds = set[_Kind] | None  # None where a schema does not say


class ArgumentType:
    def __init__(self, parameters: dict[str, Any], key: str) -> None:
        def of_value(schema: Any) -> _Kinds:
            return _resolved(parameters, schema, _stated)

        def of_property(schema: dict[str, Any]) -> _Kinds:
            if key in (properties := _mapping(schema.get("properties"))):
                self.declared = True
                return of_value(properties[key])
            # A user's pattern could take minutes to match, so any of them is taken to apply.
            others = [*_mapping(schema.get("patternProperties")).values(), schema.get("additionalProperties")]
            return of_value({"anyOf": others})

        self.declared, self._kinds = False, set[_Kind]()
        with contextlib.suppress(RecursionError):
            self._kinds = _resolved(parameters, parameters, of_property) or set()

    @property
    def is_string(self) -> bool:
        """Whatever is written."""
        return {each.type for each in self._kinds} == {"string"}

    @property
    def may_be_string(self) -> bool:
        return not self._kinds or any(each.type == "string" for each in self._kinds)

    def as_json(self, text: str) -> str:
        spelled = _PYTHON.get(text.strip(), text.strip())
        value, quoted = parsed(spelled), json.dumps(text, ensure_ascii=False)
        if (value is None and spelled != "null") or _kind(text) in self._kinds:
            return quoted
        fits = not isinstance(value, str) and _allows(self._kinds, _kind(value))
        return quoted if not fits and any(each.type == "string" for each in self._kinds) else spelled


def type_of(value: Any) -> str:
    """As a schema names it."""
    return "integer" if isinstance(value, float) and value.is_integer() else _NAMES.get(type(value), "object")


def parsed(text: str) -> Any:
    """None if it is not JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return plain_json(json.loads(text))
    return None


def _resolved(root: dict[str, Any], start: Any, own: Callable[[dict[str, Any]], _Kinds]) -> _Kinds:
    """What ``own`` finds in a schema, together with those that it refers to or is made of."""
    known: dict[int, _Kinds] = {}

    def context(schema: Any) -> _Kinds:
        if not isinstance(schema, dict):
            return None
        if id(schema) not in known:
            known[id(schema)] = None  # a cycle adds nothing
            found = [own(schema), *map(context, [referred(root, schema.get("$ref")), *_list(schema.get("allOf"))])]
            for keyword in ("anyOf", "oneOf"):
                options = [each for each in map(context, _list(schema.get(keyword))) if each is not None]
                found.append(set().union(*options) if options else None)
            known[id(schema)] = functools.reduce(_both, found)
        return known[id(schema)]

    return context(start)


def _stated(schema: dict[str, Any]) -> _Kinds:
    given, listed = schema.get("type"), [schema["const"]] if "const" in schema else _list(schema.get("enum"))
    names = [each for each in _list(given) or [given] if isinstance(each, str)]
    names += ["integer"] * ("number" in names)
    return _both(set(map(_Kind, names)) or None, set(map(_kind, listed)) or None)


def referred(root: dict[str, Any], reference: Any) -> Any:
    """What a ``$ref`` leads to, if that is within ``root``."""
    if not isinstance(reference, str):
        return None
    if reference != "#" and not reference.startswith("#/"):
        defined = [root, *_mapping(root.get("$defs", root.get("definitions"))).values()]
        named = (each for each in map(_mapping, defined) if reference in (each.get("$id"), f"#{each.get('$anchor')}"))
        return next(named, None)
    found: Any = root
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found
    return None


def _both(first: _Kinds, second: _Kinds) -> _Kinds:
    if first is None or second is None:
        return second if first is None else first
    return {each for each in first | second if _allows(first, each) and _allows(second, each)}


def _allows(kinds: set[_Kind], kind: _Kind) -> bool:
    return kind in kinds or _Kind(kind.type) in kinds


def _kind(value: Any) -> _Kind:
    name = type_of(value)
    return _Kind(name) if isinstance(value, list | dict) else _Kind(name, value)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
