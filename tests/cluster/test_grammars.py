"""Formats and forced calls on a random model, which would never keep to one by itself."""

import dataclasses
import json
import re

import jsonschema
import pytest

from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate import tool_formats
from polystage.cluster.tasks.generate.grammar_compiler import _compile
from polystage.cluster.tasks.generate.grammars import build_grammar
from polystage.cluster.tasks.generate.output_parser import Markup, OutputParser
from polystage.engine.grammar_matcher import GrammarMatcher
from polystage.engine.request import Request, SamplingParams
from polystage.models.checkpoint.source import Source
from polystage.models.text import Text
from tests.support.calls import allows, grammar_for
from tests.support.engines import answers, drain, load_once, make_engine, prompt
from tests.support.tiny import write_tokenizer

SIZE = {"$defs": {"size": {"enum": ["S", "大"]}}, "type": "object", "additionalProperties": False}
SIZE |= {"properties": {"size": {"$ref": "#/$defs/size"}, "n": {"type": "integer", "minimum": 7, "maximum": 120}}}
SIZE |= {"required": ["size", "n"]}
TOOLS = [{"function": {"name": "order", "parameters": SIZE, "strict": True}}, {"function": {"name": "now"}}]
THINKING = tool_formats.Thinking("<think>", "</think>")


@pytest.fixture(scope="module", params=["marks are text", "marks are tokens"])
def text(request, tmp_path_factory):
    write_tokenizer(
        folder := tmp_path_factory.mktemp("tokens"), ["<tool_call>", "</think>"] * ("tokens" in request.param)
    )
    return Text(Source.open(str(folder)))


def requests_for(text, grammar, count=4):
    sampled = (SamplingParams(temperature=3.0, seed=seed) for seed in range(count))
    return [Request(str(s.seed), prompt(20, s.seed), 105, s, text.end_tokens, grammar=grammar) for s in sampled]


@pytest.mark.parametrize(
    ("fields", "check"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SIZE}}},
            lambda answer: jsonschema.validate(json.loads(answer), SIZE) is None,
        ),
        ({"structured_outputs": {"regex": r"\d{3}/[é-ü]{2}"}}, re.compile(r"[0-9]{3}/[é-ü]{2}").fullmatch),
        ({"guided_choice": ['a"\\', "a\n", "是"]}, ['a"\\', "a\n", "是"].__contains__),
        (
            {"guided_grammar": 'root ::= "(" root ")" | "x"'},
            lambda answer: answer.replace(")", "(") == answer[::-1].replace(")", "("),
        ),
    ],
    ids=["schema", "regex", "choice", "grammar"],
)
def test_answers_keep_to_their_format(tiny, text, fields, check):
    made = answers(make_engine(load_once(tiny("llama"))), *requests_for(text, grammar_for(text, **fields)))
    assert all(each[-1] in text.end_tokens and check(text.decode(each[:-1])) for each in made)


def test_a_format_survives_preemption_and_resumption_and_leaves_its_neighbours_alone(tiny, text):
    model, free = load_once(tiny("llama")), Request("free", prompt(30), 60)
    requests = [*requests_for(text, grammar_for(text, guided_regex="[a-f]{20}-[0-9]{30}")), free]
    alone = [answers(make_engine(model), each)[0] for each in requests]
    crowded = make_engine(model, blocks=6, steps_in_flight=2)
    assert answers(crowded, *requests) == alone and crowded.scheduler.preemptions
    resumed = [dataclasses.replace(each, answer=answer[:15]) for each, answer in zip(requests, alone, strict=True)]
    assert answers(make_engine(model), *resumed) == [answer[15:] for answer in alone]


def test_a_grammar_that_fails_on_the_way_fails_only_its_request(tiny, text):
    bad, good = requests_for(text, grammar_for(text, guided_regex="a{9}"), 2)
    outputs = drain(make_engine(load_once(tiny("llama"))), dataclasses.replace(bad, answer=text.encode("b")), good)
    assert [each.finish for each in outputs["0"]] == ["refused"] and outputs["1"][-1].finish == "stop"


@pytest.mark.parametrize("name", ["HERMES", "GRANITE", "MISTRAL", "MISTRAL_ARGS", "LLAMA"])
def test_a_forced_call_is_read_as_one_with_valid_arguments(tiny, text, name):
    markup = Markup(getattr(tool_formats, name), {"order": SIZE, "now": {}}, several=False)
    grammar = grammar_for(text, markup, tools=TOOLS, tool_choice={"function": {"name": "order"}})
    for tokens in answers(make_engine(load_once(tiny("llama"))), *requests_for(text, grammar, 2)):
        answer = OutputParser(markup).add(text.decode(tokens[:-1]), True)
        assert (answer.text, [each.name for each in answer.calls]) == ("", ["order"])
        jsonschema.validate(json.loads(answer.calls[0].arguments), SIZE)


