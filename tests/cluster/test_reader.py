"""Reasoning, text and tool calls, from each family's spelling and however the text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polystage.cluster.text import dialects
from polystage.cluster.text.dialects import GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, Thinking
from polystage.cluster.text.reader import Markup, Reader, Said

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
FRAGMENTS = [*dialects.WORDS, "<think>", "</think>", "<function=", "<parameter=", "</parameter>", "</function>", "now"]
FRAGMENTS += [*'{}[]",:;\\>< \nx1', '"name"', '"now"', '"arguments"', '{"name": "weather", "arguments": ', "city"]


def read(markup, *pieces):
    """The reasoning, the text and the calls, each with its arguments as written."""
    reader, whole = Reader(markup), Said()
    for piece, last in [*((each, False) for each in pieces), ("", True)]:
        said = reader.add(piece, last)
        whole.text, whole.reasoning = whole.text + said.text, whole.reasoning + said.reasoning
        for part in said.calls:
            assert bool(part.name) == bool(part.id) == (part.number == len(whole.calls))
            whole.add_call(part)
    return whole.reasoning, whole.text, [(each.name, each.arguments) for each in whole.calls]


@pytest.mark.parametrize(("dialect", "written", "text", "calls"), SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_whole_and_by_character(dialect, written, text, calls):
    markup = Markup(dialect, TOOLS)
    _, said, found = read(markup, written)
    assert (said, [(name, json.loads(arguments)) for name, arguments in found]) == (text, calls)
    assert read(markup, *written) == read(markup, written)


@pytest.mark.parametrize("dialect", [HERMES, GRANITE, LLAMA, MISTRAL_ARGS])
@pytest.mark.parametrize(
    "text",
    ["a < b \n", '{"name": "Ada", "age": 3}', "[1, 2]", "Write <tool_call> to call.", "<tool_call>{oops}", "<tool_ca"],
)
def test_what_is_no_call_stays_text(dialect, text):
    assert read(Markup(dialect, TOOLS, thinking=THINKING), *text) == ("", text, [])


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
    reader = Reader(Markup(HERMES, TOOLS, several=False))
    (call,) = reader.add("<tool_call><function=weather><parameter=city>\nPar", False).calls
    assert (call.name, call.arguments, reader.satisfied) == ("weather", '{"city": "Par', False)
    (rest,) = reader.add("is</parameter></function></tool_call><tool_call><function=now>", False).calls
    assert (rest.arguments, reader.satisfied) == ('is"}', True)


JSON = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)
CALLS = st.lists(st.tuples(st.sampled_from(list(TOOLS)), st.dictionaries(st.text(), JSON, max_size=3)), min_size=1)
DIALECTS = st.sampled_from([HERMES, GRANITE, MISTRAL, MISTRAL_ARGS, LLAMA])


@given(DIALECTS, CALLS)
def test_what_a_dialect_writes_is_read_back(dialect, calls):
    _, text, found = read(Markup(dialect, TOOLS), *dialect.write(calls))
    assert (text, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@given(DIALECTS, st.lists(st.lists(st.sampled_from(FRAGMENTS), min_size=2, max_size=12), min_size=10, max_size=10))
def test_any_text_reads_the_same_however_it_is_cut(dialect, texts):
    markup = Markup(dialect, TOOLS, thinking=THINKING)
    for pieces in (each for text in texts for each in (text, [dialect.marks[0], *text])):
        assert read(markup, *pieces) == read(markup, "".join(pieces)) == read(markup, *"".join(pieces))
