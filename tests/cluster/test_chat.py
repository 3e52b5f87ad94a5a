"""Messages and tools in templates that know of them, and in templates that do not."""

import json

import pytest
from transformers import AutoTokenizer

from polystage.cluster.core.errors import RequestError
from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate import tool_formats
from polystage.cluster.tasks.generate.chat_template import ChatRenderer
from polystage.models.checkpoint.source import Source
from polystage.models.text import Text
from tests.support.tiny import GRANITE, TEMPLATE

TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"type": "object"}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
ASK, RESULT = {"role": "user", "content": "q"}, {"role": "tool", "tool_call_id": "call_1", "content": "r"}
HISTORY = [ASK, {"role": "assistant", "content": None, "tool_calls": [CALL]}, RESULT]
KNOWING = (
    "{% for t in tools or [] %}T:{{ t.function.name }};{% endfor %}{% for m in messages %}{{ m.role }}:"
    "{{ m.reasoning_content }}{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.id }}="
    "{{ c.function.name }}{{ c.function.arguments.items() | list }}{% endfor %};{% endfor %}{{ mood }}"
    "{% if add_generation_prompt %}>{{ '<think></think>' if enable_thinking is false else '<think>\n' }}{% endif %}"
)
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('by turns') }}"
    "{% endif %}{% if 'no' in m.content %}{{ raise_exception('never') }}{% endif %}"
    "{{ m.role }}:{{ m.content }};{% endfor %}"
)
# These two behave as Mistral's reasoning models' and Mistral Nemo's do.
THINKING_PARTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %};{% endfor %}"
)
SYSTEM_IF_LAST = (
    "{% for t in tools or [] %}T:{{ t.function.name }};{% endfor %}{% for m in messages if m.role != 'system' %}"
    "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %};{% endfor %}"
)


@pytest.fixture
def render(tiny):
    def render(template, messages, **fields):
        chat, body = (
            ChatRenderer(Text(Source.open(str(tiny("llama"))), template)),
            ChatRequest(messages=messages, **fields),
        )
        return chat.render(body)

    return render


def test_a_template_that_knows_tools_gets_them_with_arguments_as_objects(render):
    expected = "T:f;user:q;assistant:call_1=f[('x', 1)];tool:rcall_1;><think>\n"
    assert render(KNOWING, HISTORY, tools=[TOOL]) == expected
    assert render(KNOWING, HISTORY, tools=[TOOL], tool_choice="none") == expected.removeprefix("T:f;")


def test_one_that_does_not_is_told_in_words(render):
    system, rest = render(TEMPLATE, HISTORY, tools=[TOOL]).split("<|end|>", 1)
    assert system.startswith("<|system|>") and '{"name": "f", "description": "F.", "parameters"' in system
    assert rest == (
        '<|user|>q<|end|><|assistant|><tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|end|>'
        "<|user|><tool_response>\nr\n</tool_response><|end|><|assistant|>"
    )


def test_granites_own_template_with_the_calls_that_it_would_drop():
    chat, body = ChatRenderer(Text(Source.open(GRANITE))), ChatRequest(messages=HISTORY, tools=[TOOL])
    spelled = [ASK, {"role": "assistant", "content": '<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]'}, RESULT]
    theirs = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template
    assert chat.render(body) == theirs(spelled, [TOOL], tokenize=False, add_generation_prompt=True)
    assert chat.markup(body, "").tool_format is tool_formats.GRANITE


def test_a_template_with_one_place_for_the_system_still_gets_calls_as_calls(render):
    guard = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('only first') }}{% endfor %}"
    first, second, late = ({"role": "developer", "content": each} for each in "abc")
    expected = "system:a\nb;user:q;assistant:call_1=f[('x', 1)];tool:rcall_1;user:c;"
    assert render(guard + KNOWING, [first, second, *HISTORY, late], add_generation_prompt=False) == expected


def test_a_strict_template_gets_turns_that_alternate(render):
    roles = ["system", "user", "user", "assistant", "developer"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert render(STRICT, messages) == "user:0\n1\n2;assistant:3;user:4;"
    with pytest.raises(RequestError, match="refused the messages: never"):
        render(STRICT, [{"role": "user", "content": "no"}])


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"content": {"type": "text", "text": "a"}}, "a"),
        ({"content": ["a", {"text": "b"}, {"type": "output_text", "text": "c", "annotations": []}]}, "a\nb\nc"),
        ({"content": [{"type": "refusal", "refusal": "a"}], "refusal": None, "tool_calls": [], "audio": None}, "a"),
        ({"content": [{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}]}, "ta"),
        ({"content": None, "refusal": "a"}, "a"),
        ({"content": "a", "reasoning": "t", "tool_calls": None}, "ta"),
        ({"function_call": {"name": "f", "arguments": ""}}, "=f[]"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}, "index": 0}]}, "=f[('x', 1)]"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": '{"x'}}]}, "=f[('arguments', '{\"x')]"),
    ],
)
def test_the_shapes_that_clients_send(render, message, shown):
    assert render(KNOWING, [{"role": "assistant"} | message], add_generation_prompt=False) == f"assistant:{shown};"