def test_what_each_choice_of_tools_allows(text):
    markup = Markup(tool_formats.HERMES, {"order": SIZE, "now": {}}, thinking=THINKING)
    right, wrong = (tool_formats.HERMES.write([("now", {}), ("order", {"size": "S", "n": n})]) for n in (8, 1))
    answers = [right, wrong, f"<think>Hm.</think>\n\n{right}", "Hello.", "{}", f"Sure.\n{right}", f"Sure.\n{wrong}"]
    cases = {
        "required": ({"tool_choice": "required"}, [True, False, True, False, False, False, False]),
        "strict": ({}, [True, False, True, True, True, True, False]),
        "or a format": ({"response_format": {"type": "json_object"}}, [True, False, True, False, True, False, False]),
    }
    for fields, expected in cases.values():
        grammar = grammar_for(text, markup, tools=TOOLS, **fields)
        assert [allows(text, grammar, each) for each in answers] == expected, fields
    assert (
        build_grammar(ChatRequest(messages=[{"role": "user"}], tools=TOOLS[1:]).to_input(), markup, text.added) is None
    )


@pytest.mark.parametrize("tool_format", [tool_formats.GRANITE, tool_formats.LLAMA])
def test_a_strict_tool_leaves_other_json_free_where_calls_have_no_marker(text, tool_format):
    grammar = grammar_for(text, Markup(tool_format, {"order": SIZE}), tools=TOOLS)
    right, wrong = (
        tool_format.write([("order", {"size": "S", "n": n})]).removeprefix(tool_format.markers[0]) for n in (8, 1)
    )
    answers = ['{"x": 1}', "[1]", right, f"Sure. {tool_format.markers[0]}{right}", wrong]
    assert [allows(text, grammar, each) for each in answers] == [True, True, True, True, False]


def test_what_cannot_be_enforced_is_refused_only_if_it_is_strict(text):
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "pattern": "^(?!a)b$"}}
    loose, strict = ({"type": "json_schema", "json_schema": {"schema": schema, "strict": s}} for s in (False, True))
    grammar = grammar_for(text, response_format=loose)
    assert allows(text, grammar, '["b"]') and not allows(text, grammar, "[1]")
    rules = build_grammar(ChatRequest(messages=[{"role": "user"}], response_format=strict).to_input(), None, {}).rules
    assert "uniqueItems" in _compile(rules, grammar.tokenizer_info)["error"]


def test_a_grammar_that_takes_too_long_to_follow_is_given_up(text):
    matcher = GrammarMatcher(dataclasses.replace(grammar_for(text, guided_regex="a+"), step_budget=-1.0))
    matcher.forbidden([]), matcher.forbidden(text.encode("a"))
    assert "too long" in matcher.error


def test_reasoning_that_the_prompt_opened_is_free_and_must_close(text):
    grammar = grammar_for(text, Markup(tool_formats.HERMES, {}, True, THINKING, True), guided_choice=["yes"])
    answers = ["a < b\n</think>\n\nyes", "yes", "</think>\n\nno"]
    assert [allows(text, grammar, each) for each in answers] == [True, False, False]


@pytest.mark.parametrize("already", [True, False])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_the_reasoning_keeps_to_its_schema(text, choice, already):
    markup = Markup(tool_formats.HERMES, {"order": SIZE}, True, THINKING, already)
    grammar, thought = grammar_for(text, markup, tools=TOOLS, tool_choice=choice), "<think>" * (not already) + "Hm.\n"
    right, wrong = (tool_formats.HERMES.write([("order", {"size": "S", "n": n})]) for n in (8, 1))
    answers = [right, f"</think>\n\n{right}", wrong, f"{wrong}</think>\n\n", f"{wrong}</think>\n\n{right}"]
    assert [allows(text, grammar, thought + each) for each in answers] == [True, True, False, False, False]


def takes(text, parameters, strict=False):
    """Whether a forced call to a tool may have such arguments."""
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
    grammar = grammar_for(text, Markup(tool_formats.HERMES, {"f": parameters}), tools=tools, tool_choice="required")
    return lambda arguments: allows(text, grammar, tool_formats.HERMES.write([("f", arguments)]))


