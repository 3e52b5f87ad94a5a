"""The prompts of DeepSeek V3.2 and V4, whose checkpoints have no chat template."""

# ruff: noqa: RUF001
import json

import pytest

from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate.chat_template import ChatRenderer
from polystage.models.checkpoint.source import Source
from polystage.models.deepseek_templates import TEMPLATES
from polystage.models.text import Text
from polystage.platforms.errors import PolystageError
from tests.support.calls import exchange, marks_in, text_with

SYSTEM, ASK, AGAIN = ({"role": role, "content": said} for role, said in [("system", "s"), ("user", "a"), ("user", "b")])
ANSWER = {"role": "assistant", "content": "c", "reasoning_content": "r"}
CALLED = exchange([("f", {}), ("g", {"items": [1, "é"], "k": 'x"\n'})], content="t", reasoning_content="r")
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "é", "parameters": {"type": "object"}}} for n in "fg"
]
LISTED = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in TOOLS)


def text_of(folder, name, encoder=None):
    text_with(folder, marks_in(TEMPLATES[name]), special=False)
    (folder / "config.json").write_text(json.dumps({"model_type": name}))
    if encoder:
        (folder / "encoding").mkdir()
        (folder / "encoding" / f"encoding_ds{name.removeprefix('deepseek_')}.py").write_text(encoder, "utf-8")
    return Text(Source.open(str(folder)))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return {name: text_of(tmp_path_factory.mktemp(name), name) for name in TEMPLATES}


def theirs(messages, **body):
    recipe = pytest.importorskip("deepseek_recipe", reason="DeepSeek's encoder is not installed")
    asked = recipe.ChatCompletionRequest({"model": "DeepSeek-V4-Pro", "messages": messages, **body})
    conversation = asked.convert(recipe.ConversionOptions()).conversation
    return recipe.DeepseekV4Encoding().render_conversation(conversation).prompt


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    """With a stand-in for its encoder, whose wording is cut out of what DeepSeek's package renders."""

    def preamble(effort, **body):
        return theirs([ASK], reasoning_effort=effort, **body).partition("sentence｜>")[2].partition("<｜User｜>")[0]

    efforts = {each: preamble(each) for each in ("low", "high", "max")}
    tools = preamble("low", tools=TOOLS).removeprefix("\n\n")
    slots = {"tool_schemas": LISTED, "dsml_token": "｜DSML｜"}
    for slot, filled in (slots | {"thinking_start_token": "<think>", "thinking_end_token": "</think>"}).items():
        assert filled in tools
        tools = tools.replace(filled, f"{{{slot}}}")
    encoder = f"REASONING_EFFORT_PROMPTS: Dict[str, str] = {efforts!r}\nTOOLS_TEMPLATE = {tools!r}"
    return text_of(tmp_path_factory.mktemp("v4"), "deepseek_v4", encoder)


def render(text, *messages, **fields):
    return ChatRenderer(text).render(ChatRequest(messages=list(messages), **fields))


@pytest.mark.parametrize(
    "messages",
    [[ASK], [SYSTEM, ASK, ANSWER, SYSTEM, AGAIN, ASK], [SYSTEM, ASK, *CALLED], [ASK, *CALLED, AGAIN, ANSWER, ASK]],
)
def test_v4_gets_what_deepseeks_own_encoder_gives(v4, messages):
    efforts = [{"reasoning_effort": each} for each in ("none", "minimal", "low", "medium", "high", "max")]
    for fields in ({}, *efforts, {"thinking": {"type": "disabled"}}):
        for body in (fields, fields | {"tools": TOOLS}):
            assert render(v4, *messages, **body) == theirs(messages, **body), body


