"""An argument written without quotes comes back as the value that its schema allows."""

import json

import jsonschema
import pytest

from polystage.cluster.tasks.generate.argument_types import ArgumentType

DEFS = {"level": {"enum": ["1", "2", "3"]}, "a/b c": {"type": "string"}, "named": {"$anchor": "n", "type": "string"}}
DEFS |= {"tree": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}}]}}
LEVEL, NULL = {"$ref": "#/$defs/level"}, {"type": "null"}


@pytest.mark.parametrize(
    ("own", "values"),
    [
        (LEVEL, ["1"]),
        ({"allOf": [LEVEL], "description": "As pydantic 1 writes it."}, ["2"]),
        ({"anyOf": [LEVEL, NULL]}, ["3", None]),
        ({"oneOf": [{"anyOf": [{"const": "true"}]}, {"const": False}]}, ["true", False]),
        ({"enum": ["1", 2, "None", 2.5]}, ["1", 2, "None", 2.5]),
        ({"$ref": "#/$defs/a~1b%20c"}, ["null", "[1]", '"a"']),
        ({"$ref": "#n"}, ["1"]),
        ({"$ref": "#/$defs/tree/anyOf/0"}, ["[]"]),
        ({"$ref": "#/$defs/tree"}, ["1", ["1", []], "{}"]),
        ({"type": ["string", "integer"]}, [1, "1.5", "True", "null", '"a"', "01"]),
        ({"type": ["string", "number"]}, [1, 1.5, "NaN", "1e999"]),
        ({"type": ["string", "integer"], "allOf": [{"type": ["string", "null"]}]}, ["1", "None"]),
        ({}, [1, True, None, {"a": 1}, "a b"]),
    ],
)
def test_values_are_read_back_as_a_template_prints_them(own, values):
    arguments = {"properties": {"x": own}}
    roots = [arguments, {"$ref": "#/definitions/all", "definitions": {"all": arguments}}, {"allOf": [{}, arguments]}]
    roots += [{"anyOf": [{"required": ["y"]}, arguments]}, {"additionalProperties": own}]
    for root in (each | {"$defs": DEFS} for each in [*roots, {"patternProperties": {"^x": own}}]):
        kind = ArgumentType(root, "x")
        for value in values:
            jsonschema.validate({"x": value}, root)
            got = json.loads(kind.as_json(json.dumps(value) if isinstance(value, list | dict) else str(value)))
            assert (got, type(got)) == (value, type(value)), root
            assert isinstance(value, str) or not kind.is_string


def test_cycles_and_shared_definitions_are_visited_once():
    doubling = {f"a{n}": {"anyOf": [{"$ref": f"#/$defs/a{n + 1}"}, {"$ref": f"#/$defs/a{n + 1}"}]} for n in range(60)}
    doubling["a60"] = {"anyOf": [{"$ref": "#/$defs/a0"}, {"type": "string"}]}
    assert ArgumentType({"$ref": "#", "$defs": doubling, "properties": {"x": {"$ref": "#/$defs/a0"}}}, "x").is_string


@pytest.mark.parametrize(
    "own",
    [{"$ref": each} for each in ("#/none", "#/properties/x/$ref/a", "other.json", 1, "#/$defs/a0")]
    + [{"type": [{}], "enum": 1, "anyOf": {}, "allOf": [1]}, True, "string"],
)
def test_a_schema_that_says_nothing_leaves_json_as_json(own):
    chain = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(5000)}
    kind = ArgumentType({"properties": {"x": own}, "$defs": chain}, "x")
    assert (kind.as_json("1"), kind.as_json("a")) == ("1", '"a"')