def test_variables_reach_the_template_and_settings_do_not(render):
    assert (
        render(KNOWING, [ASK], chat_template_kwargs={"mood": "!"}, reasoning_effort="none")
        == "user:q;!><think></think>"
    )
    assert render(TEMPLATE, [ASK, {"role": "assistant", "content": "a"}], continue_final_message=True).endswith("|>a")
    for name in ("chat_template", "tokenize", "messages"):
        with pytest.raises(RequestError, match=f"chat_template_kwargs.{name} is not"):
            render(KNOWING, [ASK], chat_template_kwargs={name: "{{ 1 }}"})


def test_mistral_gets_ids_of_nine_characters(render):
    _, call, result, _ = render("{# [TOOL_CALLS] #}" + KNOWING, HISTORY).split(";")
    assert call.removeprefix("assistant:")[:10] == result.removeprefix("tool:r") + "="


@pytest.mark.parametrize(("effort", "state"), [("high", (True, True)), ("none", (False, False))])
def test_the_prompts_end_says_whether_reasoning_has_begun(tiny, effort, state):
    chat = ChatRenderer(Text(Source.open(str(tiny("llama"))), KNOWING))
    body = ChatRequest(messages=[ASK], reasoning_effort=effort)
    markup = chat.markup(body, chat.render(body))
    assert (bool(markup.thinking), markup.thinks_already) == state
    assert markup.thought_already == (effort == "none")


def test_documents_go_to_a_template_that_shows_them_and_otherwise_to_the_system_message(render):
    showing = "{% for d in documents or [] %}D:{{ d.text }};{% endfor %}" + TEMPLATE
    known, other = {"title": "A title that is longer", "text": "Cats purr."}, {"text": "", "content": "Dogs bark."}
    assert render(showing, [ASK], documents=[known]) == "D:Cats purr.;<|user|>q<|end|><|assistant|>"
    for template, documents in ((TEMPLATE, [known]), (showing, [known, other])):
        listed = "\n".join(map(json.dumps, documents))
        expected = f"<|system|>You can draw on these documents:\n{listed}<|end|><|user|>q<|end|><|assistant|>"
        assert render(template, [ASK], documents=documents) == expected
        assert render(template, [ASK], chat_template_kwargs={"documents": documents}) == expected


def test_enable_thinking_reaches_the_templates_switch(render):
    assert render(KNOWING, [ASK], enable_thinking=False).endswith("<think></think>")
    assert render(KNOWING, [ASK], enable_thinking=True, reasoning_effort="none").endswith("<think>\n")
    assert render(TEMPLATE + "{{ '<think>' if thinking }}", [ASK], enable_thinking=True).endswith("<think>")


@pytest.mark.parametrize(
    ("ending", "thinks", "words"),
    [("", False, "does not reason"), ("<think>", True, "always"), ("{{ reasoning_effort }}", True, "always")],
)
def test_with_no_switch_it_must_be_what_the_model_does_anyway(render, ending, thinks, words):
    assert render(TEMPLATE + ending, [ASK], enable_thinking=thinks) == render(TEMPLATE + ending, [ASK])
    with pytest.raises(RequestError, match=words):
        render(TEMPLATE + ending, [ASK], enable_thinking=not thinks)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"content": "a", "reasoning_content": "t"}, "[THINK]t[/THINK]a"),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "t"}]}]}, "[THINK]t[/THINK]"),
        ({"content": [{"type": "reasoning", "reasoning": "t"}, "a"]}, "[THINK]t[/THINK]a"),
        ({"role": "system", "content": ["a", {"type": "thinking", "thinking": "t"}, "b"]}, "a[THINK]t[/THINK]b"),
    ],
)
def test_reasoning_goes_as_parts_to_a_template_that_reads_only_those(render, message, shown):
    assert render(THINKING_PARTS, [ASK, {"role": "assistant"} | message]) == f"q;{shown};"


def test_a_system_prompt_that_the_template_would_drop_goes_to_the_user(render):
    system, answer = {"role": "system", "content": "s"}, {"role": "assistant", "content": "a"}
    earlier = [system, {"role": "user", "content": "p"}, answer]
    assert render(SYSTEM_IF_LAST, [*earlier, ASK]) == "p;a;s\n\nq;"
    assert render(SYSTEM_IF_LAST, [*earlier, *HISTORY], tools=[TOOL]) == "T:f;p;a;s\n\nq;f;r;"
    never = "{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}"
    assert render(never, [*earlier, ASK]) == "s\n\np;a;q;"
    only_first = "{% for m in messages %}{{ m.role ~ m.content if loop.first or m.role != 'system' }};{% endfor %}"
    assert render(only_first, [*earlier, system | {"content": "late"}]) == "systems;userp;assistanta;userlate;"