def test_a_shipped_encoder_is_neither_run_nor_taken_for_a_template(tmp_path):
    wording = '{{{{ 6 * 7 }}}} " %}} {{% if <{dsml_token}x>\n{tool_schemas}\nend'
    text = text_of(tmp_path, "deepseek_v32", f"raise SystemExit\nx = f()\nTOOLS_SYSTEM_TEMPLATE = {wording!r}")
    rendered = render(text, SYSTEM, ASK, tools=TOOLS, chat_template_kwargs={"shipped": {"after_tools": "mine"}})
    assert f's\n\n{{{{ 6 * 7 }}}} " %}} {{% if <｜DSML｜x>\n{LISTED}\nend<｜User｜>' in rendered


def test_v4s_preview_has_instructions_only_for_max(tmp_path):
    text = text_of(tmp_path, "deepseek_v4", 'REASONING_EFFORT_MAX = ("Try " "hard.")')
    for effort, said in {"low": "", "high": "", "max": "Try hard."}.items():
        assert f"sentence｜>{said}<｜User｜>" in render(text, ASK, reasoning_effort=effort)


@pytest.mark.parametrize("value", ["f()", "7", "'no schemas'", "'{unknown}{tool_schemas}'"])
def test_unusable_constants_count_as_absent(texts, tmp_path, value):
    text = text_of(tmp_path, "deepseek_v4", f"TOOLS_TEMPLATE = {value}\nREASONING_EFFORT_PROMPTS = {{'high': 1}}")
    assert render(text, ASK, tools=TOOLS) == render(texts["deepseek_v4"], ASK, tools=TOOLS)


def test_a_damaged_encoder_is_refused(tmp_path):
    with pytest.raises(PolystageError, match=r"encoding_dsv4\.py cannot be read as Python"):
        text_of(tmp_path, "deepseek_v4", 'TOOLS_TEMPLATE = """cut off')


def test_without_an_encoder_the_prompt_still_teaches_the_format_and_the_effort(texts):
    for text in texts.values():
        prompt = render(text, ASK, tools=TOOLS)
        example = render(text, ASK, *exchange([("tool", {"argument": "value"})])).partition("</think>")[2]
        assert example.partition("<｜end")[0] in prompt and LISTED in prompt
    assert len({render(texts["deepseek_v4"], ASK, reasoning_effort=each) for each in ("low", "high", "max")}) == 3


def test_v32_keeps_its_reasoning_until_the_user_speaks_again(texts):
    text, start = texts["deepseek_v32"], "<｜begin▁of▁sentence｜>s<｜User｜>a<｜Assistant｜>"
    called = (
        't\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n'
        '<｜DSML｜parameter name="items" string="false">[1, "é"]</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="k" string="true">x"\n</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n<result>of f</result>\n"
        "<result>of g</result>\n</function_results>\n\n"
    )
    assert render(text, SYSTEM, ASK) == f"{start}</think>"
    assert render(text, SYSTEM, ASK, *CALLED, enable_thinking=True) == f"{start}<think>r</think>{called}<think>"
    assert render(text, SYSTEM, ASK, *CALLED, ANSWER, AGAIN, reasoning_effort="high") == (
        f"{start}</think>{called}</think>c<｜end▁of▁sentence｜><｜User｜>b<｜Assistant｜><think>"
    )
    assert render(text, SYSTEM, ASK, ANSWER, continue_final_message=True) == f"{start}</think>c"
    assert f"<functions>\n{LISTED}\n</functions>\n<｜User｜>" in render(text, ASK, tools=TOOLS)


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_user_or_a_tool_says_stays_text(texts, name):
    def tokens(said):
        call, result = exchange([("f", {said: said})])
        messages = [SYSTEM | {"content": said}, ASK | {"content": said}, call, result | {"content": said}]
        return text.encode_escaped(render(text, *messages, tools=TOOLS))

    text = texts[name]
    plain, typed = tokens("words"), tokens(said := "".join(text.added))
    assert "｜DSML｜" in said and text.decode(typed) == text.decode(plain).replace("words", said)
    assert [each for each in typed if each > 255] == [each for each in plain if each > 255]
