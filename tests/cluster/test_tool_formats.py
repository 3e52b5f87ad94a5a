"""Each family's spelling of calls: read back from what its template writes, and forced in that same spelling."""

# ruff: noqa: RUF001
import dataclasses
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from polystage.cluster.core.errors import RequestError
from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate import tool_formats as formats
from polystage.cluster.tasks.generate.chat_template import ChatRenderer
from polystage.cluster.tasks.generate.output_parser import Markup, OutputParser
from polystage.engine.grammar_matcher import GrammarMatcher
from polystage.models.deepseek_templates import TEMPLATES as DEEPSEEK
from tests.support.calls import (
    TEMPLATES,
    allows,
    compiled,
    exchange,
    grammar_for,
    marks_in,
    read,
    text_with,
    understood,
)

TYPES = {"city": "string", "days": "integer", "metric": "boolean", "at": "object"}
WEATHER = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}, "required": ["city"]}
SCHEMAS = {"weather": WEATHER | {"additionalProperties": False}, "now": {}, "now.utc": {}}
TOOLS = [{"function": {"name": name, "parameters": schema, "strict": True}} for name, schema in SCHEMAS.items()]
FULL, NOW = ("weather", {"city": 'São "P"\n市', "days": 3, "metric": True, "at": {"x": [1]}}), ("now", {})
TWO, THINKING = [("weather", {"city": "01", "days": 3}), NOW], formats.Thinking("<think>", "</think>")
_DSML = (
    '\n\n<｜DSML｜{0}>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">01'
    '</｜DSML｜parameter>\n<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="now">\n{1}</｜DSML｜invoke>\n</｜DSML｜{0}>'
)
# TWO, as each publisher's template or encoder writes it.
SPELLINGS = {
    "QWEN_XML": "<tool_call>\n<function=weather>\n<parameter=city>\n01\n</parameter>\n<parameter=days>\n3\n</parameter>"
    "\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "GLM_45": "\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>01</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    "GLM_47": "<tool_call>weather<arg_key>city</arg_key><arg_value>01</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    "MINIMAX": '\n<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">01</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "DEEPSEEK_V32": _DSML.format("function_calls", "\n"),
    "DEEPSEEK_V4": _DSML.format("tool_calls", ""),
    "DEEPSEEK_V3": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{"city": "01", '
    '"days": 3}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```'
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DEEPSEEK_V31": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "01", "days": 3}'
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "KIMI": '<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:9<|tool_call_argument_begin|>{"city": '
    '"01", "days": 3}<|tool_call_end|><|tool_call_begin|>functions.now:10<|tool_call_argument_begin|>{}'
    "<|tool_call_end|><|tool_calls_section_end|>",
    "MISTRAL_SPACED": '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "01", "days": 3}, "id": "abc123def"}, '
    '{"name": "now", "arguments": {}}]',
    "MISTRAL_ARGS": '[TOOL_CALLS]weather[CALL_ID]abc123def[ARGS]{"city": "01", "days": 3}[TOOL_CALLS]now[ARGS]{}',
}
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
MARKS = [*marks_in("".join(SPELLINGS.values())), "<think>", "</think>", *HARMONY]
TAGGED = ["QWEN_XML", "GLM_47", "DEEPSEEK_V4"]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Tags are special tokens in some tokenizers, ordinary added tokens in others, and spelled out in the rest."""
    kinds = [(MARKS, True), (MARKS, False), ([], True)]
    return [text_with(tmp_path_factory.mktemp("tokens"), *each) for each in kinds]


def markup_of(name, schemas=SCHEMAS, **fields):
    return Markup(getattr(formats, name), schemas, **fields)


@pytest.mark.parametrize(("name", "written"), SPELLINGS.items(), ids=SPELLINGS)
def test_a_spelling_is_read_wherever_it_is_cut(name, written):
    markup = markup_of(name, thinking=THINKING)
    assert understood(markup, f"<think>Hm.</think>So.{written}") == ("Hm.", "So.", TWO)
    assert read(markup, f"<think>Hm.{written}") == ("Hm.", "", read(markup, written)[2])
    assert read(dataclasses.replace(markup, several=False), *written)[2] == read(markup, written)[2][:1]
    talk = f"Write {markup.tool_format.markers[0]} to call."
    assert read(markup, *talk) == ("", talk, [])


@pytest.mark.parametrize("name", [*SPELLINGS, "HARMONY"])
def test_a_damaged_answer_reads_the_same_however_it_is_cut(name):
    rng, markup = random.Random(name), markup_of(name, thinking=THINKING)
    whole = SPELLINGS.get(name, f"{THOUGHT}<|channel|>commentary<|message|>So.<|end|><|start|>assistant{CALLS[0]}")
    for _ in range(60):
        written, each = (
            rng.choice(["", "<think>"]) + whole,
            dataclasses.replace(markup, constrained=rng.random() < 0.3),
        )
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(written)), rng.randrange(len(whole))
            written = written[:at] + whole[source : source + rng.randrange(30)] + written[at + rng.randrange(30) :]
        cuts = sorted(rng.choices(range(len(written)), k=len(written) // 4))
        pieces = [written[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(each, *pieces) == read(each, written), written


@pytest.mark.parametrize(("name", "written"), SPELLINGS.items(), ids=SPELLINGS)
def test_a_forced_or_strict_call_has_the_models_own_spelling(texts, name, written):
    markup = markup_of(name, thinking=THINKING)
    wrong = [re.sub(r"\b3\b", "x", written), written.replace("city", "town"), written.replace("now", "then")]
    answers = [written, f"<think>Hm.</think>{written}", f"<think>Hm.{written}", *wrong, f"So.{written}", "1 < 2 <"]
    for text in texts:
        for choice, free in (("required", False), ("auto", True)):
            grammar = grammar_for(text, markup, tools=TOOLS, tool_choice=choice)
            assert [allows(text, grammar, each) for each in answers] == [True] * 3 + [False] * 3 + [free] * 2
            assert "<tool_call>" not in written or not allows(text, grammar, formats.HERMES.write(TWO))


def test_a_line_break_after_a_call_forces_no_other(texts):
    for text in texts:
        grammar = grammar_for(text, markup_of("QWEN_XML"), tools=TOOLS, tool_choice="required")
        assert allows(text, grammar, SPELLINGS["QWEN_XML"] + "\n")


NODE = {"properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "integer"}}, "type": "object"}
# The schema of an argument, values that it allows, and values that it forbids.
VALUES = [
    ({"type": "string"}, ["", "\n", "null", "<parameter=y>\n</function></tool_call><arg_key>y</arg_key>"], []),
    ({"enum": ["a", "ab", 1, None]}, ["a", "ab", 1, None], ["b", 2, True]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["é\n", "abc"], ["a", "abcd"]),
    ({"type": "string", "pattern": r"^\d+$|x/y"}, ["12", "a\nx/yb"], ["1a", "xy"]),
    ({"type": ["string", "null"], "minLength": 6}, [None, "nullable"], ["nul"]),
    ({"type": ["string", "integer"], "maxLength": 1}, ["a", 12], ["ab", 1.5]),
    ({"type": ["string", "integer"], "minimum": 5}, ["a", 5], [4]),
    ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "null"}}]}, ["a", [None]], [[1]]),
    ({"allOf": [{"$ref": "#/$defs/small"}, {"minimum": 2}]}, [2, 3], [1, 4, 2.5]),
    ({"$ref": "#/$defs/node"}, [{"next": {"n": 1}}], [{"next": {"n": "a"}}, 1]),
    ({"type": "array", "items": {"$ref": "#/properties/y"}}, [[True]], [[1]]),
    ({"type": "array"}, [["</parameter></arg_value>"]], [{}]),
    ({"const": False}, [False], [True, 0]),
    ({}, ["a b", 1.5, [1], {"a": None}], []),
    ({"type": "string", "format": "date"}, ["2024-02-29", "2000-02-29"], ["2100-02-29", "2024-04-31"]),
    ({"type": "string", "format": "date-time"}, ["2024-01-31T23:59:00.5+08:00"], ["2024-01-31T24:00:00Z"]),
    ({"type": "string", "format": "duration"}, ["P1Y2M", "PT5M", "P2W"], ["P", "P1S"]),
    ({"type": "string", "format": "email"}, ["a.b+c@d.org"], ["a@", "a b@c.d"]),
    ({"type": "string", "format": "ipv4"}, ["192.0.2.255"], ["192.0.2.256"]),
    ({"type": "string", "format": "ipv6"}, ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    ({"type": "string", "format": "uri"}, ["https://example.org/a%20b?c=d"], ["example", "a: b"]),
    ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
]
DEFINED = {"$defs": {"node": NODE, "small": {"type": "integer", "maximum": 3}}, "additionalProperties": False}
EVERYTHING = DEFINED | {
    "properties": {f"x{at}": own for at, (own, *_) in enumerate(VALUES)} | {"y": {"type": "boolean"}}
}


def forced(text, name, schema, strict=True):
    markup, tool = markup_of(name, {"f": schema}, constrained=True), {"name": "f", "parameters": schema}
    fields = {"tools": [{"function": tool | {"strict": strict}}], "tool_choice": {"function": tool}}
    return markup, grammar_for(text, dataclasses.replace(markup, several=False), **fields)


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_between_tags_keeps_to_its_schema_and_is_read_back(texts, name):
    markup, grammar = forced(texts[0], name, EVERYTHING)
    for at, (own, good, bad) in enumerate(VALUES):
        for number, value in enumerate(good + bad):
            arguments, fits = {f"x{at}": value, "y": True}, number < len(good)
            written = markup.tool_format.write([("f", arguments)])
            if not any(mark in str(value) for mark in MARKS):  # which a model would have to spell out
                assert allows(texts[0], grammar, written) == fits, (own, value)
            assert not fits or json.loads(read(markup, *written)[2][0][1]) == arguments


@pytest.mark.parametrize("name", TAGGED)
def test_whatever_the_grammar_lets_a_model_write_is_read_as_valid_arguments(texts, name):
    text, rng = texts[0], np.random.default_rng(0)
    short = {key: own for key, own in EVERYTHING["properties"].items() if "format" not in own and "type" in own}
    short = {key: own | {"maxLength": 8} for key, own in short.items() if own["type"] != "array"}
    schema = DEFINED | {"properties": short | {"e": VALUES[1][0]}, "required": [*short, "e"]}
    markup, grammar = forced(text, name, schema)
    weights = np.array([1e3 if text.decode([each]) in '<\n"-15nul' else 1 for each in range(len(text.tokenizer))])
    for _ in range(6):
        matcher, tokens = GrammarMatcher(grammar), []
        while not set(tokens[-1:]) & set(text.end_tokens):
            odds = weights * ~matcher.forbidden(tokens)[: len(weights)]
            tokens.append(int(rng.choice(len(odds), p=odds / odds.sum())))
        ((_, arguments),) = read(markup, text.decode(tokens[:-1]))[2]
        jsonschema.validate(json.loads(arguments), schema)


def test_the_keys_between_tags_keep_to_their_schema(texts):
    base = {"properties": {"a": {"type": "integer"}, "ab": {"type": "integer"}}}
    either = {"$defs": {"base": base}, "$ref": "#/$defs/base", "anyOf": [{"required": ["ab"]}, {"required": ["c"]}]}
    calls = [{}, {"a": 1}, {"ab": 1}, {"a": "b", "ab": 1}, {"c": 1, "abc": 2}, {"ab": 1, "d": "e"}]
    for schema in (base, either, base | {"additionalProperties": {"type": "integer"}}, base | DEFINED):
        markup, grammar = forced(texts[2], "MINIMAX", schema)
        allowed = [allows(texts[2], grammar, markup.tool_format.write([("f", each)])) for each in calls]
        assert allowed == list(map(jsonschema.Draft202012Validator(schema).is_valid, calls))


# A schema that tags cannot be held to, and arguments that it forbids. Each allows {"x": "bc"}.
UNTAGGED = [
    ({"properties": {"x": {"type": "string", "pattern": "(^a|b)c"}}}, {"x": "cac"}),
    ({"properties": {"x": {}, "a>b": {"type": "null"}}}, {"x": "bc", "a>b": 1}),
    ({"patternProperties": {"^x": {"type": "string"}}}, {"x": 1}),
    ({"anyOf": [{"properties": {"x": {"type": each}}} for each in ("string", "null")]}, {"x": 1}),
]


def in_json(markup, arguments):
    return dataclasses.replace(markup.tool_format, tags=None).write([("f", arguments)])


@pytest.mark.parametrize("name", ["QWEN_XML", "GLM_45", "GLM_47", "MINIMAX"])
def test_what_tags_cannot_be_held_to_is_written_in_json_if_it_is_strict(texts, name):
    for schema, wrong in UNTAGGED:
        markup, grammar = forced(texts[0], name, schema)
        written, tagged = in_json(markup, {"x": "bc"}), markup.tool_format.write([("f", {"x": "bc"})])
        assert [allows(texts[0], grammar, each) for each in (written, in_json(markup, wrong))] == [True, False]
        assert read(markup, *written) == ("", "", [("f", '{"x": "bc"}')])
        assert allows(texts[0], forced(texts[0], name, schema, strict=False)[1], tagged)


@pytest.mark.parametrize(
    "own",
    [{"anyOf": [{"type": "string", "format": "date"}, {"type": "integer", "minimum": 0}]}, {"enum": ["2024-01-02", 3]}],
)
def test_a_string_that_must_begin_as_a_number_does_can_still_be_written(texts, own):
    markup, grammar = forced(texts[0], "QWEN_XML", {"properties": {"x": own}}, strict=False)
    answers = [in_json(markup, {"x": each}) for each in ("2024-01-02", 3, "a")]
    assert [allows(texts[0], grammar, each) for each in answers] == [True, True, False]


def test_only_such_a_tool_leaves_its_tags_and_what_json_cannot_enforce_is_refused(texts):
    def tools(schema, strict):
        return [*TOOLS, {"function": {"name": "f", "parameters": schema, "strict": strict}}]

    markup, needed = markup_of("DEEPSEEK_V4"), {"properties": {'a"b': {"type": "null"}}, "required": ['a"b']}
    grammar = grammar_for(texts[0], markup, tools=tools(needed, strict=False), tool_choice="required")
    answers = SPELLINGS["DEEPSEEK_V4"], in_json(markup, {'a"b': None}), markup.tool_format.write([("f", {})])
    assert [allows(texts[0], grammar, each) for each in answers] == [True, True, False]
    refusal, _ = compiled(texts[0], markup, tools=tools({"properties": {"x": {"uniqueItems": True}}}, strict=True))
    assert refusal["tool"] == "f" and "uniqueItems" in refusal["error"]


@pytest.mark.parametrize(
    ("inside", "arguments"),
    [
        ('<｜DSML｜parameter name="days" string="true">3</｜DSML｜parameter>', {"days": "3"}),
        ('<｜DSML｜parameter name="days">3</｜DSML｜parameter>', {"days": 3}),
        ('<｜DSML｜parameter name="city" string="true">Paris\n', {"city": "Paris"}),
        ('{"days": 3}\n', {"days": 3}),
    ],
)
def test_dsml_says_what_is_a_string_and_its_slips_are_read(inside, arguments):
    written = f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n{inside}</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
    assert read(markup_of("DEEPSEEK_V4"), *written) == ("", "", [("weather", json.dumps(arguments))])


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALLS = [
    '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "01", "days": 3}',
    ' to=functions.weather<|channel|>commentary json<|message|>{"city": "01", "days": 3}',
    '<|channel|>analysis to=functions.weather<|constrain|>json<|message|>{"city": "01", "days": 3}',
]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"{THOUGHT}{FINAL}2 <|end|> 4", ("Hm.", "2 <|end|> 4", [])),
        *((THOUGHT + each, ("Hm.", "", TWO[:1])) for each in CALLS),
        (f"<|channel|>commentary<|message|>So.<|end|><|start|>assistant{CALLS[0]}", ("", "So.", TWO[:1])),
        (f"{THOUGHT}{THOUGHT}{FINAL}a<|end|>", ("Hm.\nHm.", "a", [])),
        (f"{THOUGHT}<|channel|>commentary to=python code<|message|>1", ("Hm.\n1", "", [])),
        (f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
        ("No header.", ("", "No header.", [])),
    ],
)
def test_harmonys_channels(written, expected):
    assert understood(markup_of("HARMONY"), written) == expected


def test_harmony_stops_only_its_answer_and_continues_one():
    assert read(markup_of("HARMONY", {}), f"{THOUGHT}{FINAL}a.b", stops=["."]) == ("Hm.", "a", [])
    assert read(markup_of("HARMONY", {}, continues=True), "to=do") == ("", "to=do", [])
    quoting = f'"<|end|><|start|>assistant{THOUGHT}"'
    assert read(markup_of("HARMONY", {}, constrained=True), FINAL + quoting) == ("", quoting, [])
    assert set(markup_of("HARMONY", {}).words) == set(HARMONY[:5])


def test_harmony_reasons_freely_before_its_format_or_its_call(texts):
    preamble, wrong = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant", CALLS[0].replace("3", "x")
    answers = [THOUGHT + CALLS[0], CALLS[1], f"{THOUGHT}{FINAL}{{}}", f"{FINAL}Hi", preamble + CALLS[0], wrong, "{}"]
    cases = [
        ({"tools": TOOLS, "tool_choice": "required"}, [True, True, False, False, False]),
        ({"tools": TOOLS}, [True] * 5),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, [True, True, True, False, False]),
        ({"response_format": {"type": "json_object"}}, [False, False, True, False, False]),
    ]
    for text in texts:
        for fields, expected in cases:
            grammar = grammar_for(text, markup_of("HARMONY"), **fields)
            assert [allows(text, grammar, each) for each in answers] == [*expected, False, False], fields
    continued = markup_of("HARMONY", continues=True)
    assert allows(text, grammar_for(text, continued, **fields), "{}")
    with pytest.raises(RequestError, match="continue_final_message"):
        compiled(text, continued, **cases[0][0])


ASK = {"role": "user", "content": "Well?"}


def published(folder, name):
    if not (name in DEEPSEEK or (TEMPLATES / f"{name}.jinja").exists()):
        pytest.skip("the published chat templates are not here")
    template = DEEPSEEK.get(name) or (TEMPLATES / f"{name}.jinja").read_text()
    text = text_with(folder, marks_in(template), template=template)
    return text, ChatRenderer(text)


# A template's format, what opens the assistant's turn, and what ends it.
PUBLISHED = {
    "qwen2_5": ("HERMES", "<|im_start|>assistant\n", "<|im_end|>"),
    "qwen3": ("HERMES", "<|im_start|>assistant\n", "<|im_end|>"),
    "qwen3_5_think": ("QWEN_XML", "<|im_start|>assistant\n<think>\n", "<|im_end|>"),
    "qwen3_6": ("QWEN_XML", "<|im_start|>assistant\n<think>\n", "<|im_end|>"),
    "glm4moe": ("GLM_45", "<|assistant|>", "<|observation|>"),
    "llama3_1": ("LLAMA", "assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    "deepseekv3": ("DEEPSEEK_V3", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"),
    "deepseek_v32": ("DEEPSEEK_V32", "<｜Assistant｜></think>", "<｜end▁of▁sentence｜>"),
    "deepseek_v4": ("DEEPSEEK_V4", "<｜Assistant｜><think>", "<｜end▁of▁sentence｜>"),
    "gptoss": ("HARMONY", "<|start|>assistant", "<|call|>"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_what_a_published_template_writes_is_read_back_and_allowed(tmp_path, name):
    (expected, opening, ending), (text, chat) = PUBLISHED[name], published(tmp_path, name)
    calls, asked = [FULL, NOW][: 1 if expected in ("LLAMA", "HARMONY") else 2], ChatRequest(messages=[ASK], tools=TOOLS)
    markup = chat.markup(asked, chat.render(asked))
    rendered = chat.render(ChatRequest(messages=[ASK, *exchange(calls, reasoning="Hm.")], tools=TOOLS))
    written = rendered.partition("Well?")[2].partition(opening)[2].partition(ending)[0]
    thought = "Hm." * ("Hm." in written)
    written = "</think>" * (markup.thinks_already and not thought) + written  # which R1 drops from its history
    reasoning, said, found = read(markup, *written)
    assert markup.tool_format is getattr(formats, expected)
    assert (reasoning, said, [(tool, json.loads(arguments)) for tool, arguments in found]) == (thought, "", calls)
    for choice in ("required", "auto"):
        assert allows(text, grammar_for(text, markup, tools=TOOLS, tool_choice=choice), written)


def test_deepseek_v3_is_told_of_tools_and_gets_results_in_the_order_of_its_calls(tmp_path):
    text, chat = published(tmp_path, "deepseekv3")
    ours = chat.render(ChatRequest(messages=[ASK, *exchange(TWO)], tools=TOOLS))
    said, second, first = exchange(TWO)
    system, _, rest = ours.partition("<｜User｜>")
    assert rest == text.render([ASK, said, first, second], {"add_generation_prompt": True}).partition("<｜User｜>")[2]
    assert '"name": "now.utc"' in system and "function<｜tool▁sep｜>tool_name\n```json" in system


def test_gpt_oss_gets_each_call_with_its_result_and_the_reasoning_before_them(tmp_path):
    text, chat = published(tmp_path, "gptoss")
    rendered = chat.render(ChatRequest(messages=[ASK, *exchange(TWO, reasoning="Hm.", content="So.")], tools=TOOLS))
    result = '<|call|><|start|>functions.{0} to=assistant<|channel|>commentary<|message|>"of {0}"<|end|>'.format
    assert rendered.partition("Well?<|end|><|start|>assistant")[2] == (
        f"{THOUGHT.replace('Hm.', 'Hm.' + chr(10) + 'So.')}{CALLS[1]}{result('weather')}<|start|>assistant"
        f" to=functions.now<|channel|>commentary json<|message|>{{}}{result('now')}<|start|>assistant"
    )
    assert text.names(text.end_tokens) == ["<|eos|>", "<|call|>", "<|return|>"]
    assert "Reasoning: high" in chat.render(ChatRequest(messages=[ASK], reasoning_effort="high"))
    for fields in ({"reasoning_effort": "none"}, {"enable_thinking": False}):
        with pytest.raises(RequestError, match="always reasons"):
            chat.render(ChatRequest(messages=[ASK], **fields))
    plain, typed = (
        text.encode_escaped(chat.render(ChatRequest(messages=[ASK, {"role": "assistant", "content": each}])))
        for each in ("a", "".join(HARMONY))
    )
    assert [each for each in typed if each > 255] == [each for each in plain if each > 255]


@pytest.mark.parametrize("name", ["gemma", "gemma3"])
def test_gemma_gets_its_system_message_and_tools_from_the_user(tmp_path, name):
    text, chat = published(tmp_path, name)
    messages = [{"role": "system", "content": "Be brief."}, ASK, *exchange(TWO)]
    _, first, said, results, _ = chat.render(ChatRequest(messages=messages, tools=TOOLS)).split("<start_of_turn>")
    assert first.startswith("user\nBe brief.\nYou can call these tools") and first.endswith("Well?<end_of_turn>\n")
    assert said == f"model\n{formats.HERMES.write(TWO)}<end_of_turn>\n" and results.count("<tool_response>") == 2
    assert text.added["<end_of_turn>"] in text.end_tokens


def test_kimi_gets_and_gives_ids_that_name_the_tool_and_count_through_the_conversation(tmp_path):
    template = (
        "tool_declare<|im_middle|>{{ tools }}{% for m in messages %};{% for c in m.tool_calls %}{{ c.id }},{% endfor %}"
        "{{ m.tool_call_id }} {{ m.content }}{% endfor %}"
    )
    chat = ChatRenderer(text_with(tmp_path, [], template=template))
    body = ChatRequest(messages=[ASK, *exchange(TWO), *exchange([NOW], [""])], tools=TOOLS)
    assert chat.render(body).split(";")[2:] == [
        "functions.weather:0,functions.now:1, ",
        "functions.weather:0 of weather",
        "functions.now:1 of now",
        "functions.now:2, ",
        "functions.now:2 of now",
    ]
    calls = OutputParser(chat.markup(body, "")).add(SPELLINGS["KIMI"], True).calls
    assert [each.id for each in calls] == ["functions.weather:3", "functions.now:4"]
