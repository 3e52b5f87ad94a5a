"""Reasoning, text and tool calls, from each family's spelling and however the text is cut."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.cluster.tasks.generate import tool_formats
from polystage.cluster.tasks.generate.detokenizer import StopMatcher
from polystage.cluster.tasks.generate.output_parser import Markup, OutputParser
from polystage.cluster.tasks.generate.tool_formats import GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, Thinking
from tests.support.calls import read, understood

TYPES = {"city": "string", "zip": "string", "days": "integer", "metric": "boolean", "at": "object"}
TOOLS = {"weather": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "now": {}}
THINKING = Thinking("<think>", "</think>")
PARIS, NOW = ("weather", {"city": "Paris"}), ("now", {})
FULL = ("weather", {"city": 'São "P"\n市', "zip": "01310", "days": 3, "metric": True, "at": {"x": [1]}})
SPELLINGS = {
    "hermes": (HERMES, 'Sure.\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>\n'
               '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', "Sure.", [PARIS, NOW]),
    "name last": (HERMES, '<tool_call>{"arguments": {"city": "Paris"}, "name": "weather"}</tool_call>', "", [PARIS]),
    "quoted": (HERMES, r'<tool_call>{"name":"weather","arguments":"{\"city\":\"Paris\"}"}', "", [PARIS]),
    "no arguments": (HERMES, '<tool_call>{"name": "now"}</tool_call> Done.', "Done.", [NOW]),
    "mark in a string": (HERMES, '<tool_call>{"name": "weather", "arguments": {"city": "</tool_call>}"}}</tool_call>',
                         "", [("weather", {"city": "</tool_call>}"})]),
    "qwen3.5": (HERMES, '<tool_call>\n<function=weather>\n<parameter=city>\nSão "P"\n市\n</parameter>\n'
                "<parameter=zip>\n01310\n</parameter>\n<parameter=days>\n3\n</parameter>\n<parameter=metric>\nTrue\n"
                '</parameter>\n<parameter=at>\n{"x": [1]}\n</parameter>\n</function>\n</tool_call>\n'
                "<tool_call>\n<function=now>\n</function>\n</tool_call>", "", [FULL, NOW]),
    "glm": (HERMES, '\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>São "P"\n市</arg_value>\n'
            "<arg_key>zip</arg_key><arg_value>01310</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>"
            '<arg_key>metric</arg_key><arg_value>true</arg_value><arg_key>at</arg_key><arg_value>{"x": [1]}</arg_value>'
            "\n</tool_call><tool_call>now</tool_call>", "", [FULL, NOW]),
    "granite": (GRANITE, '<|tool_call|>[{"name": "weather", "arguments": {"city": "Paris"}}, {"name": "now"}]', "",
                [PARIS, NOW]),
    "granite unmarked": (GRANITE, ' [\n {"name": "weather", "arguments": {"city": "Paris"}}\n]', "", [PARIS]),
    "mistral": (MISTRAL, '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Paris"}, "id": "abc123def"}]', "",
                [PARIS]),
    "mistral with args": (MISTRAL_ARGS, 'Hm[TOOL_CALLS]weather[CALL_ID]abc123def[ARGS]{"city": "Paris"}'
                          "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now{}", "Hm", [PARIS, NOW, NOW]),
    "llama": (LLAMA, '{"type": "function", "name": "weather", "parameters": {"city": "Paris"}}; {"name": "now"}', "",
              [PARIS, NOW]),
    "llama tagged": (LLAMA, '<|python_tag|>{"name": "now", "parameters": {}}', "", [NOW]),
}  # fmt: skip
FRAGMENTS = [
    *dict.fromkeys(word for each in tool_formats.FORMATS for word in each.words),
    "<think>",
    "</think>",
    "<function=",
    "<parameter=",
    "</parameter>",
    "</function>",
    "now",
]
FRAGMENTS += [*'{}[]",:;\\>< \nx1', '"name"', '"now"', '"arguments"', '{"name": "weather", "arguments": ', "city"]


@pytest.mark.parametrize(("tool_format", "written", "text", "calls"), SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_whole_and_by_character(tool_format, written, text, calls):
    markup = Markup(tool_format, TOOLS)
    _, output, found = read(markup, written)
    assert (output, [(name, json.loads(arguments)) for name, arguments in found]) == (text, calls)
    assert read(markup, *written) == read(markup, written)


@pytest.mark.parametrize("tool_format", [HERMES, GRANITE, LLAMA, MISTRAL_ARGS])
@pytest.mark.parametrize(
    "text",
    ["a < b \n", '{"name": "Ada", "age": 3}', "[1, 2]", "Write <tool_call> to call.", "<tool_call>{oops}", "<tool_ca"],
)
def test_what_is_no_call_stays_text(tool_format, text):
    assert read(Markup(tool_format, TOOLS, thinking=THINKING), *text) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "already", "written", "expected"),
    [
        (THINKING, False, "<think>\nA\n\nB\n</think>\n\nC\n", ("A\n\nB", "C\n")),
        (THINKING, True, "A</think>C", ("A", "C")),
        (THINKING, True, "cut off", ("cut off", "")),
        (THINKING, False, " C <think>A</think>", ("", " C <think>A</think>")),
        (
            Thinking(*THINKING[:2], ("<response>", "</response>")),
            True,
            "A\n</think>\n<response>\nC\n</response>\n",
            ("A", "C"),
        ),
    ],
)
def test_reasoning(thinking, already, written, expected):
    markup = Markup(HERMES, {}, thinking=thinking, thinks_already=already)
    assert read(markup, written) == read(markup, *written) == (*expected, [])


def test_arguments_leave_as_they_arrive_and_one_call_may_be_enough():
    parser = OutputParser(Markup(HERMES, TOOLS, several=False))
    (call,) = parser.add("<tool_call><function=weather><parameter=city>\nPar", False).calls
    assert (call.name, call.arguments, parser.finished) == ("weather", '{"city": "Par', False)
    (rest,) = parser.add("is</parameter></function></tool_call><tool_call><function=now>", False).calls
    assert (rest.arguments, parser.finished) == ('is"}', True)


JSON = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)
CALLS = st.lists(st.tuples(st.sampled_from(list(TOOLS)), st.dictionaries(st.text(), JSON, max_size=3)), min_size=1)
DIALECTS = st.sampled_from([HERMES, GRANITE, MISTRAL, MISTRAL_ARGS, LLAMA])


@given(DIALECTS, CALLS)
def test_what_a_dialect_writes_is_read_back(tool_format, calls):
    _, text, found = read(Markup(tool_format, TOOLS), *tool_format.write(calls))
    assert (text, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@given(DIALECTS, st.lists(st.lists(st.sampled_from(FRAGMENTS), min_size=2, max_size=12), min_size=10, max_size=10))
def test_any_text_reads_the_same_however_it_is_cut(tool_format, texts):
    markup = Markup(tool_format, TOOLS, thinking=THINKING)
    for pieces in (each for text in texts for each in (text, [tool_format.markers[0], *text])):
        assert read(markup, *pieces) == read(markup, "".join(pieces)) == read(markup, *"".join(pieces))


def qwen(name="weather", **arguments):
    tagged = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tagged}</function>\n</tool_call>"


def glm(name="weather", **arguments):
    tagged = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in arguments.items())
    return f"<tool_call>{name}\n{tagged}</tool_call>"


def hermes(name="weather", **arguments):
    return HERMES.write([(name, arguments)])


OPENED = Markup(HERMES, TOOLS, thinking=THINKING, thinks_already=True)


@pytest.mark.parametrize("spell", [qwen, glm, hermes])
def test_a_whole_call_in_the_reasoning_is_a_call(spell):
    call, now = spell(city="Paris"), spell("now")
    assert understood(OPENED, f"Hm.\n\n{call}") == ("Hm.", "", [PARIS])
    assert understood(OPENED, f"Hm.\n{call}\n{now}\n</think>\n\nWait.") == ("Hm.", "Wait.", [PARIS, NOW])
    assert understood(OPENED, f"Hm.\n{call}\nYes:\n{call}</think>") == ("Hm.\nYes:", "", [PARIS])
    assert understood(dataclasses.replace(OPENED, several=False), call + now) == ("", "", [PARIS])


def test_mistrals_call_in_the_reasoning():
    markup = Markup(MISTRAL_ARGS, TOOLS, thinking=Thinking("[THINK]", "[/THINK]"))
    assert understood(markup, "[THINK]Hm." + MISTRAL_ARGS.write([PARIS, NOW])) == ("Hm.", "", [PARIS, NOW])


@pytest.mark.parametrize("spell", [qwen, glm, hermes])
def test_a_call_that_was_drafted_in_the_reasoning_is_not_made_twice(spell):
    assert understood(OPENED, f"Hm.\n{spell(city='paris')}\n</think>\n\n{spell(city='Paris')}") == ("Hm.", "", [PARIS])


@pytest.mark.parametrize(
    "thought",
    [
        "I need a <tool_call> tag.",
        "It begins <tool_call>\n<function=weather> and goes on.",
        "Say <tool_call>\n<function=weather>\n<parameter=city>\nPa, no.",
        'Say <tool_call>{"name": "weather", "arguments": {"city": ...}}</tool_call>',
        qwen("example_function_name"),
    ],
)
def test_talk_of_calls_stays_reasoning(thought):
    assert understood(OPENED, thought) == (thought, "", [])
    assert understood(OPENED, f"{thought}\n</think>\n\nSo.\n{qwen(city='Paris')}") == (thought, "So.", [PARIS])


@pytest.mark.parametrize(("spell", "tag"), [(qwen, "</parameter>\n"), (glm, "</arg_value>")])
@pytest.mark.parametrize("arguments", [{"city": "Paris", "days": 3}, {"days": 3, "city": "a </function> b\n"}])
def test_a_value_whose_closing_tag_is_missing_ends_with_its_call_or_at_the_next(spell, tag, arguments):
    first, middle, last = spell(**arguments).split(tag)
    markup, call = Markup(HERMES, TOOLS), ("weather", arguments)
    for written in (first + tag + middle + last, first + middle + tag + last, first + middle + last):
        assert understood(markup, written) == understood(OPENED, written) == ("", "", [call])
        assert understood(markup, f"{written}\n{spell(city='Paris')} Done.") == ("", "Done.", [call, PARIS])


@pytest.mark.parametrize("ending", ["\n</function>", "</function>\n", "\n</tool_call>"])
def test_one_tag_is_enough_to_end_the_last_value(ending):
    written = f"<tool_call><function=weather><parameter=city>\nParis{ending}"
    assert understood(Markup(HERMES, TOOLS), written) == ("", "", [PARIS])


@pytest.mark.parametrize("spell", [qwen, glm])
@pytest.mark.parametrize(
    "city", ["a\n</function>\n</tool_call>\nb", "</tool_call>", "<parameter=x>\n<arg_key>city</arg_key>", "a\n\n"]
)
def test_a_closed_value_keeps_the_tags_that_it_quotes(spell, city):
    assert understood(Markup(HERMES, TOOLS), spell(city=city)) == ("", "", [("weather", {"city": city})])


@pytest.mark.parametrize("spell", [qwen, glm])
def test_tagged_values_are_typed_through_references(spell):
    schema = {"$defs": {"n": {"enum": ["1", "2", "3"]}}, "properties": {"a": {"$ref": "#/$defs/n"}}}
    assert understood(Markup(HERMES, {"f": schema}), spell("f", a=2, b=2))[2] == [("f", {"a": "2", "b": 2})]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Question: a\n\nb\n</think>\n\n4\nQuestion: c", ("Question: a\n\nb", "4\n", [])),
        ("a</think> \r\n\n\n  4\n\n5", ("a", "  4", [])),
        ("a</think>\n\nQuest", ("a", "Quest", [])),
        (f"</think>So.\n\n{qwen(city='Question:')}", ("", "So.", [("weather", {"city": "Question:"})])),
        (f"</think>{hermes(city='Paris')}\n\nSo. Question: {hermes('now')}", ("", "So. ", [PARIS])),
        (f"{qwen('now')}</think>So. Question:", ("", "So. ", [NOW])),
    ],
)
def test_stop_strings_apply_to_the_text_alone(written, expected):
    assert understood(OPENED, written, stops=["Question:", "\n\n"]) == expected


def test_the_line_break_after_reasoning_that_the_prompt_closed_is_not_the_answers():
    assert understood(Markup(HERMES, {}, thought_already=True), "\n4\n5", stops=["\n"]) == ("", "4", [])
    assert understood(Markup(HERMES, {}), "\n4\n5", stops=["\n"]) == ("", "", [])


def test_a_stop_string_ends_plain_text_at_once_but_not_too_early():
    parser = OutputParser(None, StopMatcher(["\n"]))
    assert (parser.add("<think>\n", False, may_stop=False).text, parser.finished) == ("<think>\n", False)
    assert (parser.add("a\nb", False).text, parser.finished, parser.stop_string) == ("a", True, "\n")


PIECES = [*FRAGMENTS, "<tool_call><function=weather><parameter=city>", "<parameter=zip>", "</function></tool_call>"]
PIECES += ["<tool_call>weather<arg_key>city</arg_key><arg_value>", qwen("now"), hermes("now")]


@given(st.lists(st.sampled_from(PIECES), max_size=14), st.lists(st.sampled_from(["x", "\n\n", "1 ", "<"])))
@settings(max_examples=300)
def test_calls_reasoning_and_stops_read_the_same_however_they_are_cut(pieces, stops):
    for markup in (OPENED, Markup(HERMES, TOOLS, several=False), Markup(HERMES, TOOLS)):
        total = read(markup, "".join(pieces), stops=stops)
        assert read(markup, *pieces, stops=stops) == read(markup, *"".join(pieces), stops=stops) == total
        reasoning, text, _ = read(markup, *pieces)
        assert total[0] == reasoning and text.startswith(total[1]) and not any(each in total[1] for each in stops)