DOUBLE = 1.7976931348623157e308
NODE = {"properties": {"next": {"$ref": "#/$defs/node", "type": "object"}, "n": {"type": "integer"}}}
CLOSED = {"type": "object", "additionalProperties": False}
# A schema, values that it allows, and values that must still be forbidden.
AWKWARD = {
    "int64": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 0, 2**62], [0.5, "1"]),
    "double": ({"type": "number", "minimum": -DOUBLE, "maximum": DOUBLE}, [-1.5, 1e300], ["1"]),
    "one good limit": ({"type": "number", "minimum": 0, "maximum": DOUBLE}, [0, 2.5], [-1]),
    "least double": ({"type": "number", "minimum": 5e-324, "maximum": 1}, [0.5], [2]),
    "large step": ({"type": "integer", "multipleOf": 2**40, "minimum": 1}, [2**40], [0]),
    "lookahead": ({"type": "string", "pattern": "^(?!a)", "maxLength": 2}, ["b"], ["bbb"]),
    "lookahead in keys": (
        CLOSED | {"patternProperties": {"^(?!n)": {"type": "string"}, "^n": {"type": "integer"}}},
        [{"a": "b", "n": 1}],
        [{"n": "b"}],
    ),
    "overlapping keys": (CLOSED | {"patternProperties": {"^a": {"type": "null"}, "b$": {}}}, [{"b": 1}], [{"a": 1}]),
    "cycle with siblings": ({"$ref": "#/$defs/node"}, [{"next": {"next": {}}, "n": 1}], [{"n": "a"}]),
    "keywords as names": (
        {"properties": {"pattern": {"const": {"pattern": "{"}}, "title": {"type": "string", "pattern": r"\ba"}}},
        [{"pattern": {"pattern": "{"}, "title": "a"}],
        [{"pattern": 1}, {"title": 1}],
    ),
    "length as a float": ({"type": "string", "maxLength": 3.0}, ["abc"], [1]),
}


@pytest.mark.parametrize(("own", "good", "bad"), AWKWARD.values(), ids=AWKWARD)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(text, own, good, bad):
    schema = {"properties": {"x": own, "y": {"enum": [1]}}, "required": ["x"], "$defs": {"node": NODE}}
    allowed, validator = takes(text, schema), jsonschema.Draft202012Validator(schema)
    calls = [*({"x": each} for each in good + bad), {"x": good[0], "y": 2}, {}]
    expected = [True] * len(good) + [False] * (len(bad) + 2)
    assert list(map(allowed, calls)) == list(map(validator.is_valid, calls)) == expected


@pytest.mark.parametrize(
    "odd",
    [
        {"$schema": "urn:other", "$id": "a b"},
        {"$ref": "other.json"},
        {"type": "dict", "required": True},
        {"required": ["z"], "additionalProperties": False},
        {"allOf": [{"additionalProperties": "string"}, False]},
    ],
)
def test_a_tool_that_is_not_strict_may_be_mistaken_or_refer_elsewhere(text, odd):
    allowed = takes(text, {"properties": {"x": {"type": "integer"}}} | odd)
    assert (allowed({"x": 1, "z": 1}), allowed({"x": "a", "z": 1}), allowed([])) == (True, False, False)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[^\0]+$", "a0", "a\0"),
        (r"^[^[\]]{1,8}$", "ab", "a["),
        (r"^[a&&b~~]+$", "a&~", "c"),
        (r"^\d{1, 3}a{,2}$", "12a", "1234"),
        (r"^[^]{2}$", "a]", "a"),
        (r"^{a}\<x{2}\>$", "{a}<xx>", "a"),
        (r"^\cI[\b]\\0$", "\t\b\\0", "I"),
        (r"^\ud83d\ude00\p{Lu}[[:digit:]]$", "😀É1", "😀é1"),
    ],
)
def test_javascripts_patterns_are_enforced(text, pattern, good, bad):
    for strict in (False, True):
        allowed = takes(text, {"properties": {"x": {"type": "string", "pattern": pattern}}}, strict)
        assert (allowed({"x": good}), allowed({"x": bad})) == (True, False)


def test_a_format_that_is_not_strict_loses_limits_but_has_its_mistakes_reported(text):
    loose, wrong = (
        {"type": "json_schema", "json_schema": {"schema": {"type": kind, "maximum": DOUBLE}}}
        for kind in ("number", "x")
    )
    grammar = grammar_for(text, response_format=loose)
    assert allows(text, grammar, "1.5") and not allows(text, grammar, "[]")
    rules = build_grammar(ChatRequest(messages=[{"role": "user"}], response_format=wrong).to_input(), None, {}).rules
    assert "Invalid type" in _compile(rules, grammar.tokenizer_info)["error"]
